"""Put every tap that a layout allows on the model, and say why the others are missing."""

from functools import partial
from typing import cast

import torch

from ...protocol.images import FAMILIES
from ...protocol.overlay import OverlayError
from ...protocol.sites import BLOCK_NORMS, BLOCK_SITES, HEAD_INPUTS, NORM_LEAVES, block_site
from ...vllm_compat.worker.attention import LatentCore, attention_core, has_latent_attention
from ...vllm_compat.worker.modules import bias_of, input_width, matrix_of, vocabulary_shard
from ..layout import Block, Layout, NamedModule
from ..projections import head_projections
from .experts import tap_experts
from .heads import tap_output, tap_projections
from .inputs import tap_ids, tap_inputs
from .mlp import tap_neurons
from .norms import Norm, tap_norm
from .patterns import PatternTap, tap_rotated
from .registry import TapRegistry
from .stream import tap_stream
from .two_way import tap_two_way


def install_taps(taps: TapRegistry, layout: Layout) -> None:
    for block in layout.blocks:
        norms = _tap_block_norms(taps, block)
        _tap_attention(taps, block, norms.get("ln1") if taps.conventions.residual != "post_ln" else None)
        tap_neurons(taps, block)
        tap_experts(taps, block)
    if "ln_final" in layout.roles:
        tap_norm(taps, Norm(taps, "ln_final", layout.roles["ln_final"]), ["ln_final.hook_in"], output_site=False)
    elif "unembed" in layout.roles:
        taps.refuse([f"ln_final.{leaf}" for leaf in ("hook_in", *NORM_LEAVES)], "this model has no final norm")
    _tap_vocabulary(taps, layout.roles)
    tap_stream(taps, layout)


def _tap_block_norms(taps: TapRegistry, block: Block) -> dict[str, Norm]:
    before_branches = taps.conventions.residual != "post_ln"
    mlp_in = block_site(block.layer, "hook_mlp_in")
    if not (before_branches and "ln2" in block.roles):
        taps.refuse([mlp_in], "this model's MLP does not read the stream through a norm of its own")
    norms = {
        role: Norm(taps, block_site(block.layer, role), block.roles[role])
        for role in BLOCK_NORMS
        if role in block.roles
    }
    tap_inputs(taps, block, norms)
    for role in BLOCK_NORMS:
        name = block_site(block.layer, role)
        if role not in norms:
            taps.refuse([f"{name}.{leaf}" for leaf in ("hook_in", *NORM_LEAVES)], f"this model's blocks have no {role}")
            continue
        inputs = [mlp_in] if before_branches and role == "ln2" else []
        # In a sequential block, `ln2.hook_in` is another name of `hook_resid_mid`.
        if role != "ln2" or taps.conventions.residual != "sequential":
            inputs.append(f"{name}.hook_in")
        tap_norm(taps, norms[role], inputs)
    return norms


def _tap_attention(taps: TapRegistry, block: Block, ln1: Norm | None) -> None:
    core = block.attention()
    mlp = block.roles.get("mlp")
    if mlp and attention_core(mlp.module):
        raise OverlayError(f"Overlay {taps.overlay.name!r}: `mlp` names {mlp.path!r}, which holds the attention.")
    projections = head_projections(block, core, taps.conventions, taps.config) if core else {}
    family = FAMILIES.get(taps.config.model_config.hf_config.model_type)
    if core and family and family.is_two_way:
        tap_two_way(taps, core)
    o = block.roles.get("o")
    attn = block.roles.get("attn")
    if attn is None:
        reason = "this block has an MLP alone"
    elif core is None:
        reason = "this layer has linear attention or another mixer that forms no pattern, so it has no ordinary heads"
    elif o is None:
        reason = "the overlay names no `o` projection"
    else:
        n_heads = core.n_heads * taps.config.parallel_config.tensor_parallel_size
        if not isinstance(core, LatentCore) or core.can_expand():
            PatternTap(taps, block.layer, attn, core, n_heads)
        else:
            sites = [block_site(block.layer, f"attn.hook_{leaf}") for leaf in ("attn_scores", "pattern")]
            taps.refuse(sites, "this latent attention is sparse, or its keys come from quantised or adapted weights")
        if projections:
            tap_projections(taps, block, projections, core.d_head, ln1)
            tap_rotated(taps, block.layer, attn, core, n_heads, projections["k"].total if "k" in projections else None)
            reason = "this layer does not project keys and values of its own, but reuses others"
        elif has_latent_attention(taps.config):
            reason = "latent attention has no one projection to each head's queries, keys and values"
        else:
            reason = "the overlay names no `qkv` or `q` projection"
        tap_output(taps, block.layer, o, core.d_head if projections else input_width(o.module) // n_heads, n_heads)
    sites = [block_site(block.layer, role) for role in BLOCK_SITES if role in HEAD_INPUTS or role.startswith("attn.")]
    taps.refuse([site for site in sites if site not in taps.sites], reason)


def _tap_vocabulary(taps: TapRegistry, roles: dict[str, NamedModule]) -> None:
    d_vocab = taps.config.model_config.get_vocab_size()

    def table(named: NamedModule) -> torch.Tensor:
        return vocabulary_shard(named.module, matrix_of(named.module).T)

    def unembed_bias(named: NamedModule) -> torch.Tensor | None:
        bias = bias_of(named.module)
        return None if bias is None else vocabulary_shard(named.module, bias)

    embed = roles.get("embed")
    if embed:
        taps.weights.add("embed.W_E", embed, partial(table, embed), total=d_vocab)
        tap_ids(taps, "embed", embed, d_vocab)
    positions = roles.get("pos_embed")
    if positions:
        # OPT keeps unused rows before position 0.
        offset = getattr(positions.module, "offset", 0)
        total = cast(int, positions.module.num_embeddings) - offset
        taps.weights.add("pos_embed.W_pos", positions, lambda: table(positions)[offset:], total=total)
        tap_ids(taps, "pos_embed", positions, total)
    elif embed:
        taps.refuse(["pos_embed.hook_in"], "this model has no learned position embedding")
    unembed = roles.get("unembed")
    if unembed:
        taps.weights.add("unembed.W_U", unembed, lambda: table(unembed).T, axis=1, total=d_vocab)
        taps.weights.add("unembed.b_U", unembed, partial(unembed_bias, unembed), total=d_vocab)
