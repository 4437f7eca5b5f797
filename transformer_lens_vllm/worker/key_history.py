"""A job's keys and values of earlier steps, from which attention patterns are recomputed."""

import numpy as np
import torch


class KeyHistory:
    """By layer. Each prompt that is under way has a slot: a row of the job's width."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._slots: dict[int, int] = {}
        self._free: list[int] = []
        self._layers: dict[int, list[torch.Tensor]] = {}

    def slots_of(self, prompts: list[int]) -> np.ndarray:
        for prompt in sorted(set(prompts).difference(self._slots)):
            self._slots[prompt] = self._free.pop() if self._free else len(self._slots)
        return np.array(list(map(self._slots.__getitem__, prompts)))

    @torch.inference_mode()
    def forget(self, prompt: int) -> None:
        slot = self._slots.pop(prompt, None)
        if slot is not None:
            self._free.append(slot)
            # The next prompt's padding must hold no values.
            for kept in self._layers.values():
                kept[1][slot : slot + 1] = 0

    def extend(self, layer: int, places: slice | torch.Tensor, new: list[torch.Tensor]) -> list[torch.Tensor]:
        """Write rows at these places of the slots, end to end, and return all as `[slot, column, head, d_head]`."""
        n_slots = len(self._slots) + len(self._free)
        kept = self._layers.get(layer) or [x.new_empty(0, self._width, *x.shape[1:]) for x in new]
        missing = n_slots - len(kept[0])
        if missing:
            kept = [torch.cat([x, x.new_zeros(missing, *x.shape[1:])]) for x in kept]
            self._layers[layer] = kept
        for x, rows in zip(kept, new, strict=True):
            x.flatten(0, 1)[places] = rows
        return kept
