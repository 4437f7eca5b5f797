"""`bridge.blocks[i].attn.W_Q` and the like: small modules that stand where TransformerLens has its components."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from einops import rearrange, repeat
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens import FactoredMatrix

from ...protocol.model_info import ModelInfo
from ...protocol.sites import block_site
from ..context import HasContext
from ..hooks.registry import refuse_backward
from ..sealed import Sealed


class _Weightless(Sealed):
    """torch would find no parameters here, and do nothing to them without a word."""

    def named_parameters(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("The engine holds the parameters. `bridge.tl_parameters()` has copies of them.")

    def load_state_dict(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("The engine's weights cannot be replaced. Save a checkpoint, and boot that.")

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            raise refuse_backward("requires_grad_(True)")
        return self


class _Blocks(_Weightless, nn.ModuleList):
    """`bridge.blocks`."""


class View(_Weightless):
    """Its weights are fetched when first read, and its hook points are the bridge's own."""

    def __init__(self, owner: HasContext, path: str, points: dict[str, dict[str, nn.Module]]) -> None:
        super().__init__()
        self._owner = owner
        self._path = path
        for leaf, point in points.get(path, {}).items():
            self.add_module(leaf, point)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and f"{self._path}.{name}" in self._owner._context.weights:
            return self._owner._context.weights.get(f"{self._path}.{name}")
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) or (self._sealed_path and f"{self._path}.{name}" in self._owner._context.weights):
            raise AttributeError(f"The engine's weights cannot be replaced. Use a hook in place of setting {name}.")
        super().__setattr__(name, value)

    def train(self, mode: bool = True) -> Self:
        # The parts that can be called here have no dropout, and may sit in a module of the user's that trains.
        if mode and type(self).forward is View.forward:
            raise NotImplementedError("The engine is always in evaluation mode.")
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        dtype = self._owner.cfg.dtype
        if fn(torch.empty(0, dtype=dtype)).dtype != dtype:
            raise NotImplementedError(f"The engine stays in {dtype}. Boot another bridge.")
        return self

    def forward(self, *args: Any) -> Any:
        raise NotImplementedError(f"{self._path} runs only inside the engine. Use a hook to read or set its input.")


class AttentionView(View):
    """`blocks[i].attn`, with its circuits."""

    @property
    def QK(self) -> FactoredMatrix:
        return query_key_circuit(self.W_Q, self.W_K)

    @property
    def OV(self) -> FactoredMatrix:
        return output_value_circuit(self.W_V, self.W_O)


class NormView(View):
    """A norm, which can be called."""

    eps: float
    uses_rms_norm: bool

    @property
    def weight(self) -> Float[Tensor, " d_model"]:
        return self.w

    @property
    def bias(self) -> Float[Tensor, " d_model"] | None:
        return None if self.uses_rms_norm else self.b

    def forward(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        wide = x.float() if self.uses_rms_norm else x.float() - x.float().mean(dim=-1, keepdim=True)
        normalized = wide / (wide.square().mean(dim=-1, keepdim=True) + self.eps).sqrt()
        return (normalized * self.w.to(x.device) + self.b.to(x.device)).to(x.dtype)


class EmbedView(View):
    """`bridge.embed`, which can be called on token ids."""

    def forward(self, tokens: Int[Tensor, "..."]) -> Float[Tensor, "... d_model"]:
        return self.W_E[tokens]


class UnembedView(View):
    """`bridge.unembed`, which can be called on the final state."""

    def forward(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_vocab"]:
        with torch.autocast(x.device.type, enabled=False):
            return x.to(self.W_U.dtype) @ self.W_U.to(x.device) + self.b_U.to(x.device)


def _per_query_head(weight: Tensor, like: Tensor) -> Tensor:
    return repeat(
        weight, "... kv_head d_in d_out -> ... (kv_head n) d_in d_out", n=like.shape[-3] // weight.shape[-3]
    ).clone()


def query_key_circuit(w_q: Tensor, w_k: Tensor) -> FactoredMatrix:
    return FactoredMatrix(w_q, rearrange(_per_query_head(w_k, w_q), "... d_model d_head -> ... d_head d_model"))


def output_value_circuit(w_v: Tensor, w_o: Tensor) -> FactoredMatrix:
    return FactoredMatrix(_per_query_head(w_v, w_o), w_o)


def make_views(owner: HasContext, info: ModelInfo) -> dict[str, nn.Module]:
    """The bridge's attributes `embed`, `blocks`, `ln_final` and so on, for those that this model has."""
    conventions = info.overlay.conventions
    points: dict[str, dict[str, nn.Module]] = {}
    for name, point in owner._context.hooks.points.items():
        path, _, leaf = name.rpartition(".")
        points.setdefault(path, {})[leaf] = point

    def norm(path: str) -> NormView:
        view = NormView(owner, path, points)
        view.eps, view.uses_rms_norm = info.norm_eps[path], conventions.norm != "layer"
        return view

    def block(layer: int) -> View:
        view = View(owner, f"blocks.{layer}", points)
        view.attn = AttentionView(owner, block_site(layer, "attn"), points)
        view.mlp = View(owner, block_site(layer, "mlp"), points)
        for role in ("ln1", "ln1_post", "ln2", "ln2_post"):
            if block_site(layer, role) in info.norm_eps:
                view.add_module(role, norm(block_site(layer, role)))
        # What ActivationCache reads to decompose the stream.
        view.mlp_input_includes_attn = conventions.residual != "parallel"
        view.residual_contribution_scale = view.attn._result_contribution_scale = info.branch_scale
        return view

    views: dict[str, nn.Module] = {
        "embed": EmbedView(owner, "embed", points),
        "blocks": _Blocks(map(block, range(info.n_layers))),
        "unembed": UnembedView(owner, "unembed", points),
        **points.get("", {}),
    }
    if "pos_embed.W_pos" in info.ranks_of_weight:
        views["pos_embed"] = View(owner, "pos_embed", points)
    if "ln_final" in info.norm_eps:
        views["ln_final"] = norm("ln_final")
    for name, view in views.items():
        for path, module in view.named_modules(prefix=name):
            if isinstance(module, _Weightless):
                module.seal(path)
    return views
