"""From an edited weight, raw or processed, to what the engine must hold and do to compute the same."""

from collections.abc import Callable, Iterator, Set

from torch import Tensor

from ...edits import Add, Edit, ProjectOut
from ...protocol.backend import Backend
from ...protocol.model_info import W_E, W_U
from ...protocol.sites import EMBED, POS_EMBED, block_site, split_site
from .edit_log import EditLog
from .processing import WRITTEN_AT, Processing
from .refactoring import refactoring_edits
from .store import WRITERS, WeightStore

# By a module's role: its weights that write to the stream, and the sites at which compatibility mode may centre that.
_WRITERS_OF = {"embed": ("W_E",), "pos_embed": ("W_pos",), "attn": ("W_O", "b_O"), "mlp": ("W_out", "b_out")}
_CENTRED_AT = {"embed": (EMBED,), "pos_embed": (POS_EMBED,), **WRITTEN_AT}


class Editor:
    """Takes edits under one processing of the weights."""

    def __init__(self, backend: Backend, processing: Processing, store: WeightStore, edit_log: EditLog) -> None:
        self._info = backend.info
        self._processing = processing
        self._store = store
        self._edit_log = edit_log
        self.is_processed = processing.changes_weights()

    def twin(self, name: str) -> str | None:
        """The weight that is this one's transpose. As in TransformerLens, processing unties them."""
        is_processed = self.is_processed or self._edit_log.has_processed_edits
        is_tied = self._info.tied_embeddings and not is_processed and W_E in self._info.weights
        return {W_E: W_U, W_U: W_E}.get(name) if is_tied else None

    def refusal(self, name: str) -> str | None:
        """Why this weight cannot be edited."""
        if self._info.why_read_only:
            return self._info.why_read_only
        layer, role = split_site(name)
        if name not in self._info.weights:
            has_post_norm = layer is not None and block_site(layer, "ln2_post") in self._info.norm_eps
            if role != "attn.b_O" and (role != "mlp.b_out" or has_post_norm):
                return "the engine's model does not have it. A hook can add to that layer's output"
            matrix = self._info.weights.get(name.replace(".b_", ".W_"))
            if self._processing.center_writing_weights and not (matrix and matrix.writable):
                return "the engine would need that layer's centred matrix, and holds it quantised. Use a hook"
        elif not self._info.weights[name].writable:
            return "the engine holds it quantised, or in another form. A hook can change that layer's output"
        if self._store.is_folded(name):
            return "compatibility mode has folded, centred or refactored it. Edit it before `enable_compatibility_mode`"
        return None

    def record(self, changed: dict[str, Tensor], current: Callable[[str], Tensor]) -> None:
        """`current` gives any weight as the user sees it."""
        values = dict(changed)
        for name, value in changed.items():
            twin = self.twin(name)
            if twin:
                values[twin] = value.T
        uncentred = set()
        for module in {name.rpartition(".")[0] for name in changed if name.rpartition(".")[2] in WRITERS}:
            role = module.rpartition(".")[2]
            if self._processing.center_writing_weights and module not in self._edit_log.uncentred:
                # The edit may have a mean, which must reach the stream. So the engine takes the centred weights.
                values |= {f"{module}.{leaf}": current(f"{module}.{leaf}") for leaf in _WRITERS_OF[role]}
                uncentred.add(module)
            if self._processing.fold_value_biases and role == "attn" and f"{module}.b_V" in self._store:
                # The engine's values still have their bias, which passes through the new W_O.
                folded = self._store.folded_value_bias(module, current(f"{module}.W_O"))
                values[f"{module}.b_O"] = current(f"{module}.b_O").float() - folded
        self._edit_log.record(values, uncentred, self.is_processed)
        self._store.forget_shifts()

    def built_in_edits(self, seen: Set[str], written: Set[str]) -> list[tuple[str, Edit]]:
        """For a call that reads or writes `seen`: the biases that the engine lacks, and then compatibility mode's."""
        edits = self._processing.edits(self._info, seen, written, self._store.bias_shift)
        uncentred = set(self._uncentred_sites())
        if uncentred:
            edits = [(site, edit) for site, edit in edits if not (isinstance(edit, ProjectOut) and site in uncentred)]
        if self._processing.refactor_factored_attn_matrices:
            edits += refactoring_edits(self._info, seen, self._store.refactoring)
        return [*(self._adding(name, bias, seen) for name, bias in self._edit_log.added.items()), *edits]

    def _uncentred_sites(self) -> Iterator[str]:
        for module in self._edit_log.uncentred:
            layer, role = split_site(module)
            yield from (site if layer is None else block_site(layer, site) for site in _CENTRED_AT[role])

    def _adding(self, name: str, bias: Tensor, seen: Set[str]) -> tuple[str, Edit]:
        layer, role = split_site(name)
        assert layer is not None
        projected = block_site(layer, "attn.o.hook_out")
        is_seen = projected in seen or block_site(layer, "attn.hook_hidden_states") in seen
        if role == "attn.b_O" and (is_seen or block_site(layer, "ln1_post") in self._info.norm_eps):
            return projected, Add(bias)
        output = block_site(layer, "mlp.out.hook_out")
        if role == "mlp.b_out" and output in seen:
            return output, Add(bias)
        # CUDA graphs serve these sites.
        branch = "hook_attn_out" if role == "attn.b_O" else "hook_mlp_out"
        return block_site(layer, branch), Add(bias, self._info.branch_scale)
