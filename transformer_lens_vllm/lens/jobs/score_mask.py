"""An `attention_mask` with four axes, which says for each query which keys it sees."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ...edits import Add, Edit
from ...protocol.sites import block_site
from ..context import BridgeContext
from ..text.batch import Batch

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
