"""Readouts as plain data, and their arithmetic."""

from math import prod
from typing import Literal

import torch
import xxhash
from jaxtyping import Float, Int
from msgspec import Struct
from torch import Tensor

from .._utils.tensors import raw_bytes
from .unembed import cap_and_scale, project

# The parts of a readout's result. A linear one has only values.
VALUES, INDICES = "values", "indices"
# Bounds the memory of the outputs from which the top few are taken.
_OUTPUTS_AT_ONCE = 2**27
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class ReadoutWeights(Struct, frozen=True):
    """Tensors that a rank keeps under `key`, so that they travel once.

    "matrix" is `[d_in, d_out]`. "centre" is taken from the input, and "bias" is added to the output. An SAE may have a
    "scale" and a "threshold" for each feature. The model's final norm has a "gain" and a "shift".
    """

    key: str
    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, tensors: dict[str, Tensor]) -> "ReadoutWeights":
        """Keyed by the content of these contiguous CPU tensors."""
        digest = xxhash.xxh3_128()
        for name, x in sorted(tensors.items()):
            digest.update(f"{name} {x.dtype} {tuple(x.shape)}".encode())
            digest.update(raw_bytes(x))
        return cls(digest.hexdigest(), tensors)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.tensors.values())


class OutputHead(Struct, frozen=True):
    """What a model does around its final norm's and its unembedding's weights."""

    subtracts_mean: bool
    eps: float
    centres_logits: bool
    logit_scale: float
    logit_cap: float | None


class ReadoutOp(Struct, frozen=True):
    """What is kept of a site's rows in their place. It reads the last axis, or all feature axes as one."""

    kind: Literal["linear", "features", "top_tokens"]
    d_in: int
    d_out: int
    # None for "top_tokens", where the backend fills in the model's own, and `head`.
    weights: ReadoutWeights | None = None
    top_k: int = 0
    # The most features that the SAE lets be active.
    n_active: int | None = None
    head: OutputHead | None = None

    def parts(self, shape: tuple[int, ...]) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and dtype of each part of one token's result, at a site of this shape."""
        own = (*(shape[:-1] if shape[-1] == self.d_in else ()), self.top_k or self.d_out)
        return {VALUES: (own, "float32")} | ({INDICES: (own, "int64")} if self.top_k else {})

    def may_drop_features(self) -> bool:
        """Whether a token can have more active features than it keeps."""
        return self.kind == "features" and self.top_k < min(self.n_active or self.d_out, self.d_out)

    def fits(self, shape: tuple[int, ...]) -> bool:
        return bool(shape) and self.d_in in (shape[-1], prod(shape))

    def is_sound(self) -> bool:
        """Whether its numbers and tensors agree with each other."""
        is_top = 0 < self.top_k <= self.d_out and (self.n_active is None or self.n_active > 0)
        if self.weights is None or self.kind == "top_tokens":
            return self.kind == "top_tokens" and is_top and self.weights is None
        tensors = self.weights.tensors
        outputs = (self.d_out,)
        shapes = {"matrix": (self.d_in, self.d_out), "bias": outputs}
        if self.kind == "features":
            shapes |= {"centre": (self.d_in,), "scale": outputs, "threshold": outputs}
        return (
            (is_top if self.kind == "features" else self.top_k == 0 < self.d_out)
            and {"matrix", "bias"} <= tensors.keys()
            and tensors["matrix"].dtype in _DTYPES
            and all(x.shape == shapes.get(name) and x.dtype == tensors["matrix"].dtype for name, x in tensors.items())
        )


def read(op: ReadoutOp, weights: dict[str, Tensor], x: Float[Tensor, "token ..."]) -> dict[str, Tensor]:
    """The parts of the result, by token."""
    rows = x.reshape(-1, op.d_in)
    (shape, _) = op.parts(tuple(x.shape[1:]))[VALUES]
    if op.kind == "linear":
        return {VALUES: affine(weights, rows).float().view(len(x), *shape)}
    top_of = _top_features if op.head is None else _top_tokens
    tops = [top_of(op, weights, part) for part in in_pieces(rows, op.d_out)]
    values, indices = (torch.cat(each).view(len(x), *shape) for each in zip(*tops, strict=True))
    return {VALUES: values.float(), INDICES: indices}


def in_pieces(rows: Tensor, d_out: int) -> tuple[Tensor, ...]:
    """As many rows at a time as can have `d_out` outputs each."""
    return rows.split(max(_OUTPUTS_AT_ONCE // d_out, 1))


def pooled(parts: dict[str, Tensor], lengths: Int[Tensor, " prompt"], d_out: int) -> dict[str, Tensor]:
    """Each prompt's mean. Of sparse features, the largest means, where a feature that a token did not keep is 0."""
    values = parts[VALUES]
    lengths = lengths.to(parts[VALUES].device)
    if INDICES not in parts:
        return {VALUES: torch.segment_reduce(values, "mean", lengths=lengths)}
    groups = in_pieces(lengths, d_out * prod(values.shape[1:-1]))
    sizes = [int(group.sum()) for group in groups]
    tops = []
    for group, own, indices in zip(groups, values.split(sizes), parts[INDICES].split(sizes), strict=True):
        sums = own.new_zeros(len(group), *own.shape[1:-1], d_out)
        starts = torch.arange(0, sums.numel(), d_out, device=own.device).view(*sums.shape[:-1], 1)
        sums.view(-1).index_add_(0, (starts.repeat_interleave(group, dim=0) + indices).flatten(), own.flatten())
        tops.append((sums / group.view(-1, *[1] * (sums.dim() - 1))).topk(own.shape[-1]))
    return dict(zip((VALUES, INDICES), map(torch.cat, zip(*tops, strict=True)), strict=True))


def affine(weights: dict[str, Tensor], rows: Tensor) -> Tensor:
    rows = rows.to(weights["matrix"].dtype)
    # In SAELens' order, so that half precision rounds alike.
    return ((rows - weights["centre"] if "centre" in weights else rows) @ weights["matrix"]).add_(weights["bias"])


def all_features(op: ReadoutOp, weights: dict[str, Tensor], rows: Tensor) -> Float[Tensor, "token feature"]:
    """What the SAE's `encode` gives, whatever `top_k` is."""
    features = _before_choosing(weights, rows).relu_()
    if op.n_active is None or op.n_active >= op.d_out:
        return features
    values, indices = features.topk(op.n_active, sorted=False)
    return features.zero_().scatter_(-1, indices, values)


def _before_choosing(weights: dict[str, Tensor], rows: Tensor) -> Tensor:
    features = affine(weights, rows)
    if "scale" in weights:
        features *= weights["scale"]
    if "threshold" in weights:
        features.masked_fill_(features <= weights["threshold"], 0.0)
    return features


def _top_features(op: ReadoutOp, weights: dict[str, Tensor], rows: Tensor) -> tuple[Tensor, Tensor]:
    values, indices = _before_choosing(weights, rows).topk(op.top_k)
    if op.n_active is not None:
        values[:, op.n_active :] = 0.0
    return values.relu_(), indices


def _top_tokens(op: ReadoutOp, weights: dict[str, Tensor], rows: Tensor) -> tuple[Tensor, Tensor]:
    assert op.head is not None
    x = rows.float()
    x = x - x.mean(dim=-1, keepdim=True) if op.head.subtracts_mean else x
    x = torch.rms_norm(x, (op.d_in,), eps=op.head.eps) * weights.get("gain", 1.0) + weights.get("shift", 0.0)
    logits = project(x.to(rows.dtype), weights["matrix"], weights.get("bias"))
    values, indices = logits.topk(op.top_k)
    if op.head.centres_logits:
        values -= logits.mean(dim=-1, keepdim=True)
    return cap_and_scale(values, op.head.logit_scale, op.head.logit_cap), indices
