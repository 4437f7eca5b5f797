"""Our kernel in place of Hugging Face's rotation, which is ten launches, in any family whose rotation it matches."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..._utils.tensors import suits_kernels
from . import elementwise
from .elementwise import Pairs

# Every family's attention calls a function of this name, from its own file.
_NAME = "apply_rotary_pos_emb"

Rotation = Callable[..., Any]


class Rotations:
    """It learns how a function pairs dimensions by trying it, so it needs no list of families."""

    def __init__(
        self, pays_off: Callable[[int], bool], trusted: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> None:
        """`pays_off` takes a number of tokens. `trusted` is entered around a rotation that has a gradient."""
        self._pays_off = pays_off
        self._trusted = trusted
        self._pairs: dict[tuple[Rotation, int, int], Pairs | None] = {}

    def install(self, module: nn.Module) -> None:
        """Give this module a copy of its `forward` that calls us. Other models of its class keep theirs."""
        forward = getattr(module.forward, "__func__", None)
        if forward is None or _NAME not in forward.__code__.co_names or _NAME not in forward.__globals__:
            return
        names = forward.__globals__ | {_NAME: partial(self._rotate, forward.__globals__[_NAME])}
        copy = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
        copy.__kwdefaults__ = forward.__kwdefaults__
        module.forward = MethodType(copy, module)

    def _rotate(self, original: Rotation, *args: Any, **kwargs: Any) -> Any:
        if kwargs or not _fit_kernel(args):
            return original(*args, **kwargs)
        query, key, cos, _ = args
        # With a backward, the kernel saves twice as many launches, and so always pays off.
        has_gradient = query.requires_grad or key.requires_grad
        if not (has_gradient or self._pays_off(query.shape[2])):
            return original(*args)
        kind = original, query.shape[-1], cos.shape[-1]
        if kind not in self._pairs:
            self._pairs[kind] = find_pairs(*kind, query.device)
        pairs = self._pairs[kind]
        if pairs is None:
            return original(*args)
        if not has_gradient:
            return _by_kernel(pairs, *args)
        with self._trusted():
            return _Rotate.apply(original, pairs, *args)


class _Rotate(torch.autograd.Function):
    """The kernel, and its transpose for a plain gradient."""

    @staticmethod
    def forward(
        ctx: Any, original: Rotation, pairs: Pairs, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
    ) -> Any:
        ctx.rotation = original, pairs, cos, sin
        # Taps write to them, which autograd forbids if they are views.
        return tuple(each.detach() for each in _by_kernel(pairs, query, key, cos, sin))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        original, pairs, cos, sin = ctx.rotation
        if suits_kernels(*gradients) and _fit_kernel((*gradients, cos, sin)):
            query, key = gradients
            with torch.cuda.device_of(query):
                return None, None, *_by_kernel(pairs, query, key, cos, sin, back=True), None, None
        # It is linear, so any input has this derivative.
        heads = [torch.zeros(x.shape, dtype=x.dtype, device=x.device, requires_grad=True) for x in gradients]
        with torch.enable_grad():
            rotated = [each.to(heads[0].dtype) for each in original(*heads, cos, sin)]
        found = torch.autograd.grad(rotated, heads, gradients, create_graph=torch.is_grad_enabled())
        return None, None, *found, None, None


def find_pairs(rotation: Rotation, d_head: int, n_angles: int, device: torch.device) -> Pairs | None:
    """The pairs with which our kernel gives what `rotation` gives on random numbers, if there are any."""
    generator = torch.Generator().manual_seed(0)
    heads = torch.randn(2, 1, 3, 2, d_head, generator=generator, dtype=torch.float32, device="cpu")
    angles = torch.randn(2, 1, 3, n_angles, generator=generator, dtype=torch.float32, device="cpu")
    arguments = *heads.to(device).transpose(2, 3), *angles.to(device)
    expected = torch.stack(rotation(*arguments))
    half = n_angles // 2
    candidates = [
        # Halves, as in Llama; and with each angle listed once, as in gpt-oss.
        Pairs(half, 1, half, 1, half),
        Pairs(n_angles, 1, n_angles, 1, 0),
        # Neighbours, as in GLM and in Cohere.
        Pairs(half, 2, 1, 1, 0),
        Pairs(half, 2, 1, 2, 1),
    ]
    for pairs in candidates:
        if 0 < 2 * pairs.n_pairs <= d_head:
            ours = torch.stack(_by_kernel(pairs, *arguments))
            if ours.shape == expected.shape and torch.allclose(ours, expected, atol=1e-5):
                return pairs
    return None


def _by_kernel(
    pairs: Pairs, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, back: bool = False
) -> tuple[Tensor, Tensor]:
    query, key = (x[0].transpose(0, 1) for x in (query, key))
    query, key = elementwise.rotate(query, key, cos[0], sin[0], pairs, None, back)
    return query.transpose(0, 1)[None], key.transpose(0, 1)[None]


def _fit_kernel(arguments: tuple[Any, ...]) -> bool:
    """Whether they are queries and keys, `[1, head, token, d_head]`, then cosines and sines, `[1, token, angle]`."""
    if [each.dim() if isinstance(each, Tensor) else None for each in arguments] != [4, 4, 3, 3]:
        return False
    query, key, cos, sin = arguments
    n_tokens, d_head = query.shape[2:]
    heads_fit = all(
        (len(x), *x.shape[2:]) == (1, n_tokens, d_head) and x.stride(3) == 1 and x.dtype == query.dtype
        for x in (query, key)
    )
    angles_fit = cos.shape == sin.shape and cos.shape[:2] == (1, n_tokens) and cos.stride() == sin.stride()
    return heads_fit and angles_fit and cos.stride(2) == 1 and not (cos.requires_grad or sin.requires_grad)
