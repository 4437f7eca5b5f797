"""Linear layers, norms, activations and rotations in forms that have a backward."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from ..._utils.tensors import is_batched, suits_kernels
from ...worker.direct.batched import rms_norm_backward, with_batched_backward
from ...worker.direct.step import DirectStep, Substitutes
from ..worker.dispatch import native_ops
from ..worker.modules import is_quantised, reader_of


def substitute_leaves(model: nn.Module, substitutes: Substitutes) -> None:
    methods: set[int] = set()
    module: Any
    for module in model.modules():
        if isinstance(module, LinearBase):
            _substitute_linear(module, methods, substitutes)
        elif isinstance(module, CustomOp) and not isinstance(module, QuantizeMethodBase):
            substitutes.for_gradients(module, "_forward_method", partial(_form_of(module), module))


def _substitute_linear(layer: Any, methods: set[int], substitutes: Substitutes) -> None:
    """Layers may share their method, and `methods` has those that are done."""
    is_plain = not is_quantised(layer)
    if not is_plain and reader_of(layer).why_unreadable:
        substitutes.refuse_gradients(reader_of(layer).why_unreadable)
    if id(layer.quant_method) not in methods:
        methods.add(id(layer.quant_method))
        substitutes.for_gradients(layer.quant_method, "apply", _linear if is_plain else _quantised_linear)


def _form_of(module: Any) -> Any:
    """The commonest three have forms that launch fewer kernels than `forward_native`, and keep less for backward."""
    native = type(module).forward_native
    if native is RMSNorm.forward_native and module.variance_size_override is None:
        return _rms_norm
    if native is RotaryEmbedding.forward_native:
        return _rotate
    return _silu_and_mul if native is SiluAndMul.forward_native else _native


def _linear(step: DirectStep, original: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    # Some CPUs keep the bias in float32.
    return functional.linear(x, layer.weight, None if bias is None else bias.to(x.dtype))


def _quantised_linear(step: DirectStep, original: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    reader = reader_of(layer)
    with step.trusted():
        if step.watch and reader.verify():
            raise NotImplementedError(reader.why_unreadable)
        return _QuantisedLinear.apply(x, partial(original, layer, bias=bias), reader)


class _QuantisedLinear(torch.autograd.Function):
    """vLLM's kernel. The gradient is that of the dequantised weights, and takes no notice of any rounding of `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Any, reader: Any) -> Tensor:
        ctx.reader = reader
        # A kernel may write to a workspace that was made in this mode. Autograd can keep only a copy of its result.
        with torch.inference_mode():
            output = kernel(x)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # Unlike `@`, `mm` takes a batched gradient in one product.
        rows = gradient.reshape(-1, gradient.shape[-1]).mm(ctx.reader.matrix())
        return rows.view(*gradient.shape[:-1], rows.shape[-1]), None, None


def _native(module: Any, step: DirectStep, original: Any, *args: Any, **kwargs: Any) -> Any:
    with native_ops():
        return module.forward_native(*args, **kwargs)


def _rms_norm(module: Any, step: DirectStep, original: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    weight = module.weight if module.has_weight else None
    if weight is not None and weight.dtype != x.dtype:
        return _native(module, step, original, x, residual)
    stream = x if residual is None else x + residual
    output = functional.rms_norm(stream, stream.shape[-1:], weight, module.variance_epsilon)
    output = with_batched_backward(step, output, partial(rms_norm_backward, weight, module.variance_epsilon), stream)
    return output if residual is None else (output, stream)


def _rotate(
    module: Any, step: DirectStep, original: Any, positions: Tensor, query: Tensor, key: Tensor | None = None
) -> tuple[Tensor | None, ...]:
    if key is None:
        return _native(module, step, original, positions, query, key)
    if module not in step.memo:
        cos, sin = module.cos_sin_cache.to(query)[positions.flatten()].chunk(2, dim=-1)
        rows = torch.arange(len(cos), device=cos.device)
        step.memo[module] = rows, torch.cat([cos, sin], dim=-1), torch.cat([cos, -sin], dim=-1)
    with step.trusted():
        return _Rotate.apply(query, key, module, *step.memo[module])


class _Rotate(torch.autograd.Function):
    """vLLM's kernel. The gradient is rotated back by the same angles."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, module: Any, rows: Tensor, table: Tensor, inverse: Tensor) -> Any:
        ctx.arguments = module.head_size, module.is_neox_style, rows, inverse
        return _rotated(query, key, module.head_size, module.is_neox_style, rows, table)

    @staticmethod
    def backward(ctx: Any, of_query: Tensor, of_key: Tensor) -> tuple[Tensor | None, ...]:
        rotate = _rotated if suits_kernels(of_query, of_key) else _rotated_in_torch
        return *rotate(of_query, of_key, *ctx.arguments), None, None, None, None


def _rotated(
    query: Tensor, key: Tensor, d_head: int, in_halves: bool, rows: Tensor, table: Tensor
) -> tuple[Tensor, ...]:
    query, key = (x.clone(memory_format=torch.contiguous_format) for x in (query, key))
    torch.ops._C.rotary_embedding(rows, query.view(len(rows), -1), key.view(len(rows), -1), d_head, table, in_halves)
    return query, key


def _rotated_in_torch(
    query: Tensor, key: Tensor, d_head: int, in_halves: bool, rows: Tensor, table: Tensor
) -> tuple[Tensor, ...]:
    cos, sin = table[:, None].chunk(2, dim=-1)
    n_pairs = cos.shape[-1]

    def rotate(x: Tensor) -> Tensor:
        heads = x.reshape(len(rows), -1, d_head)
        turning, still = heads.split([2 * n_pairs, d_head - 2 * n_pairs], dim=-1)
        first, second = turning.chunk(2, dim=-1) if in_halves else (turning[..., ::2], turning[..., 1::2])
        pairs = torch.stack([first * cos - second * sin, second * cos + first * sin], dim=2 if in_halves else 3)
        return torch.cat([pairs.reshape(turning.shape), still], dim=-1).reshape(x.shape)

    return rotate(query), rotate(key)


def _silu_and_mul(module: Any, step: DirectStep, original: Any, x: Tensor) -> Tensor:
    with step.trusted():
        return _SiluAndMul.apply(x, original)


class _SiluAndMul(torch.autograd.Function):
    """vLLM's kernel, and a backward that needs only its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Any) -> Tensor:
        ctx.save_for_backward(x)
        return kernel(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        if x.is_cuda and suits_kernels(gradient):
            from ...worker.kernels.elementwise import silu_and_mul_backward

            with torch.cuda.device(x.device):
                return silu_and_mul_backward(x.contiguous(), gradient.contiguous()), None
        gate, linear = x.float().chunk(2, dim=-1)
        sigmoid = gate.sigmoid()
        activation = gate * sigmoid
        slope = sigmoid + activation * (1 - sigmoid)
        factors = torch.stack([linear * slope, activation], dim=-2)
        if is_batched(gradient):
            # Or else the whole batch would be made in float32 first.
            factors = factors.to(x.dtype)
        return (gradient.unsqueeze(-2) * factors).reshape(x.shape).to(x.dtype), None
