"""An overlay's paths, resolved in the model that this rank loaded."""

from collections import Counter
from dataclasses import dataclass

from torch import nn

from .._utils.hints import nearest
from ..protocol.overlay import Overlay, OverlayError
from ..protocol.sites import NORMS
from ..vllm_compat.worker.attention import AttentionCore, attention_core
from ..vllm_compat.worker.modules import is_elsewhere


@dataclass
class NamedModule:
    """A module, with its path in the model."""

    module: nn.Module
    path: str


@dataclass
class Block:
    """One transformer block's modules, by their roles in the overlay."""

    layer: int
    named: NamedModule
    roles: dict[str, NamedModule]

    @property
    def has_mlp(self) -> bool:
        return "mlp" in self.roles or "mlp_out" in self.roles

    def attention(self) -> AttentionCore | None:
        return attention_core(self.roles.get("attn", self.named).module)


@dataclass
class Layout:
    """Only what lives on this pipeline stage."""

    overlay: Overlay
    roles: dict[str, NamedModule]
    blocks: list[Block]
    # A layer that reads the token embedding before the first block does.
    embedding_reader: NamedModule | None = None

    def attention_cores(self) -> dict[int, AttentionCore]:
        """By layer, where there is one."""
        cores = {block.layer: block.attention() for block in self.blocks}
        return {layer: core for layer, core in cores.items() if core}

    def plain_attention(self) -> list[nn.Module]:
        """The layers that take queries, keys and values, and return each token's heads."""
        return [core.module for core in self.attention_cores().values() if core.is_plain]


_FIRST_STAGE_ROLES = ("embed", "embed_projection", "pos_embed")
_LAST_STAGE_ROLES = ("ln_final", "unembed_projection", "unembed")
# The hook that a user would miss first, for error messages.
_HOOK_OF_ROLE = {
    "blocks": "hook_resid_pre",
    "embed": "hook_embed",
    "pos_embed": "hook_pos_embed",
    "attn": "hook_attn_out",
    "qkv": "attn.hook_q",
    "o": "attn.hook_z",
    "mlp": "hook_mlp_out",
    "mlp_gate_in": "mlp.hook_pre",
    "mlp_in": "mlp.hook_pre",
    "mlp_out": "mlp.hook_post",
    "router": "mlp.hook_router_logits",
    "experts": "mlp.hook_expert_weights",
    **{norm: f"{norm}.hook_normalized" for norm in NORMS},
}


def resolve_layout(model: nn.Module, overlay: Overlay, first_stage: bool, last_stage: bool) -> Layout:
    elsewhere: list[str] = []
    if not first_stage:
        elsewhere += _FIRST_STAGE_ROLES
    if not last_stage:
        elsewhere += _LAST_STAGE_ROLES
    here = {role: paths for role, paths in overlay.model.items() if role not in elsewhere}
    roles = _find_all(NamedModule(model, ""), here, overlay)
    stack = roles.pop("blocks")
    if not isinstance(stack.module, nn.ModuleList):
        raise OverlayError(f"Overlay {overlay.name!r}: `blocks` must be the list of blocks, and {stack.path!r} is not.")
    blocks = []
    for layer, module in enumerate(stack.module):
        if not is_elsewhere(module):
            named = NamedModule(module, f"{stack.path}.{layer}")
            block = Block(layer, named, _find_all(named, overlay.block, overlay))
            lacks_attention = "attn" not in block.roles and "attn_out" not in overlay.absent
            lacks_mlp = not block.has_mlp and "mlp_out" not in overlay.absent
            if lacks_attention or lacks_mlp:
                raise OverlayError(f"Overlay {overlay.name!r} finds no attention or no MLP in {named.path!r}.")
            if overlay.conventions.one_branch:
                block.roles.pop("attn" if block.roles.keys() & {"mlp_out", "experts"} else "mlp", None)
            blocks.append(block)
    _drop_shared_roles(blocks, overlay)
    return Layout(overlay, roles, blocks, _embedding_reader(model, stack) if first_stage else None)


def _drop_shared_roles(blocks: list[Block], overlay: Overlay) -> None:
    """Zamba2 runs one attention module in several blocks, and a tap on it could not tell them apart."""
    n_holders = Counter(module for block in blocks for module in block.named.module.modules())
    for block in blocks:
        shared = [role for role, named in block.roles.items() if n_holders[named.module] > 1]
        for role in shared:
            del block.roles[role]
        if shared:
            for group in ("attn_out", "mid", "mlp_out", "qkv", "rot", "pattern", "z", "neurons"):
                overlay.absent.setdefault(group, "several of this model's blocks run the same modules")


def _embedding_reader(model: nn.Module, stack: NamedModule) -> NamedModule | None:
    """Gemma 4 projects the embedding into every block. No overlay names that layer, so none can leave it out."""
    decoder_path = stack.path.rpartition(".")[0]
    name = "per_layer_model_projection"
    module = getattr(model.get_submodule(decoder_path), name, None)
    return None if module is None else NamedModule(module, f"{decoder_path}.{name}")


def _find_all(parent: NamedModule, roles: dict[str, list[str]], overlay: Overlay) -> dict[str, NamedModule]:
    modules = dict(parent.module.named_modules(remove_duplicate=False))
    prefix = f"{parent.path}." if parent.path else ""
    found = {}
    for role, paths in roles.items():
        path = next((path for path in paths if path in modules), None)
        if path:
            found[role] = NamedModule(modules[path], prefix + path)
        elif path is None:
            tried = " or ".join(repr(prefix + path) for path in paths)
            raise OverlayError(
                f"Overlay {overlay.name!r} has no module for {_HOOK_OF_ROLE.get(role, role)}: role `{role}` names "
                f"{tried}, which does not exist. {nearest(paths[0] if paths else '', filter(None, modules))}"
            )
    return found
