"""All that a call needs of its bridge. `harvest` and `patching` reach a bridge through this alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, Self, TypeVar

import torch
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge.architecture_adapter import ArchitectureAdapter

from ..protocol.backend import Backend
from ..protocol.logits import Unembedding
from ..protocol.model_info import ModelInfo
from .adapters import Lora, locations_of
from .hooks.local import run_point
from .hooks.names import HookNames
from .hooks.registry import HookRegistry
from .recorder import Recorder
from .text.codec import TextCodec
from .text.prompts import Source
from .weights.copies import WeightCopies
from .weights.edit_log import EditLog
from .weights.processing import Processing
from .weights.refactoring import check_refactorable

Device = str | torch.device | None
_Model = TypeVar("_Model")


@dataclass
class BridgeContext:
    """A bridge's parts. Compatibility mode makes a new context, so that work under way keeps its own."""

    # The bridge itself, which caches refer to.
    bridge: "HasContext"
    backend: Backend
    cfg: TransformerBridgeConfig
    # TransformerLens' adapter for this architecture, if it has one.
    architecture: ArchitectureAdapter | None
    names: HookNames
    hooks: HookRegistry
    text: TextCodec
    processing: Processing
    weights: WeightCopies
    early_exit: bool = True
    requires_grad: bool = False
    recompute: bool | None = None
    recorders: list[Recorder] = field(default_factory=list)
    # Set for work of many calls, all of which must see the same weights.
    weights_revision: int | None = None
    # Such work's adapters, and the digest that each had when it began.
    lora: Lora = None
    adapter_digests: dict[str, str] = field(default_factory=dict)
    # For such work on the ids of some chats: what each was made from, with its messages and images.
    sources: Sequence[Source | None] = ()

    @classmethod
    def create(
        cls,
        bridge: "HasContext",
        backend: Backend,
        cfg: TransformerBridgeConfig,
        architecture: ArchitectureAdapter | None,
    ) -> Self:
        names = HookNames(backend.info, cfg)
        raw = Processing()
        return cls(
            bridge=bridge,
            backend=backend,
            cfg=cfg,
            architecture=architecture,
            names=names,
            hooks=HookRegistry(names, run_point),
            text=TextCodec(backend, cfg),
            processing=raw,
            weights=WeightCopies(backend, raw, EditLog(backend)),
        )

    @property
    def info(self) -> ModelInfo:
        return self.backend.info

    @property
    def unembedding(self) -> Unembedding:
        return self.weights.edit_log.unembeddings.get(self.processing.center_unembed)

    def actual_site(self, site: str) -> str:
        """The engine's site that has this one's value under the current processing."""
        if not self.processing.fold_ln:
            return site
        return self.processing.folded_site(site, self.info)

    def with_processing(self, wanted: Processing, warn: bool) -> Self:
        """With those of the wanted steps that this model allows."""
        if wanted.refactor_factored_attn_matrices:
            check_refactorable(self.info)
            # TransformerLens folds them as part of this step, whatever their own flag says.
            wanted = replace(wanted, fold_value_biases=True)
        processing = wanted.possible_on(self.info, self.architecture, warn)
        weights = self.weights.with_processing(processing)
        vars(self.cfg).update(layer_norm_folding=processing.fold_ln)
        return replace(self, processing=processing, weights=weights)

    def with_fixed_weights(self, lora: Lora = None) -> Self:
        """For work of many calls. An edit that is made meanwhile waits for a call of another context."""
        self.sync_weights()
        fixed = replace(self, weights_revision=self.weights.edit_log.revision)
        if lora is None:
            return fixed
        digests = {location: self.backend.adapter_digest(location) for location in locations_of(lora)}
        return replace(fixed, lora=lora, adapter_digests=digests)

    def sync_weights(self) -> None:
        """Before each call: have the engine hold the weights that the call must see."""
        if self.weights_revision is None:
            self.weights.apply_edits()
        elif self.weights_revision != self.weights.edit_log.revision:
            raise RuntimeError(
                "The weights were changed while this work was under way, and its results would mix two models. "
                "Finish it before calling the edited model, or start it again."
            )
        for location, digest in self.adapter_digests.items():
            if self.backend.adapter_digest(location) != digest:
                raise RuntimeError(
                    f"The adapter {location} was saved again while this work was under way, and its results would mix "
                    "two models. Use a copy of the adapter that stays as it is."
                )

    def device(self, device: Device = None) -> torch.device:
        """Where results go. By default that is where the model is."""
        chosen = torch.device(self.info.device if device is None else device)
        if chosen.type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f"device={device!r} was asked for, and this process sees no GPU.")
        if chosen == torch.device("cuda"):
            return torch.device("cuda", torch.cuda.current_device())
        return chosen


class HasContext(Protocol):
    """A bridge, as its parts know it. They ask it for its context each time, since compatibility mode replaces that."""

    cfg: TransformerBridgeConfig
    _context: BridgeContext


def context_of(model: object) -> BridgeContext | None:
    """None for a model that is no bridge of ours, even if it passes attributes on to one."""
    context = getattr(model, "_context", None)
    if isinstance(context, BridgeContext) and isinstance(model, type(context.bridge)):
        return context
    return None


def with_frozen_hooks(model: _Model, lora: Lora = None) -> _Model:
    """A bridge for work of many calls, each of which gets the hooks and values that are attached now, and `lora`."""
    context = context_of(model)
    if context is None:
        if lora is not None:
            raise TypeError(f"`lora` needs a VLLMBridge, not a {type(model).__name__}.")
        return model
    fixed = context.with_fixed_weights(lora)
    frozen = object.__new__(type(model))
    vars(frozen).update(vars(model), _context=replace(fixed, hooks=context.hooks.frozen()))
    return frozen
