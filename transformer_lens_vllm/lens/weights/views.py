"""`bridge.blocks[i].attn.W_Q` and the like: small modules that stand where TransformerLens has its components."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens import FactoredMatrix

from ...protocol.model_info import ModelInfo
from ...protocol.sites import BLOCK_NORMS, EMBED, FINAL, block_site
from ..calls.modules import run_attention, run_block, run_mlp
from ..context import HasContext
from ..hooks.local import run_point
from ..interface.component import Component
from ..sealed import Sealed
from .derived import output_value_circuit, query_key_circuit
from .tensor import refuse_gradient


class _WeightAttribute:
    """An attribute of the bridge for one weight, or for one of every block's, stacked."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = f"{self._module}.{name}"

    def __get__(self, bridge: HasContext | None, owner: type | None = None) -> Any:
        if bridge is None:
            return self
        return bridge._context.weights.get(self._name)

    def __set__(self, bridge: HasContext, value: Any) -> None:
        bridge._context.weights.assign(self._name, value)


def weight_of(module: str) -> Any:
    """Typed as Any, so that the attribute can be annotated as the tensor that it gives."""
    return _WeightAttribute(module)


class _Weightless(Sealed):
    """torch would find no parameters here, and do nothing to them without a word."""

    def load_state_dict(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("The engine loads no state dict. Assign each weight, or boot a saved checkpoint.")

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            raise refuse_gradient(self._sealed_path or "blocks")
        return self


class _Blocks(_Weightless, nn.ModuleList):
    """`bridge.blocks`."""

    def named_parameters(  # type: ignore[override]
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        for number, block in self.named_children() if recurse else ():
            yield from block.named_parameters(f"{prefix}.{number}" if prefix else number)


class View(_Weightless, Component):
    """Its weights are fetched when first read, and its hook points are the bridge's own."""

    def __init__(self, owner: HasContext, path: str, points: dict[str, dict[str, nn.Module]]) -> None:
        super().__init__()
        # Not as a submodule, which assigning it would make it.
        vars(self)["_owner"] = owner
        self._path = path
        for leaf, point in points.get(path, {}).items():
            self.add_module(leaf, point)
        for leaf in ("q", "k", "v", "o", "gate", "in", "out"):
            if f"{path}.{leaf}" in points:
                self.add_module(leaf, View(owner, f"{path}.{leaf}", points))

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and f"{self._path}.{name}" in self._owner._context.weights:
            return self._owner._context.weights.get(f"{self._path}.{name}")
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._sealed_path and f"{self._path}.{name}" in self._owner._context.weights:
            self._owner._context.weights.assign(f"{self._path}.{name}", value)
        elif isinstance(value, Tensor):
            raise AttributeError(f"The engine's {self._path} has no weight {name}.")
        else:
            super().__setattr__(name, value)

    def named_parameters(  # type: ignore[override]
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return self._owner._context.weights.named_parameters(self._path, prefix, recurse, remove_duplicate)

    def train(self, mode: bool = True) -> Self:
        # The parts that run in this process have no dropout, and may sit in a module of the user's that trains.
        if mode and not isinstance(self, NormView | EmbedView | UnembedView):
            raise NotImplementedError("The engine is always in evaluation mode.")
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        dtype = self._owner.cfg.dtype
        if fn(torch.empty(0, dtype=dtype)).dtype != dtype:
            raise NotImplementedError(f"The engine stays in {dtype}. Boot another bridge.")
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{self._path} runs only inside the engine. Use a hook to read or set its input.")

    def _hooked(self, leaf: str, x: Tensor) -> Tensor:
        """For the parts that run in this process, which a hook may therefore call."""
        return run_point(self._owner._context.hooks, f"{self._path}.{leaf}", x)


class BlockView(View):
    """`blocks[i]`, which can be called on the stream."""

    def forward(
        self, hidden_states: Float[Tensor, "batch pos d_model"], **kwargs: Any
    ) -> tuple[Float[Tensor, "batch pos d_model"]]:
        """Keywords are `attention_mask`, `position_ids` and `lora`, as in `bridge.forward`."""
        return (run_block(self._owner._context, self._path, hidden_states, **kwargs),)


class MLPView(View):
    """`blocks[i].mlp`, which can be called on what its norm returns."""

    def forward(self, hidden_states: Float[Tensor, "... d_model"], **kwargs: Any) -> Float[Tensor, "... d_model"]:
        return run_mlp(self._owner._context, self._path, hidden_states, **kwargs)


class AttentionView(View):
    """`blocks[i].attn`, with its circuits. It can be called on what its norm returns."""

    def forward(
        self, hidden_states: Float[Tensor, "batch pos d_model"], **kwargs: Any
    ) -> tuple[Float[Tensor, "batch pos d_model"], Float[Tensor, "batch head query key"] | None]:
        """The output, and the pattern if this layer has one."""
        return run_attention(self._owner._context, self._path, hidden_states, **kwargs)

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

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__({"weight": "w", "bias": "b"}.get(name, name), value)

    @property
    def weight(self) -> Float[Tensor, " d_model"]:
        return self.w

    @property
    def bias(self) -> Float[Tensor, " d_model"] | None:
        return None if self.uses_rms_norm else self.b

    def forward(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        wide = self._hooked("hook_in", x).float()
        if not self.uses_rms_norm:
            wide = wide - wide.mean(dim=-1, keepdim=True)
        scale = self._hooked("hook_scale", (wide.square().mean(dim=-1, keepdim=True) + self.eps).sqrt())
        normalized = self._hooked("hook_normalized", wide / scale)
        return self._hooked("hook_out", (normalized * self.w.to(x.device) + self.b.to(x.device)).to(x.dtype))


class EmbedView(View):
    """`bridge.embed`, which can be called on token ids."""

    def forward(self, tokens: Int[Tensor, "..."]) -> Float[Tensor, "... d_model"]:
        context = self._owner._context
        settings = context.backend.hf_config.get_text_config()
        if context.info.overlay.conventions.hidden_embed_scale:
            raise NotImplementedError(
                "This model scales its embedding in its own way. Index `W_E`, or cache `hook_embed`."
            )
        ids = self._hooked("hook_in", torch.as_tensor(tokens, device=self.W_E.device))
        vectors = nn.functional.embedding(ids.long(), self.W_E)
        if settings.model_type.startswith("gemma"):
            # Its embedding has this factor built in, rounded to the model's dtype.
            vectors = vectors * vectors.new_tensor(settings.hidden_size**0.5)
        if vectors.shape[-1:] != context.info.sites[EMBED].shape:
            # Here `hook_embed` follows a projection, which is no part of this module.
            return vectors
        # Granite's model applies a factor after this module, and the hook shows it.
        multiplier = getattr(settings, "embedding_multiplier", 1)
        if multiplier == 1:
            return self._hooked("hook_out", vectors)
        return self._hooked("hook_out", vectors * multiplier) / multiplier


class UnembedView(View):
    """`bridge.unembed`, which can be called on the final state."""

    def forward(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_vocab"]:
        x = self._hooked("hook_in", x)
        with torch.autocast(x.device.type, enabled=False):
            logits = x.to(self.W_U.dtype) @ self.W_U.to(x.device) + self.b_U.to(x.device)
        return self._hooked("hook_out", logits)


class _UnknownFactor:
    """In place of the factor on what heads or neurons add to the stream, which ActivationCache would take to be 1."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __eq__(self, other: object) -> NoReturn:
        raise NotImplementedError(f"The stream cannot be split into heads or neurons: {self._reason}.")

    __mul__ = __rmul__ = __eq__


def make_views(owner: HasContext, info: ModelInfo) -> dict[str, nn.Module]:
    """The bridge's attributes `embed`, `blocks`, `ln_final` and so on, for those that this model has."""
    conventions = info.overlay.conventions
    points: dict[str, dict[str, nn.Module]] = {}
    for name, point in owner._context.hooks.points.items():
        path, _, leaf = name.rpartition(".")
        points.setdefault(path, {})[leaf] = point

    def norm(path: str) -> NormView:
        view = NormView(owner, path, points)
        view.eps = info.norm_eps[path]
        view.uses_rms_norm = conventions.norm != "layer"
        return view

    def factor(branch: str) -> Any:
        reason = info.overlay.absent.get(branch)
        return _UnknownFactor(reason) if reason else info.branch_scale

    def block(layer: int) -> View:
        view = BlockView(owner, f"blocks.{layer}", points)
        # With no view of a branch whose hook is withheld, ActivationCache would leave it out of the stream's parts.
        if block_site(layer, "hook_attn_out") in info.sites or "attn_out" in info.overlay.absent:
            view.attn = AttentionView(owner, block_site(layer, "attn"), points)
            view.attn._result_contribution_scale = factor("attn_out")
        else:
            # Without a mixer, ActivationCache would take the block to have attention.
            view.mixer = View(owner, block_site(layer, "mixer"), points)
        if block_site(layer, "hook_mlp_out") in info.sites or "mlp_out" in info.overlay.absent:
            view.mlp = MLPView(owner, block_site(layer, "mlp"), points)
        for role in BLOCK_NORMS:
            if block_site(layer, role) in info.norm_eps:
                view.add_module(role, norm(block_site(layer, role)))
        # What ActivationCache reads to decompose the stream.
        view.mlp_input_includes_attn = conventions.residual != "parallel"
        view.residual_contribution_scale = info.branch_scale
        view.mlp_contribution_scale = factor("mlp_out")
        return view

    views: dict[str, nn.Module] = {
        "embed": EmbedView(owner, "embed", points),
        "blocks": _Blocks(map(block, range(info.n_layers))),
        "unembed": UnembedView(owner, "unembed", points),
        **points.get("", {}),
    }
    if "pos_embed.W_pos" in info.ranks_of_weight:
        views["pos_embed"] = View(owner, "pos_embed", points)
    if info.sites[FINAL].shape != (info.d_model,):
        # TransformerLens' readouts look for this name, and refuse such a model.
        views["project_out"] = View(owner, "project_out", points)
    if "ln_final" in info.norm_eps:
        views["ln_final"] = norm("ln_final")
    for name, view in views.items():
        for path, module in view.named_modules(prefix=name):
            if isinstance(module, _Weightless):
                module.seal(path)
    return views
