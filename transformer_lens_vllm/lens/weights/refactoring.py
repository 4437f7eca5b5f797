"""`refactor_factored_attn_matrices`: each head's QK and OV circuits, factored by their singular vectors.

The circuits stay what they were, so this is a change of basis inside each head. The engine makes it on the activations.
"""

from collections.abc import Callable, Set
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens import FactoredMatrix

from ...edits import Edit
from ...protocol.model_info import ModelInfo
from ...protocol.sites import block_site

REFACTORED = ("W_Q", "b_Q", "W_K", "b_K", "W_V", "W_O")
_MOST_ERROR = 1e-3


class _ChangeOfBasis(Edit):
    """Multiply each head's vector by that head's matrix."""

    def __init__(self, matrices: Float[Tensor, "head d_head d_head"]) -> None:
        super().__init__("matmul", matrices, None)

    def arranged(self, features: tuple[int, ...], key_axis: bool) -> Tensor:
        return self.value[None, None]


@dataclass(frozen=True)
class Refactoring:
    """One attention layer's new weights, and the edits that give its activations their meaning."""

    weights: dict[str, Tensor]
    # By role. Each pair undoes itself, so a call needs only the pairs that it looks between.
    pairs: dict[tuple[str, ...], dict[str, Edit]]

    @classmethod
    def of(cls, weight: Callable[[str], Tensor]) -> "Refactoring":
        """`weight` gives the layer's "W_Q" and so on, with all other processing done."""
        # On the CPU, so that the signs of the singular vectors do not depend on the device.
        old = {leaf: weight(leaf).cpu() for leaf in REFACTORED}
        q = torch.cat([old["W_Q"], old["b_Q"][:, None]], dim=1)
        k = torch.cat([old["W_K"], old["b_K"][:, None]], dim=1)
        even = FactoredMatrix(q, k.mT).make_even()
        left, singular, right = FactoredMatrix(old["W_V"], old["W_O"]).svd()
        new_q = even.A
        new_k = even.B.mT
        new_v = left * singular[:, None]
        new_o = right.mT
        weights = (new_q[:, :-1], new_q[:, -1], new_k[:, :-1], new_k[:, -1], new_v, new_o)
        pairs = {
            ("hook_q", "hook_k"): {"hook_q": _solved(q, new_q), "hook_k": _solved(k, new_k)},
            ("hook_v", "hook_z"): {
                "hook_v": _solved(old["W_V"], new_v),
                "o.reader_input": _solved(old["W_O"].mT, right).mT,
            },
        }
        return cls(
            dict(zip(REFACTORED, weights, strict=True)),
            {seen: {role: _ChangeOfBasis(x) for role, x in pair.items()} for seen, pair in pairs.items()},
        )


def refactoring_edits(
    info: ModelInfo, seen: Set[str], of_layer: Callable[[str], Refactoring]
) -> list[tuple[str, Edit]]:
    """For a call that reads or writes `seen`. They follow the other built-in edits."""
    edits: list[tuple[str, Edit]] = []
    for attn in (block_site(layer, "attn") for layer in range(info.n_layers)):
        if not seen.isdisjoint(f"{attn}.hook_{letter}" for letter in "qkvz"):
            for roles, pair in of_layer(attn).pairs.items():
                if any(f"{attn}.{role}" in seen for role in roles):
                    edits += [(f"{attn}.{role}", edit) for role, edit in pair.items()]
    return edits


def check_refactorable(info: ModelInfo) -> None:
    shapes = [
        {getattr(info.sites.get(block_site(layer, f"attn.hook_{letter}")), "shape", None) for letter in "qkvz"}
        for layer in range(info.n_layers)
    ]
    if info.overlay.conventions.rotary:
        reason = "with rotary position embeddings, a head has no one QK circuit"
    elif any(len(each) > 1 or None in each for each in shapes):
        reason = "it needs heads that each have their own queries, keys and values"
    else:
        return
    raise NotImplementedError(
        f"refactor_factored_attn_matrices is not possible on this model: {reason}. Use `bridge.OV.svd()`."
    )


def _solved(old: Float[Tensor, "head d d_head"], new: Float[Tensor, "head d d_head"]) -> Tensor:
    """The matrices `x` for which `old @ x == new`."""
    x = torch.linalg.pinv(old.double()) @ new.double()
    if ((old.double() @ x - new).norm(dim=(1, 2)) > _MOST_ERROR * new.norm(dim=(1, 2))).any():
        raise NotImplementedError(
            "refactor_factored_attn_matrices needs heads of full rank, and this model has one that is not. Turn it off."
        )
    return x.float()
