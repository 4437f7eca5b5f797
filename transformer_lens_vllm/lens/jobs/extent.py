"""Which part of the model a forward pass runs, and what it is given beside token ids: vectors, or a mask of scores."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ..._utils.checks import check_int
from ...edits import Add, Edit, Set
from ...protocol.images import is_vision_hook
from ...protocol.sites import BEFORE_BLOCKS, EMBED, ID_SITES, block_site, split_site
from ..context import BridgeContext
from ..text.codec import Batch

_LEAST = torch.finfo(torch.float32).min
# Older code masks with this, in place of the least number.
_MASKED = -1e4


@dataclass(frozen=True)
class ScoreMask:
    """It is added to every layer's attention scores. All tokens run, and each one's position is its column."""

    bias: Float[Tensor, "batch head query key"]

    @classmethod
    def of(cls, mask: Any) -> Self | None:
        """None for a mask of padding, or for no mask."""
        if getattr(mask, "ndim", None) != 4:
            return None
        mask = torch.as_tensor(mask)
        if mask.dtype == torch.bool:
            return cls(torch.where(mask, 0.0, _LEAST).float())
        return cls(mask.float().clamp(min=_LEAST))

    def edits(self, context: BridgeContext, batch: Batch, layers: range) -> dict[str, Edit]:
        """By site, for a pass over these layers."""
        if batch.has_images():
            raise NotImplementedError("With images, attention_mask has two axes. Use `edits.MaskAttention`.")
        width = batch.padding.width
        info = context.info
        whole = (len(batch), context.cfg.n_heads, width, width)
        if not all(size in (1, full) for size, full in zip(self.bias.shape, whole, strict=True)):
            raise ValueError(f"attention_mask has shape {tuple(self.bias.shape)}, which does not broadcast to {whole}.")
        if not batch.padding.is_full:
            raise ValueError("An attention_mask with four axes needs prompts of one length. Pass a tensor of ids.")
        bias = self.bias.expand(-1, -1, width, width)
        is_later = torch.ones(width, width, dtype=torch.bool, device=bias.device).triu(1)
        if (bias[..., is_later] > _MASKED).any():
            raise NotImplementedError(
                "This attention_mask lets a token see later ones, and the engine's attention is causal. "
                "Mask every key after the query: False in a boolean mask, or -inf in one that is added."
            )
        if exceeds_window(context, batch):
            raise NotImplementedError(
                "An attention_mask with four axes replaces this model's sliding windows or chunks, which the engine "
                "keeps. Add it to `attn.hook_attn_scores` with a hook."
            )
        mixing = [layer for layer in layers if block_site(layer, "hook_attn_out") in info.sites]
        sites = [block_site(layer, "attn.hook_attn_scores") for layer in mixing]
        lacking = [site for site in sites if site not in info.sites]
        if lacking:
            raise NotImplementedError(f"An attention_mask with four axes needs {lacking[0]}, which this model lacks.")
        # The engine has masked the later keys already.
        return dict.fromkeys(sites, Add(bias.masked_fill(is_later, 0.0)))

    def scored(self, tokens: Int[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos"]:
        """The tokens that a loss counts. As in TransformerLens, one that no head lets see itself is padding."""
        n_prompts, width = tokens.shape
        own_scores = self.bias.detach().expand(n_prompts, -1, width, width).diagonal(dim1=-2, dim2=-1)
        return (own_scores >= -1).any(dim=1).cpu()


def exceeds_window(context: BridgeContext, batch: Batch) -> bool:
    """Whether some layer's attention spans fewer places than the batch has."""
    settings = context.backend.hf_config.get_text_config()
    windows = (getattr(settings, key, None) for key in ("sliding_window", "attention_chunk_size"))
    return any(window < batch.padding.width for window in windows if window)


@dataclass(frozen=True)
class Extent:
    """By default the whole model, from token ids."""

    start: int | None = None
    stop: int | None = None
    # Site -> what the pass is given there.
    inputs: dict[str, Tensor] = field(default_factory=dict)
    # Where a module is called by itself: the beginnings of its sites' names, and the site of its output.
    prefixes: tuple[str, ...] = ()
    output: str | None = None
    score_mask: ScoreMask | None = None

    @classmethod
    def of(cls, context: BridgeContext, input: Any, start_at_layer: int | None, stop_at_layer: int | None) -> Self:
        n_layers = context.cfg.n_layers
        start = _layer("start_at_layer", start_at_layer, n_layers, n_layers - 1)
        stop = _layer("stop_at_layer", stop_at_layer, n_layers, n_layers)
        if start is not None and stop is not None and stop < start:
            raise ValueError(f"stop_at_layer={stop} comes before start_at_layer={start}.")
        fewest_axes = 3 if start is None else 2
        is_vectors = isinstance(input, Tensor) and input.is_floating_point() and input.dim() >= fewest_axes
        if not is_vectors:
            if start is not None:
                raise ValueError("start_at_layer needs the residual stream as input, `[batch, pos, d_model]`.")
            return cls(start, stop)
        conventions = context.info.overlay.conventions
        if block_site(0, "hook_per_layer_out") in context.info.sites or conventions.rereads_embedding:
            raise NotImplementedError("Each block of this model reads the token ids too. Pass ids, and set a hook.")
        vectors = checked_vectors(context, input)
        if start is not None:
            return cls(start, stop, {block_site(start, "hook_resid_pre"): vectors})
        if conventions.hidden_embed_scale:
            raise NotImplementedError("This model scales its embedding in its own way. Pass ids, and set `hook_embed`.")
        settings = context.backend.hf_config
        # Hugging Face applies this factor to given embeddings too, except in Falcon-H1. `hook_embed` comes after it.
        factor = 1 if settings.model_type == "falcon_h1" else getattr(settings, "embedding_multiplier", 1)
        return cls(start, stop, {EMBED: vectors * factor})

    def with_mask(self, attention_mask: Any) -> tuple[Self, Any]:
        """A mask with four axes becomes a part of the pass. Any other is returned, since it is one of padding."""
        score_mask = ScoreMask.of(attention_mask)
        if score_mask is None:
            return self, attention_mask
        return replace(self, score_mask=score_mask), None

    def edits(self, context: BridgeContext, batch: Batch) -> dict[str, Edit]:
        """By site, what the pass is given, as edits that come before any hook."""
        edits: dict[str, Edit] = {site: Set(x) for site, x in self.inputs.items()}
        if self.score_mask is None:
            return edits
        layers = range(context.info.n_layers)[self.start : self.stop]
        return edits | self.score_mask.edits(context, batch, layers)

    def scored(self, batch: Batch) -> Bool[Tensor, "batch pos"]:
        """The tokens that a loss counts."""
        return batch.mask() if self.score_mask is None else self.score_mask.scored(batch.tokens)

    def batch(
        self,
        context: BridgeContext,
        input: Any,
        prepend_bos: Any,
        padding_side: Any,
        mask: Any,
        template_kwargs: Any = None,
    ) -> Batch:
        if not self.inputs:
            batch = context.text.batch(input, prepend_bos, padding_side, mask, chat_template_kwargs=template_kwargs)
            return _checked_gaps(context, batch)
        if prepend_bos or template_kwargs:
            raise ValueError("prepend_bos and chat_template_kwargs need text. Vectors run as they are given.")
        vectors = next(iter(self.inputs.values()))
        ids = torch.zeros(vectors.shape[:2], dtype=torch.long, device="cpu")
        batch = context.text.batch(ids, None, padding_side, torch.ones_like(ids) if mask is None else mask)
        return _checked_gaps(context, replace(batch, has_ids=False))

    def output_site(self) -> str | None:
        """What the pass returns in place of logits."""
        if self.output or self.stop is None:
            return self.output
        if self.stop == (self.start or 0):
            return block_site(self.stop, "hook_resid_pre")
        return block_site(self.stop - 1, "hook_resid_post")

    def has_value(self, site: str) -> bool:
        """Whether running on to this site would give it a meaningful value."""
        if self.output:
            return site.startswith(self.prefixes)
        if site == ID_SITES[0] and self.inputs:
            return False
        return self.start is None or not _comes_before(site, self.start)

    def why_not_reached(self, site: str) -> str | None:
        if not self.has_value(site):
            if self.output:
                return "is outside the module that is called"
            return "needs token ids as input" if self.start is None else f"comes before start_at_layer={self.start}"
        if self.stop is None or _comes_before(site, self.stop):
            return None
        return f"comes after stop_at_layer={self.stop}"


def checked_vectors(context: BridgeContext, x: Any) -> Tensor:
    """As `[batch, pos, d_model]`."""
    d_model = context.cfg.d_model
    if not (isinstance(x, Tensor) and x.is_floating_point() and x.dim() in (2, 3) and x.shape[-1] == d_model):
        found = f"{x.dtype} {tuple(x.shape)}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
        raise ValueError(f"The input must be a float tensor of shape [batch, pos, {d_model}], not {found}.")
    return x if x.dim() == 3 else x[None]


def position_rows(context: BridgeContext, batch: Batch, position_ids: Any) -> list[list[int]]:
    """Each prompt's, without those of its padding."""
    if not context.info.overlay.conventions.rotary and "hook_pos_embed" not in context.info.sites:
        raise NotImplementedError("This model has no position embedding, so position_ids would have no effect.")
    ids = torch.atleast_2d(torch.as_tensor(position_ids)).cpu()
    shape = tuple(batch.tokens.shape)
    if ids.is_floating_point() or ids.dtype == torch.bool or ids.shape not in (shape, (1, shape[1])):
        raise ValueError(f"position_ids must be integers of shape {shape}, not {ids.dtype} {tuple(ids.shape)}.")
    return [row.tolist() for row in ids.expand(shape)[batch.mask()].split(batch.padding.lengths)]


def _comes_before(site: str, block: int) -> bool:
    layer, _ = split_site(site)
    if layer is None:
        return site in BEFORE_BLOCKS or is_vision_hook(site)
    return layer < block


def _layer(name: str, given: int | None, n_layers: int, most: int) -> int | None:
    if given is None:
        return None
    layer = check_int(name, given, -n_layers, most)
    return layer if layer >= 0 else n_layers + layer


def _checked_gaps(context: BridgeContext, batch: Batch) -> Batch:
    """A prompt runs with its gaps closed, which is what Hugging Face computes unless a layer counts the columns."""
    if batch.gapped_mask is not None:
        settings = context.backend.hf_config.get_text_config()
        if exceeds_window(context, batch) or "linear_attention" in (getattr(settings, "layer_types", None) or ()):
            raise NotImplementedError(
                "In this model's sliding windows, chunks or linear attention, a masked token still takes up a place. "
                "Remove such tokens from the prompt, and mask only padding."
            )
    return batch
