"""An SAE's encoder as data for the engine, or else as a module that runs in the user's process."""

from math import prod
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ..protocol.readouts import INDICES, VALUES, ReadoutOp, ReadoutWeights, in_pieces, read

# How far the engine's arithmetic may be from `encode`, in units of its dtype's rounding.
_ROUNDINGS = 4


class ModuleEncoder:
    """Any module with `encode`. It is given whole activations, on its own device."""

    def __init__(self, sae: Any, top_k: int) -> None:
        self.sae = sae
        self.top_k = top_k
        config = getattr(sae, "cfg", None)
        self.d_in: int | None = getattr(config, "d_in", getattr(sae, "d_in", None))

    def read(self, x: Float[Tensor, "token ..."]) -> tuple[dict[str, Tensor], int]:
        """The parts of the result, and the number of features."""
        reads_all_heads = x.shape[-1] != self.d_in or x.dim() == 2
        rows = x.reshape(-1, prod(x.shape[1:]) if reads_all_heads else x.shape[-1])
        d_out = self.features(rows[:1]).shape[-1]
        _check_top_k(self.top_k, d_out)
        tops = [self.features(part).topk(self.top_k) for part in in_pieces(rows, d_out)]
        shape = (len(x), *(() if reads_all_heads else x.shape[1:-1]), self.top_k)
        values, indices = (torch.cat(each).view(shape) for each in zip(*tops, strict=True))
        return {VALUES: values.float(), INDICES: indices}, d_out

    @torch.no_grad()
    def features(self, rows: Float[Tensor, "token d_in"]) -> Float[Tensor, "token feature"]:
        like = next(self.sae.parameters(), rows) if isinstance(self.sae, torch.nn.Module) else rows
        given = rows.to(like.device, like.dtype)
        if getattr(self.sae, "hook_z_reshaping_mode", False):
            # SAELens joins the last two axes itself.
            given = given[:, None]
        try:
            found = self.sae.encode(given)
        except RuntimeError as error:
            raise ValueError(f"{type(self.sae).__name__} cannot encode a width of {rows.shape[1]}: {error}") from error
        if hasattr(found, "top_indices"):
            return torch.zeros_like(found.pre_acts).scatter_(-1, found.top_indices, found.top_acts)
        if not (isinstance(found, Tensor) and found.dim() == 2 and len(found) == len(rows)):
            raise TypeError(f"{type(self.sae).__name__}.encode must give one tensor, of shape [token, feature].")
        return found.to_dense()


def as_readout(sae: Any, top_k: int) -> ReadoutOp | ModuleEncoder:
    """Data, if the SAE's library is known and the engine's arithmetic gives what its `encode` gives."""
    module = ModuleEncoder(sae, top_k)
    describe = {"sae_lens": _of_sae_lens, "sparsify": _of_sparsify}.get(type(sae).__module__.partition(".")[0])
    if describe is None:
        return module
    found, n_active = describe(sae)
    if found["matrix"] is None or found["bias"] is None:
        return module
    tensors = {name: x.detach().to(found["matrix"].dtype) for name, x in found.items() if x is not None}
    d_in, d_out = tensors["matrix"].shape
    _check_top_k(top_k, d_out)
    if not ReadoutOp("features", d_in, d_out, ReadoutWeights("", tensors), top_k, n_active).is_sound():
        return module
    if not _agrees(ReadoutOp("features", d_in, d_out, None, d_out, n_active), tensors, module):
        return module
    copies = {name: x.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, x in tensors.items()}
    return ReadoutOp("features", d_in, d_out, ReadoutWeights.of(copies), top_k, n_active)


def _of_sae_lens(sae: Any) -> tuple[dict[str, Any], int | None]:
    config = sae.cfg
    tensors = {
        "matrix": getattr(sae, "W_enc", None),
        "bias": getattr(sae, "b_enc", None),
        "centre": sae.b_dec if config.apply_b_dec_to_input else None,
        "scale": sae.W_dec.norm(dim=-1) if getattr(config, "rescale_acts_by_decoder_norm", False) else None,
        "threshold": getattr(sae, "threshold", None),
    }
    return tensors, int(config.k) if hasattr(config, "k") else None


def _of_sparsify(sae: Any) -> tuple[dict[str, Any], int | None]:
    centre = None if sae.cfg.transcode else sae.b_dec
    matrix = sae.encoder.weight.T if sae.cfg.activation == "topk" else None
    return {"matrix": matrix, "bias": sae.encoder.bias, "centre": centre}, sae.cfg.k


def _agrees(op: ReadoutOp, tensors: dict[str, Tensor], module: ModuleEncoder) -> bool:
    """On inputs of many lengths, so that some pass every threshold and others show the bias."""
    matrix = tensors["matrix"]
    x = torch.randn(16, op.d_in, generator=torch.Generator().manual_seed(0)) * torch.logspace(-2, 2, 16)[:, None]
    expected = module.features(x.to(matrix)).float()
    parts = read(op, tensors, x.to(matrix))
    ours = torch.zeros_like(parts[VALUES]).scatter_(-1, parts[INDICES], parts[VALUES])
    if ours.shape != expected.shape or not expected.any():
        return False
    # In half precision, rounding decides which of two nearly equal features is the last to be active.
    if op.n_active is not None and matrix.dtype != torch.float32:
        ours, expected = ours.sort().values, expected.sort().values
    allowed = max(_ROUNDINGS * torch.finfo(matrix.dtype).eps, 1e-4)
    return bool(((ours - expected).norm(dim=-1) <= allowed * expected.norm(dim=-1)).all())


def _check_top_k(top_k: int, d_out: int) -> None:
    if top_k > d_out:
        raise ValueError(f"`top_k` is {top_k}, and this SAE has {d_out} features. Lower it.")
