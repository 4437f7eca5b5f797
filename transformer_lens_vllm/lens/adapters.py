"""The LoRA adapters that a call names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

from transformer_lens import ActivationCache
from transformer_lens.utilities import Slice, SliceInput

Lora = str | Path | Sequence[str | Path | None] | None


def location_of(adapter: Any) -> str:
    # One of vLLM's requests names its folder.
    return str(getattr(adapter, "lora_path", adapter))


def locations_of(lora: Lora) -> set[str]:
    adapters = lora if isinstance(lora, list | tuple) else [lora]
    return {location_of(adapter) for adapter in adapters if adapter is not None}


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
