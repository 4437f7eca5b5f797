"""`TransformerBridge`'s methods that describe the model."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformer_lens.hook_points import HookPoint
from transformers import AutoModelForCausalLM, PretrainedConfig

from ...protocol.logits import Unembedding
from ...protocol.sites import block_site
from ..context import HasContext


class Adapter(Unembedding):
    """`bridge.adapter`: what TransformerLens' tools ask of an architecture's adapter."""

    supports_generation = True

    def __init__(self, bridge: "StructureMethods") -> None:
        super().__init__(bridge._context.backend, bridge._context.processing.center_unembed)
        self._bridge = bridge

    def get_component_mapping(self) -> dict[str, nn.Module]:
        return dict(self._bridge._modules)

    def validate_output_logits_transform(self) -> None:
        """The boot check has held the transform against the model's own logits."""


class StructureMethods(HasContext):
    """The model's parts, by name."""

    blocks: nn.ModuleList
    tl_parameters: Callable[[], dict[str, torch.Tensor]]
    _modules: dict[str, Any]

    @property
    def adapter(self) -> Adapter:
        """What TransformerLens' tools ask of an architecture's adapter."""
        return Adapter(self)

    @property
    def mod_dict(self) -> dict[str, nn.Module]:
        """The bridge's modules and hook points, by name."""
        parts = (pair for name, view in self._modules.items() for pair in view.named_modules(prefix=name))
        return dict(parts) | self._context.hooks.hook_dict()

    @property
    def config(self) -> PretrainedConfig:
        """A copy of the checkpoint's Hugging Face config."""
        return copy.deepcopy(self._context.backend.hf_config)

    @property
    def n_params_total(self) -> int:
        """How many parameters the Hugging Face model has."""
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(self.config).num_parameters()

    def get_hook_point(self, hook_name: str) -> HookPoint | None:
        """The hook point of this name, or None.

        Examples:
            >>> point = bridge.get_hook_point("blocks.0.attn.hook_z")
        """
        return self._context.hooks.hook_dict().get(hook_name)

    def get_params(self) -> dict[str, torch.Tensor]:
        """Another name for `tl_parameters`.

        Examples:
            >>> W_E = bridge.get_params()["embed.W_E"]
        """
        return self.tl_parameters()

    def block_submodules(self, layer_idx: int) -> list[str]:
        """The names of a block's parts. Attention that has no heads is "linear_attn".

        Examples:
            >>> bridge.block_submodules(0)
            ['attn', 'mlp', 'ln1', 'ln2']
        """
        layer = range(self.cfg.n_layers)[layer_idx]
        has_heads = block_site(layer, "attn.hook_z") in self._context.info.sites
        block: Any = self.blocks[layer]
        return ["linear_attn" if name == "attn" and not has_heads else name for name in block.submodules]

    def blocks_with(self, submodule: str) -> list[tuple[int, nn.Module]]:
        """The number and the module of each block that has this part.

        Examples:
            >>> len(bridge.blocks_with("attn"))
            12
        """
        return [(layer, block) for layer, block in enumerate(self.blocks) if submodule in self.block_submodules(layer)]

    def layer_types(self) -> list[str]:
        """Each block's branches, as one word.

        Examples:
            >>> bridge.layer_types()[0]
            'attn+mlp'
        """
        parts = map(self.block_submodules, range(self.cfg.n_layers))
        return ["+".join(name for name in names if not name.startswith("ln")) for names in parts]
