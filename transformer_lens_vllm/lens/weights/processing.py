"""Compatibility mode: HookedTransformer's processed weights, on an engine that keeps its raw ones.

Each step of the processing leaves the model's function alone and moves something between activations. So the engine
runs built-in edits that make the same moves, and its activations really are the processed model's.
"""

import warnings
from collections.abc import Callable, Set
from dataclasses import dataclass, replace

import torch
from transformer_lens.model_bridge.architecture_adapter import ArchitectureAdapter

from ...edits import Add, Edit, ProjectOut
from ...protocol.model_info import ModelInfo
from ...protocol.sites import EMBED, FINAL, FOLDED_INPUT, POS_EMBED, block_site, split_site

_BLOCK_STEPS = ("fold_ln", "center_writing_weights", "fold_value_biases")
_FOLDED_NORMS = ("ln1", "ln2", "ln_final")
# What a branch adds to the stream, and the earlier sites that show it.
WRITTEN_AT = {
    "attn": ("hook_attn_out", "attn.hook_result", "attn.o.hook_out", "attn.hook_hidden_states"),
    "mlp": ("hook_mlp_out", "mlp.out.hook_out"),
}
_SEES_VALUE_BIAS = ("hook_v", "hook_attn_scores", "hook_pattern", "hook_z", "hook_result", "o.hook_out")


@dataclass(frozen=True)
class Processing:
    """Which steps of HookedTransformer's weight processing are on."""

    fold_ln: bool = False
    center_writing_weights: bool = False
    center_unembed: bool = False
    fold_value_biases: bool = False
    refactor_factored_attn_matrices: bool = False
    # Masked scores are -inf in compatibility mode, and the least finite number outside it.
    compatibility_mode: bool = False

    def possible_on(self, info: ModelInfo, adapter: ArchitectureAdapter | None, warn: bool) -> "Processing":
        """Without the steps that would change what this model computes."""
        conventions = info.overlay.conventions
        flags = [flag for flag in _BLOCK_STEPS if getattr(self, flag)]
        problem = info.overlay.why_incomplete()
        if flags and problem:
            raise NotImplementedError(f"`{flags[0]}` is not possible, since {problem}. Pass {flags[0]}=False.")
        reasons = {
            flag: "TransformerLens leaves it out for this architecture"
            for flag in _BLOCK_STEPS
            if not getattr(adapter, f"supports_{flag}", True)
        }
        if conventions.residual == "post_ln":
            reasons |= dict.fromkeys(("fold_ln", "center_writing_weights"), "its norms act on the stream itself")
        if info.logit_cap:
            reasons["center_unembed"] = "its logits are soft-capped"
        # An RMS norm sees the mean, so TransformerLens never centres what is written for one.
        possible = replace(self, center_writing_weights=self.center_writing_weights and conventions.norm == "layer")
        for flag, reason in reasons.items():
            if warn and getattr(possible, flag):
                warnings.warn(f"`{flag}` is left out for this model: {reason}.", stacklevel=4)
        return replace(possible, **dict.fromkeys(reasons, False))

    def steps(self) -> "Processing":
        """Only what changes weights."""
        return replace(self, compatibility_mode=False)

    def changes_weights(self) -> bool:
        return self.steps() != Processing()

    def folds(self, norm: str) -> bool:
        return self.fold_ln and norm.rpartition(".")[2] in _FOLDED_NORMS

    def folded_site(self, site: str, info: ModelInfo) -> str:
        """A folded norm has no gain or bias, so its output is its `hook_normalized`."""
        norm, _, leaf = site.rpartition(".")
        folded = f"{norm}.{FOLDED_INPUT}"
        if leaf == "hook_in" and folded in info.sites:
            return folded
        if site == FINAL and "ln_final" in info.norm_eps:
            return "ln_final.hook_normalized"
        return f"{norm}.hook_normalized" if leaf == "hook_out" and self.folds(norm) else site

    def edits(
        self, info: ModelInfo, seen: Set[str], written: Set[str], bias_shift: Callable[[str], torch.Tensor]
    ) -> list[tuple[str, Edit]]:
        """The built-in edits for a call that reads or writes `seen`. They run before the user's own.

        `bias_shift` gives a processed bias minus the raw one.
        """
        if not (self.fold_ln or self.center_writing_weights or self.fold_value_biases):
            return []
        centre = ProjectOut(torch.ones(info.sites[block_site(0, "hook_resid_pre")].shape))
        centred = [site for site in (EMBED, POS_EMBED) if site in info.sites]
        edits: list[tuple[str, Edit]] = []
        for layer in range(info.n_layers):
            attn = block_site(layer, "attn")
            projected = f"{attn}.o.hook_out"
            # At the first place where the call can tell, so that the mean of a user's edit stays in the stream.
            for added, *earlier in WRITTEN_AT.values():
                sites = (block_site(layer, role) for role in earlier)
                centred.append(next(filter(seen.__contains__, sites), block_site(layer, added)))
            if any(f"{attn}.{leaf}" in seen for leaf in _SEES_VALUE_BIAS):
                biases = {f"{attn}.hook_v": f"{attn}.b_V", projected: f"{attn}.b_O"}
                shifts = [(site, bias_shift(bias)) for site, bias in biases.items() if site in info.sites]
                edits += [(site, Add(shift)) for site, shift in shifts if shift.any()]
        if self.center_writing_weights:
            edits += [(site, centre) for site in centred if site in info.sites]
        if info.overlay.conventions.norm == "layer":
            # Folded weights are centred, so they cannot see a mean that an edit gave to their input.
            norms = [site.rpartition(".")[0] for site in written if split_site(site)[1].endswith(".hook_normalized")]
            edits += [(f"{norm}.reader_input", centre) for norm in sorted(norms) if self.folds(norm)]
        return edits
