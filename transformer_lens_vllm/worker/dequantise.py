"""From a quantised layer's tensors, named and laid out as vLLM loads them, to its matrix.

Every format is `(codes - zero) * scale`, with one scale for each block of the matrix. They differ in how the codes are
packed. Any leading axis counts experts.
"""

from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional as F

# The numbers that MXFP4's sixteen codes stand for.
_FP4 = [sign * size for sign in (1.0, -1.0) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]
_EXPONENT_BIAS = 127


class UnknownFormatError(ValueError):
    """These tensors are in no format that is known here."""


def dequantise(
    tensors: Mapping[str, Tensor], d_in: int, dtype: torch.dtype, block: Sequence[int] | None = None
) -> Float[Tensor, "... d_out d_in"]:
    """`block` is the size of a block, which the scales do not tell where the last one is cut short."""
    codes = _first_of(tensors, "qweight", "weight_packed", "weight")
    scales = _first_of(tensors, "scales", "weight_scale_inv", "weight_scale")
    zeros = _first_of(tensors, "qzeros", "weight_zero_point")
    if codes is None or codes.dim() < 2 or "weight_global_scale" in tensors or "weight_scale_2" in tensors:
        raise UnknownFormatError
    if scales is None:
        # vLLM has dequantised it while loading.
        if not codes.is_floating_point() or codes.itemsize == 1 or codes.shape[-1] != d_in:
            raise UnknownFormatError
        return codes.to(dtype)
    if codes.dtype == torch.int32 and "qweight" in tensors:
        return _from_gptq_or_awq(codes, scales, zeros, d_in, dtype)
    if codes.dtype == torch.uint8 and scales.dtype == torch.uint8:
        return _from_mxfp4(codes, scales, d_in, dtype)
    if codes.dtype in (torch.int32, torch.uint8):
        return _from_packed_rows(codes, scales, zeros, d_in, dtype)
    return _from_bytes(codes, scales, d_in, dtype, block)


def _first_of(tensors: Mapping[str, Tensor], *names: str) -> Tensor | None:
    return next((tensors[name] for name in names if name in tensors), None)


def _from_bytes(codes: Tensor, scales: Tensor, d_in: int, dtype: torch.dtype, block: Sequence[int] | None) -> Tensor:
    """FP8 and INT8, with scales for blocks, for outputs or for the whole matrix."""
    if codes.stride(-1) != 1:
        # Some kernels keep the transpose as a view.
        codes = codes.mT
    if codes.shape[-1] != d_in or codes.itemsize != 1:
        raise UnknownFormatError
    if scales.dim() < codes.dim():
        scales = scales.reshape(*codes.shape[:-2], -1, 1)
    return _scaled(codes.to(dtype), scales, block=block)


def _from_mxfp4(codes: Tensor, scales: Tensor, d_in: int, dtype: torch.dtype) -> Tensor:
    if 2 * codes.shape[-1] != d_in:
        raise UnknownFormatError
    pairs = torch.tensor([(low, high) for high in _FP4 for low in _FP4], dtype=dtype, device=codes.device)
    return _scaled(F.embedding(codes.int(), pairs).flatten(-2), scales)


def _from_packed_rows(codes: Tensor, scales: Tensor, zeros: Tensor | None, d_in: int, dtype: torch.dtype) -> Tensor:
    """Integers as compressed-tensors keeps them: packed along the inputs, and their zero points along the outputs."""
    bits = _bits(codes, d_in)
    zero = 2 ** (bits - 1) if zeros is None else _unpacked(zeros.mT, bits).mT
    return _scaled(_unpacked(codes, bits).to(dtype), scales, zero)


def _from_gptq_or_awq(codes: Tensor, scales: Tensor, zeros: Tensor | None, d_in: int, dtype: torch.dtype) -> Tensor:
    """Both have the inputs first. GPTQ packs those, and AWQ the outputs."""
    if codes.shape[-2] != d_in:
        # vLLM takes only symmetric GPTQ, and never reads its zero points.
        return _from_packed_rows(codes.mT, scales.mT, None, d_in, dtype)
    if zeros is None or _bits(codes, scales.shape[-1]) != 4:
        raise UnknownFormatError
    return _scaled(_unpacked_awq(codes).mT.to(dtype), scales.mT, _unpacked_awq(zeros).mT)


def _bits(packed: Tensor, n_codes: int) -> int:
    bits, rest = divmod(8 * packed.itemsize * packed.shape[-1], n_codes)
    if bits not in (4, 8) or rest:
        raise UnknownFormatError
    return bits


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """One byte for each code of the last axis, from the lowest bits up."""
    octets = packed.flatten().contiguous().view(torch.uint8).view(*packed.shape[:-1], -1)
    if bits == 8:
        return octets
    return torch.stack([octets & 15, octets >> 4], dim=-1).flatten(-2)


def _unpacked_awq(packed: Tensor) -> Tensor:
    """A word holds the four even ones of its eight codes, and then the odd ones."""
    return _unpacked(packed, 4).unflatten(-1, (-1, 2, 4)).mT.flatten(-3)


def _scaled(codes: Tensor, scales: Tensor, zero: Tensor | int = 0, block: Sequence[int] | None = None) -> Tensor:
    """In place where it can be. Each product is taken in float32, and rounded once."""
    if scales.dim() != codes.dim() or scales.shape[:-2] != codes.shape[:-2]:
        raise UnknownFormatError
    if scales.dtype == torch.uint8:
        scales = (scales.float() - _EXPONENT_BIAS).exp2()
    d_out, d_in = codes.shape[-2:]
    n_rows, n_columns = scales.shape[-2:]
    if block and (n_rows, n_columns) == (-(-d_out // block[0]), -(-d_in // block[1])):
        padding = (0, -d_in % block[1], 0, -d_out % block[0])
        codes = F.pad(codes, padding) if any(padding) else codes
    elif d_out % n_rows or d_in % n_columns:
        raise UnknownFormatError
    blocks = codes.unflatten(-1, (n_columns, -1)).unflatten(-3, (n_rows, -1))
    if isinstance(zero, Tensor):
        blocks.sub_(zero[..., None, :, None])
    elif zero:
        blocks.sub_(zero)
    blocks.mul_(scales.float()[..., None, :, None])
    return codes[..., :d_out, :d_in]
