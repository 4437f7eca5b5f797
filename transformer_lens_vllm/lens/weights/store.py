"""Weights in TransformerLens' layout, fetched when first asked for and processed as compatibility mode says."""

from collections.abc import Callable

import torch
from einops import einsum, repeat

from ..._utils.tensors import dtype_named
from ...protocol.backend import Backend
from ...protocol.sites import block_site, split_site
from .processing import Processing

_WRITERS = ("W_E", "W_pos", "W_O", "b_O", "W_out", "b_out")
_ATTENTION_READERS = ("Q", "K", "V")
_MLP_READERS = ("in", "gate")


class WeightStore:
    """The copies of weights that users hold. Names are those of `tl_parameters`, such as "blocks.3.attn.W_Q"."""

    def __init__(self, backend: Backend, processing: Processing) -> None:
        self._backend = backend
        self._info = backend.info
        self._device = torch.device(backend.info.device)
        self._processing = processing
        self._layer_norm = backend.info.overlay.conventions.norm == "layer"
        # Name -> the tensor that users hold, and its version when it was made.
        self._given: dict[str, tuple[torch.Tensor, int]] = {}
        self._shifts: dict[str, torch.Tensor] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._info.ranks_of_weight

    def names(self) -> list[str]:
        return list(self._info.ranks_of_weight)

    def get(self, name: str) -> torch.Tensor:
        return self._kept(name, lambda: self._fetch(name))

    def stacked(self, path: str) -> torch.Tensor:
        """One weight of every block, such as "attn.W_Q", along a new first axis."""
        layers = range(self._info.n_layers)
        return self._kept(path, lambda: torch.stack([self._fetch(block_site(layer, path)) for layer in layers]))

    def bias_shift(self, name: str) -> torch.Tensor:
        """What must be added to the output of the raw `b_V` or `b_O`'s layer to get the processed layer's."""
        if name not in self._shifts:
            with self._without_autocast():
                shift = self._processed(name) - (self._folded(name) if name.endswith("b_V") else self._raw(name))
            self._shifts[name] = shift.cpu()
        return self._shifts[name]

    def refuse_changes(self) -> None:
        for name, (tensor, version) in list(self._given.items()):
            if tensor._version != version:
                del self._given[name]
                raise RuntimeError(
                    f"{name} was changed in place, but it is a copy and the model would not see that. It has been "
                    "restored. Change activations with a hook, or clone the weight first."
                )

    def _kept(self, name: str, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        if name not in self._given:
            with torch.inference_mode(False), self._without_autocast():
                tensor = make()
            self._given[name] = tensor, tensor._version
        return self._given[name][0]

    def _without_autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, enabled=False)

    def _fetch(self, name: str) -> torch.Tensor:
        dtype = dtype_named(self._info.dtype)
        return self._processed(name).to(dtype, memory_format=torch.contiguous_format, copy=True)

    def _raw(self, name: str) -> torch.Tensor:
        """In float32. A bias that the model lacks is zeros, and a gain ones."""
        if name not in self:
            raise AttributeError(f"This model has no weight {name}.")
        if (tensor := self._backend.weight(name)) is not None:
            return tensor.float()
        module, _, leaf = name.rpartition(".")
        if leaf in ("w", "b"):
            d_model = self._info.d_model
            return torch.full((d_model,), float(leaf == "w"), dtype=torch.float32, device=self._device)
        matrix = self._raw(f"{module}.W{leaf[1:]}")
        return torch.zeros_like(matrix[0, 0] if leaf == "b_O" else matrix.select(-2, 0))

    def _folded(self, name: str) -> torch.Tensor:
        tensor = self._raw(name)
        module, _, leaf = name.rpartition(".")
        if leaf in ("w", "b") and self._processing.folds(module):
            return torch.full_like(tensor, float(leaf == "w"))
        norm = self._norm_before(name)
        if norm is None or not self._processing.fold_ln:
            return tensor
        if leaf.startswith("b_"):
            return tensor + self._raw(f"{norm}.b") @ self._raw(f"{module}.W{leaf[1:]}")
        tensor = tensor * self._raw(f"{norm}.w")[:, None]
        return tensor - tensor.mean(dim=-2, keepdim=True) if self._layer_norm else tensor

    def _processed(self, name: str) -> torch.Tensor:
        processing, tensor = self._processing, self._folded(name)
        module, _, leaf = name.rpartition(".")
        if processing.fold_value_biases and leaf == "b_V":
            return torch.zeros_like(tensor)
        if processing.fold_value_biases and leaf == "b_O" and f"{module}.b_V" in self:
            value_bias, matrix = self._folded(f"{module}.b_V"), self._raw(f"{module}.W_O")
            value_bias = repeat(value_bias, "kv_head d_head -> (kv_head n) d_head", n=len(matrix) // len(value_bias))
            tensor = tensor + einsum(value_bias, matrix, "head d_head, head d_head d_model -> d_model")
        if (processing.center_writing_weights and leaf in _WRITERS) or (
            processing.center_unembed and module == "unembed"
        ):
            return tensor - tensor.mean(dim=-1, keepdim=True)
        return tensor

    def _norm_before(self, name: str) -> str | None:
        """The norm whose output this weight's layer reads."""
        layer, letter = split_site(name)[0], name.rpartition("_")[2]
        if layer is None:
            candidates = ["ln_final"] if letter == "U" else []
        elif letter in _MLP_READERS:
            shares_ln1 = self._info.overlay.conventions.residual == "parallel"
            candidates = [block_site(layer, role) for role in ("ln2", "ln1")[: 1 + shares_ln1]]
        else:
            candidates = [block_site(layer, "ln1")] if letter in _ATTENTION_READERS else []
        return next(filter(self._info.norm_eps.__contains__, candidates), None)
