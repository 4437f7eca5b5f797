"""The LoRA adapters that a call names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

from transformer_lens import ActivationCache
from transformer_lens.utilities import Slice, SliceInput

from .text.codec import Batch

Lora = str | Path | Sequence[str | Path | None] | None


def _location_of(adapter: Any) -> str:
    # One of vLLM's requests names its folder.
    return str(getattr(adapter, "lora_path", adapter))


def locations_of(lora: Lora) -> set[str]:
    adapters = lora if isinstance(lora, list | tuple) else [lora]
    return {_location_of(adapter) for adapter in adapters if adapter is not None}


def locations_by_row(lora: Lora, batch: Batch) -> dict[int, str]:
    """Without the rows that run on the base model."""
    adapters = lora if isinstance(lora, list | tuple) else [lora] * batch.n_prompts
    if len(adapters) != batch.n_prompts:
        raise ValueError(
            f"`lora` has {len(adapters)} entries for {batch.n_prompts} prompts. Use None for the base model."
        )
    locations: dict[int, str] = {}
    for prompt, adapter in enumerate(adapters):
        if adapter is not None:
            locations |= dict.fromkeys(batch.rows_of(prompt), _location_of(adapter))
    return locations


class AdaptedCache(ActivationCache):
    """The cache of a call with an adapter. What it would compute from `W_O` or `W_out` would lack the adapter."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "The results of heads and neurons are computed from the base weights, and this cache was made with "
            "`lora`. Merge the adapter, or use `decompose_resid`."
        )

    compute_head_results = stack_head_results = get_neuron_results = stack_neuron_results = _refuse

    def apply_slice_to_batch_dim(self, batch_slice: Slice | SliceInput) -> Self:
        sliced = super().apply_slice_to_batch_dim(batch_slice)
        sliced.__class__ = type(self)
        return sliced
