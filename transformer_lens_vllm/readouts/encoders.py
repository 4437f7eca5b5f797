"""An SAE's encoder as data for the engine, or else as a module that runs in the user's process."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import msgspec
import torch
from jaxtyping import Float
from torch import Tensor

from ..protocol.readouts import INDICES, VALUES, ReadoutOp, ReadoutWeights, all_features, in_pieces, pooled, read
from .training import reads_context

# How far the engine's arithmetic may be from `encode`, in units of its dtype's rounding.
_ROUNDINGS = 4


class CopiedSAE:
    """An engine's encoder as a module, for work that needs all of each token's features."""

    def __init__(self, op: ReadoutOp) -> None:
        assert op.weights is not None
        self.op = op
        self.d_in = op.d_in
        self._weights = op.weights.tensors

    def encode(self, rows: Float[Tensor, "token d_in"]) -> Float[Tensor, "token feature"]:
        self._weights = {name: x.to(rows.device) for name, x in self._weights.items()}
        return all_features(self.op, self._weights, rows)


@dataclass(frozen=True)
class ModuleEncoder:
    """Any module with `encode`. It is given whole activations, on its own device.

    Its methods take the tokens of some prompts end to end, and the length of each prompt.
    """

    sae: Any
    top_k: int
    centres_input: bool = False
    # The one head that it reads.
    head: int | None = None
    # To finish a harvest of release 0.2: features rank by value, and a mean counts only those that a token keeps.
    as_in_0_2: bool = False

    @property
    def d_in(self) -> int | None:
        return getattr(getattr(self.sae, "cfg", None), "d_in", getattr(self.sae, "d_in", None))

    @property
    def reads_context(self) -> bool:
        return reads_context(self.sae)

    def shape_of_features(self, x: Float[Tensor, "token ..."]) -> tuple[int, ...]:
        """Of one token: any heads that are read one by one, and the number of features."""
        shape = tuple(self._features_of(x.new_zeros(1, *x.shape[1:])).shape[1:])
        _check_top_k(self.top_k, shape[-1])
        return shape

    def pieces(self, x: Float[Tensor, "token ..."], lengths: list[int]) -> Iterator[Float[Tensor, "token ... feature"]]:
        """All features, for as many tokens at a time as memory allows."""
        if self.reads_context:
            return (self._features_of(prompt) for prompt in x.split(lengths) if len(prompt))
        return map(self._features_of, in_pieces(x, prod(self.shape_of_features(x))))

    def read(self, x: Float[Tensor, "token ..."], lengths: list[int]) -> dict[str, Tensor]:
        """The parts of the result, by token."""
        return self._strongest(self.pieces(x, lengths))

    def pooled(self, kind: str, x: Float[Tensor, "token ..."], lengths: list[int]) -> dict[str, Tensor]:
        """The same, of each prompt's "mean" or "max"."""
        shape = self.shape_of_features(x)
        if self.as_in_0_2:
            return pooled(self.read(x, lengths), torch.tensor(lengths), shape[-1])
        groups = in_pieces(torch.tensor(lengths), prod(shape))
        tokens = x.split([int(group.sum()) for group in groups])
        pool = self._means if kind == "mean" else self._maxima
        return self._strongest(pool(own, group, shape) for own, group in zip(tokens, groups, strict=True))

    @torch.no_grad()
    def features(self, rows: Float[Tensor, "token d_in"]) -> Float[Tensor, "token feature"]:
        like = next(self.sae.parameters(), rows) if isinstance(self.sae, torch.nn.Module) else rows
        given = rows.to(like.device, like.dtype)
        if getattr(self.sae, "hook_z_reshaping_mode", False):
            # SAELens joins the last two axes itself.
            given = given[:, None]
        try:
            found = self.sae.encode(given[None])[0] if self.reads_context else self.sae.encode(given)
        except RuntimeError as error:
            raise ValueError(f"{type(self.sae).__name__} cannot encode a width of {rows.shape[1]}: {error}") from error
        if hasattr(found, "top_indices"):
            return torch.zeros_like(found.pre_acts).scatter_(-1, found.top_indices, found.top_acts)
        if not (isinstance(found, Tensor) and found.dim() == 2 and len(found) == len(rows)):
            raise TypeError(f"{type(self.sae).__name__}.encode must give one tensor, of shape [token, feature].")
        return found.to_dense()

    def _features_of(self, x: Float[Tensor, "token ..."]) -> Float[Tensor, "token ... feature"]:
        if self.head is not None:
            x = x[:, self.head]
        if self.centres_input:
            x = x.float() - x.float().mean(dim=-1, keepdim=True)
        if x.dim() == 2 or x.shape[-1] != self.d_in:
            return self.features(x.flatten(1))
        if self.reads_context:
            return torch.stack([self.features(head) for head in x.unbind(1)], dim=1)
        return self.features(x.flatten(0, -2)).unflatten(0, x.shape[:-1])

    def _means(self, x: Tensor, lengths: Tensor, shape: tuple[int, ...]) -> Float[Tensor, "prompt ... feature"]:
        prompts = torch.repeat_interleave(lengths).to(x.device)
        sums = x.new_zeros(len(lengths), *shape, dtype=torch.float32)
        for piece in self.pieces(x, lengths.tolist()):
            sums.index_add_(0, prompts[: len(piece)], piece.to(sums))
            prompts = prompts[len(piece) :]
        return sums / lengths.to(sums).view(-1, *[1] * len(shape))

    def _maxima(self, x: Tensor, lengths: Tensor, shape: tuple[int, ...]) -> Float[Tensor, "prompt ... feature"]:
        prompts = torch.repeat_interleave(lengths).to(x.device).view(-1, *[1] * len(shape))
        maxima = x.new_full((len(lengths), *shape), -torch.inf, dtype=torch.float32)
        for piece in self.pieces(x, lengths.tolist()):
            maxima.scatter_reduce_(0, prompts[: len(piece)].expand(piece.shape), piece.to(maxima), "amax")
            prompts = prompts[len(piece) :]
        return maxima

    def _strongest(self, pieces: Iterator[Tensor]) -> dict[str, Tensor]:
        """By size, since some SAEs' features have signs."""
        values = []
        indices = []
        for piece in pieces:
            strengths = piece if self.as_in_0_2 else piece.abs()
            indices.append(strengths.topk(self.top_k).indices)
            values.append(piece.gather(-1, indices[-1]).float())
        return {VALUES: torch.cat(values), INDICES: torch.cat(indices)}


Encoder = ReadoutOp | ModuleEncoder


def as_module(encoder: Encoder) -> ModuleEncoder:
    return encoder if isinstance(encoder, ModuleEncoder) else ModuleEncoder(CopiedSAE(encoder), encoder.top_k)


def centring(encoder: Encoder) -> Encoder:
    """The same encoder, after taking each input's mean from it."""
    if isinstance(encoder, ModuleEncoder):
        return replace(encoder, centres_input=True)
    assert encoder.weights is not None
    tensors = dict(encoder.weights.tensors)
    matrix = tensors["matrix"].float()
    dtype = tensors["matrix"].dtype
    # Centred columns cannot see the input's mean. Nor do they see that of "centre", so the bias takes it over.
    tensors["matrix"] = (matrix - matrix.mean(dim=0)).to(dtype)
    if "centre" in tensors:
        shift = tensors["centre"].float().mean() * matrix.sum(dim=0)
        tensors["bias"] = (tensors["bias"].float() - shift).to(dtype)
    return msgspec.structs.replace(encoder, weights=ReadoutWeights.of(tensors))


def as_readout(sae: Any, top_k: int) -> Encoder:
    """Data, if the SAE's library is known and the engine's arithmetic gives what its `encode` gives."""
    module = ModuleEncoder(sae, top_k)
    describe = {"sae_lens": _of_sae_lens, "sparsify": _of_sparsify}.get(type(sae).__module__.partition(".")[0])
    if describe is None or module.reads_context:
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
        ours = ours.sort().values
        expected = expected.sort().values
    allowed = max(_ROUNDINGS * torch.finfo(matrix.dtype).eps, 1e-4)
    return bool(((ours - expected).norm(dim=-1) <= allowed * expected.norm(dim=-1)).all())


def _check_top_k(top_k: int, d_out: int) -> None:
    if top_k > d_out:
        raise ValueError(f"`top_k` is {top_k}, and this SAE has {d_out} features. Lower it.")
