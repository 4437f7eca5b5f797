"""What torch has no public function for: a dtype by name, a tensor's bytes, and how it is being differentiated."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

# The functions that `one_at_a_time` is running, by id. An operator takes no function as an argument.
_running: dict[int, Callable[[Tensor], Tensor]] = {}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a torch dtype.")
    return dtype


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def copy_on_write(x: Tensor) -> Tensor:
    """A copy that shares its memory with `x` until one of the two is written to while both live."""
    # That late copy is made on the default stream.
    if x.is_cuda and torch.cuda.current_stream(x.device) != torch.cuda.default_stream(x.device):
        return x.clone()
    return torch._lazy_clone(x)


def refuse_transforms() -> None:
    """Both act on the caller's operations, and would not follow the model into the engine and its kernels."""
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(
            "The model cannot be called inside `torch.func` (grad, vjp, jacrev, jvp, vmap and so on). "
            "Use `torch.autograd.grad`, or `torch.autograd.functional.jacobian`, which takes vectorize=True."
        )
    if is_in_forward_mode():
        raise NotImplementedError(
            "The model cannot be called inside `forward_ad.dual_level()`, since its kernels would drop the tangents. "
            "Use `torch.autograd.functional.jvp`, which takes two backward passes."
        )


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_batched(x: Tensor) -> bool:
    """Whether it stands for many tensors, as with `is_grads_batched` or `vmap`. It then has no memory of its own."""
    return _functorch.is_legacy_batchedtensor(x) or _functorch.is_batchedtensor(x)


def suits_kernels(*gradients: Tensor) -> bool:
    """In a backward: whether these are plain values, and nothing is to be derived from what is made of them."""
    return not (torch.is_grad_enabled() or is_in_forward_mode() or any(map(is_batched, gradients)))


def one_at_a_time(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a function that needs real memory to a batched tensor. torch loops over an operator that has no rule."""
    _running[id(function)] = function
    try:
        return _call(x, id(function))
    finally:
        del _running[id(function)]


@torch.library.custom_op("transformer_lens_vllm::call", mutates_args=())
def _call(x: Tensor, function: int) -> Tensor:
    return _running[function](x)
