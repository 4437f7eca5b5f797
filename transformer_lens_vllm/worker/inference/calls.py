"""The calls of a model's modules in one pass. It serves vLLM's models and Hugging Face's alike."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._utils.wrapping import replaced

# Large, so that what a branch adds shows beside any embedding.
_SPREAD = 16


@dataclass(eq=False)
class Call:
    """One call of a module, with copies of its floating-point tensors."""

    path: str
    module: nn.Module
    inputs: list[Tensor]
    # By their place or their keyword.
    arguments: dict[int | str, Tensor]
    outputs: list[Tensor] = field(default_factory=list)
    children: list["Call"] = field(default_factory=list)

    def descendants(self) -> Iterator["Call"]:
        """In the order in which they began."""
        for child in self.children:
            yield child
            yield from child.descendants()

    def find(self, is_wanted: Callable[[nn.Module], bool]) -> list["Call"]:
        """The outermost such calls, which may be this one."""
        if is_wanted(self.module):
            return [self]
        return [found for child in self.children for found in child.find(is_wanted)]

    def holds(self, other: "Call") -> bool:
        return other is self or other in self.descendants()


def record_calls(
    model: nn.Module, run: Callable[[], object], is_scrambled: Callable[[nn.Module], bool], seed: int
) -> Call:
    """Scrambled modules give random numbers, so that whatever the weights, two values agree only if they are one."""
    root = Call("", model, [], {})
    running = [root]
    generator = torch.Generator().manual_seed(seed)

    def record(path: str, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        copies = {key: [x.clone() for x in _floats(value)] for key, value in given.items()}
        arguments = {key: own[0] for key, own in copies.items() if isinstance(given[key], Tensor) and own}
        call = Call(path, module, [x for own in copies.values() for x in own], arguments)
        running[-1].children.append(call)
        running.append(call)
        output = forward(*args, **kwargs)
        outputs = list(_floats(output))
        if outputs and is_scrambled(module):
            outputs[0].copy_(_SPREAD * torch.randn(outputs[0].shape, generator=generator))
        running.pop().outputs = [x.clone() for x in outputs]
        return output

    with ExitStack() as wrappers, torch.inference_mode():
        for path, module in model.named_modules():
            # Some of vLLM's code calls `forward` itself, which runs no hook of torch's.
            if path:
                recording = partial(record, path, module, module.forward)
                wrappers.enter_context(replaced(module, "forward", recording))
        run()
    return root


def factor_between(x: Tensor, base: Tensor) -> float:
    """The multiple of `base` that is nearest to `x`."""
    x = x.double().flatten()
    base = base.double().flatten()
    return float((x @ base / (base @ base)).nan_to_num())


def is_close(x: Tensor, y: Tensor) -> bool:
    """Whether these are one value, to within the rounding of a few sums in half precision."""
    if x.numel() != y.numel():
        return False
    return bool((x.double().flatten() - y.double().flatten()).norm() <= 0.02 * y.double().norm())


def _floats(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and value.is_floating_point():
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _floats(each)
