"""What happens in one forward pass of a Hugging Face model: its modules' calls, and the arithmetic between them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from ..worker.inference.streams import StructureError

_KIND_OF_FUNCTION = {
    **dict.fromkeys(("add", "add_", "__add__", "__iadd__"), "add"),
    **dict.fromkeys(("matmul", "__matmul__", "bmm", "baddbmm"), "product"),
    "softmax": "softmax",
    "cat": "cat",
}


@dataclass(eq=False)
class Event:
    """A module's call, or with no `module` one function's. The tensors are copies."""

    kind: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    module: Any = None
    path: str = ""


@dataclass(eq=False)
class Trace:
    """One pass's events, cut at the blocks."""

    before: list[Event]
    # Each ends with the call of the block itself.
    blocks: list[list[Event]]
    after: list[Event]
    logits: Tensor


def find_blocks(model: PreTrainedModel) -> nn.ModuleList:
    settings = model.config.get_text_config()
    # LongCat counts the two halves of each block as hidden layers.
    n_layers = getattr(settings, "num_layers", settings.num_hidden_layers)
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == n_layers:
            return module
    raise StructureError(f"Hugging Face's {type(model).__name__} keeps its {n_layers} blocks in no one list.")


def trace(model: PreTrainedModel, tokens: Tensor, gradients: bool = False) -> Trace:
    """The model must use eager attention, or it forms no pattern.

    With `gradients`, each copy's `grad` is that of the next-token loss. The weights should be frozen.
    """
    recorder = _Recorder()
    blocks = set(find_blocks(model))
    stretches: list[list[Event]] = []

    def cut(*_: Any) -> None:
        stretches.append(recorder.events)
        recorder.events = []

    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        recorder.open_calls.append(_copies([args, list(kwargs.values())]))

    def leave(kind: str, path: str, module: nn.Module, args: Any, output: Any) -> None:
        recorder.events.append(Event(kind, recorder.open_calls.pop(), _copies(output), module, path))

    with ExitStack() as stack, torch.set_grad_enabled(gradients):
        for path, module in model.named_modules():
            if gradients and isinstance(module, nn.Embedding):
                stack.enter_context(module.register_forward_hook(lambda _, __, rows: rows.requires_grad_().clone()))
            if gradients and module in blocks:
                # Gemma 4 reads the first block's input elsewhere too, and that share is not the block's.
                stack.enter_context(editing_input(module, torch.clone))
            kind = "block" if module in blocks else _kind_of(module)
            if kind:
                stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(partial(leave, kind, path)))
            if module in blocks:
                stack.enter_context(module.register_forward_pre_hook(cut))
                stack.enter_context(module.register_forward_hook(cut))
        with recorder:
            logits = model(input_ids=tokens.to(model.device), use_cache=False).logits
        if gradients:
            nn.functional.cross_entropy(logits[0, :-1].float(), tokens[0, 1:].to(logits.device)).backward()
    return Trace(stretches[0], stretches[1::2], recorder.events, logits.detach().cpu())


def editing_input(block: nn.Module, edit: Callable[[Tensor], Tensor]) -> AbstractContextManager[object]:
    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if args:
            return (edit(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": edit(kwargs["hidden_states"])}

    return block.register_forward_pre_hook(hook, with_kwargs=True)


def same(a: Tensor, b: Tensor) -> bool:
    """Whether these are one value, perhaps reshaped."""
    return a.numel() == b.numel() and torch.equal(a.flatten().float(), b.flatten().float())


class _Recorder(TorchFunctionMode):
    """Notes the torch functions that run between modules."""

    def __init__(self) -> None:
        super().__init__()
        self.events: list[Event] = []
        # The inputs of the modules that are running.
        self.open_calls: list[list[Tensor]] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        kind = _KIND_OF_FUNCTION.get(getattr(func, "__name__", ""))
        inputs = _copies([args, list(kwargs.values())]) if kind else []
        output = func(*args, **kwargs)
        if kind:
            self.events.append(Event(kind, inputs, _copies(output)))
        return output


def _kind_of(module: nn.Module) -> str | None:
    name = type(module).__name__
    if isinstance(module, nn.Embedding):
        return "embedding"
    if "Router" in name or name.endswith("Gate"):
        return "router"
    if isinstance(module, nn.Linear) or name == "Conv1D":
        return "linear"
    return "norm" if "Norm" in name else None


def _copies(value: Any) -> list[Tensor]:
    return [_copy(tensor) for tensor in _tensors(value)]


def _copy(tensor: Tensor) -> Tensor:
    copy = tensor.detach().to("cpu", copy=True)
    if tensor.requires_grad:
        tensor.register_hook(lambda grad: setattr(copy, "grad", grad.to("cpu", copy=True)))
    return copy


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)
