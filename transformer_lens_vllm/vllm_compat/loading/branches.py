"""Families whose blocks finish a branch by themselves. Afterwards one module's output is what joins the stream."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear

from ..._utils.wrapping import wrap


def make_branches_whole(model: nn.Module) -> None:
    block: Any
    for block in model.modules():
        kind = type(block).__name__
        if not type(block).__module__.startswith("vllm."):
            continue
        if kind in ("CohereDecoderLayer", "FalconDecoderLayer"):
            _finish_in_linear_layers(block)
        if kind == "CohereDecoderLayer":
            # It would sum both branches over the ranks again.
            block.tp_size = 1
        elif kind == "FalconDecoderLayer":
            block.forward = partial(_falcon_block, block)
        elif kind == "FalconH1ParallelHybrid":
            _join(block.self_attn, block.mamba, block.attn_out_multiplier, block.ssm_out_multiplier)
            block.ssm_out_multiplier = 1.0
        elif kind.startswith("GraniteMoe") and getattr(block, "shared_mlp", None) and block.block_sparse_moe:
            _join(block.block_sparse_moe, block.shared_mlp)


def _finish_in_linear_layers(block: nn.Module) -> None:
    """Each adds its own bias, and sums over the ranks."""
    for layer in block.modules():
        if isinstance(layer, LinearBase):
            layer.skip_bias_add = False
        if isinstance(layer, RowParallelLinear):
            layer.reduce_results = True


def _falcon_block(block: Any, positions: Tensor, hidden_states: Tensor) -> Tensor:
    has_two_norms = hasattr(block, "ln_attn")
    normalized = (block.ln_attn if has_two_norms else block.input_layernorm)(hidden_states)
    mlp_input = block.ln_mlp(hidden_states) if has_two_norms else normalized
    stream = hidden_states + block.self_attention(positions=positions, hidden_states=normalized)[0]
    if hasattr(block, "post_attention_layernorm"):
        mlp_input = block.post_attention_layernorm(stream)
    return stream + block.mlp(mlp_input)[0]


def _join(first: nn.Module, last: nn.Module, first_factor: float = 1.0, last_factor: float = 1.0) -> None:
    """The block adds these two modules' outputs. Now `last` gives the sum, and `first` gives 0."""
    held: list[Tensor] = []

    def hold(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        is_tuple = isinstance(output, tuple)
        held[:] = [output[0] if is_tuple else output]
        return (0, *output[1:]) if is_tuple else 0

    def add(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        is_tuple = isinstance(output, tuple)
        own = output[0] if is_tuple else output
        total = held.pop() * first_factor + own * last_factor
        return (total, *output[1:]) if is_tuple else total

    wrap(first, "forward", hold)
    wrap(last, "forward", add)
