"""Whether a model has one residual stream, which runs once through one list of blocks."""

from collections.abc import Callable

from torch import Tensor, nn

from .calls import Call, is_close

_CONSEQUENCE = "So no one tensor is `hook_resid_pre`. Run it in TransformerLens or Hugging Face."


class StructureError(NotImplementedError):
    """The model is not a decoder with one residual stream."""


def block_calls(root: Call, blocks: nn.ModuleList) -> list[Call]:
    calls = root.find(set(blocks).__contains__)
    if len({call.module for call in calls}) < len(calls):
        raise StructureError(f"This model runs a block several times in one pass. {_CONSEQUENCE}")
    return calls


def require_one_stream(
    first: list[Call], second: list[Call], stream_of: Callable[[Call], list[Tensor]], n_tokens: int, d_model: int
) -> None:
    """Both are the blocks' calls on the same tokens, with other random numbers inside the blocks."""
    for call, again in zip(first, second, strict=True):
        stream = stream_of(call)
        n_streams = max((part.numel() for part in stream), default=0) / (n_tokens * d_model)
        if n_streams != 1:
            raise StructureError(f"This model has {n_streams:g} residual streams, which its blocks mix. {_CONSEQUENCE}")
        for x, other in zip(call.inputs, again.inputs, strict=True):
            is_beside = not any(x is part for part in stream)
            if is_beside and x.isfinite().all() and not is_close(x, other):
                raise StructureError(
                    f"This model has several residual streams: beside the first, `{call.path}` reads a tensor of shape "
                    f"{tuple(x.shape)} that earlier blocks wrote. {_CONSEQUENCE}"
                )
