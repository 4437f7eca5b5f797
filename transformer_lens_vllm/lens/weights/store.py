"""The values of weights in TransformerLens' layout, processed as compatibility mode says."""

import torch
from einops import einsum, repeat

from ..._utils.tensors import dtype_named
from ...protocol.backend import Backend
from ...protocol.sites import block_site, split_site
from .edit_log import EditLog
from .processing import Processing
from .refactoring import REFACTORED, Refactoring

WRITERS = ("W_E", "W_pos", "W_O", "b_O", "W_out", "b_out")
_ATTENTION_READERS = ("Q", "K", "V")
_MLP_READERS = ("in", "gate")


class WeightStore:
    """Makes processed weights of raw ones. Names are those of `tl_parameters`, such as "blocks.3.attn.W_Q"."""

    def __init__(self, backend: Backend, processing: Processing, edit_log: EditLog) -> None:
        self._info = backend.info
        self._device = torch.device(backend.info.device)
        self._processing = processing
        self._layer_norm = backend.info.overlay.conventions.norm == "layer"
        self._edit_log = edit_log
        self._shifts: dict[str, torch.Tensor] = {}
        self._refactorings: dict[str, Refactoring] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._info.ranks_of_weight

    def fetch(self, name: str) -> torch.Tensor:
        """A new copy, in the model's dtype."""
        dtype = dtype_named(self._info.dtype)
        module, _, leaf = name.rpartition(".")
        is_refactored = self._processing.refactor_factored_attn_matrices and leaf in REFACTORED
        with torch.inference_mode(False), self._without_autocast():
            tensor = self.refactoring(module).weights[leaf] if is_refactored else self._processed(name)
            return tensor.to(self._device, dtype, memory_format=torch.contiguous_format, copy=True)

    def is_folded(self, name: str) -> bool:
        """Whether the processed weight has lost what would give its raw value."""
        processing = self._processing
        module, _, leaf = name.rpartition(".")
        return (
            processing.folds(module)
            or (processing.fold_ln and self._norm_before(name) is not None)
            or (processing.fold_value_biases and leaf == "b_V")
            or (processing.refactor_factored_attn_matrices and module.endswith(".attn"))
            or (processing.center_unembed and module == "unembed")
        )

    def folded_value_bias(self, module: str, matrix: torch.Tensor) -> torch.Tensor:
        """What `fold_value_biases` adds to the `b_O` of an attention layer whose `W_O` is `matrix`."""
        with self._without_autocast():
            value_bias = self._folded(f"{module}.b_V")
            value_bias = repeat(value_bias, "kv_head d_head -> (kv_head n) d_head", n=len(matrix) // len(value_bias))
            return einsum(value_bias, matrix.float(), "head d_head, head d_head d_model -> d_model")

    def bias_shift(self, name: str) -> torch.Tensor:
        """What must be added to the output of the raw `b_V` or `b_O`'s layer to get the processed layer's."""
        if name not in self._shifts:
            with self._without_autocast():
                shift = self._processed(name) - (self._folded(name) if name.endswith("b_V") else self._raw(name))
            self._shifts[name] = shift.cpu()
        return self._shifts[name]

    def refactoring(self, attn: str) -> Refactoring:
        if attn not in self._refactorings:
            with torch.inference_mode(False), self._without_autocast():
                self._refactorings[attn] = Refactoring.of(lambda leaf: self._processed(f"{attn}.{leaf}"))
        return self._refactorings[attn]

    def forget_shifts(self) -> None:
        self._shifts = {}
        self._refactorings = {}

    def _without_autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, enabled=False)

    def _raw(self, name: str) -> torch.Tensor:
        """In float32. A bias that the model lacks is zeros, and a gain ones."""
        if name not in self:
            raise AttributeError(f"This model has no weight {name}.")
        tensor = self._edit_log.raw(name)
        if tensor is not None:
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
        processing = self._processing
        tensor = self._folded(name)
        module, _, leaf = name.rpartition(".")
        if processing.fold_value_biases and leaf == "b_V":
            return torch.zeros_like(tensor)
        if processing.fold_value_biases and leaf == "b_O" and f"{module}.b_V" in self:
            tensor = tensor + self.folded_value_bias(module, self._raw(f"{module}.W_O"))
        may_be_centred = leaf in WRITERS and module not in self._edit_log.uncentred
        centres_writer = processing.center_writing_weights and may_be_centred
        centres_unembed = processing.center_unembed and module == "unembed"
        if centres_writer or centres_unembed:
            return tensor - tensor.mean(dim=-1, keepdim=True)
        return tensor

    def _norm_before(self, name: str) -> str | None:
        """The norm whose output this weight's layer reads."""
        layer, _ = split_site(name)
        letter = name.rpartition("_")[2]
        if layer is None:
            candidates = ["ln_final"] if letter == "U" else []
        elif letter in _MLP_READERS:
            shares_ln1 = self._info.overlay.conventions.residual == "parallel"
            candidates = [block_site(layer, "ln2")]
            if shares_ln1:
                candidates.append(block_site(layer, "ln1"))
        else:
            candidates = [block_site(layer, "ln1")] if letter in _ATTENTION_READERS else []
        return next(filter(self._info.norm_eps.__contains__, candidates), None)
