"""Put every tap that a layout allows on the model, and say why the others are missing."""

from functools import partial
from typing import Any, cast

import torch

from ...plan.overlay import OverlayError
from ...plan.sites import BLOCK_SITES, EMBED, HEAD_INPUTS, NORM_LEAVES, block_site
from ..internals.modules import (
    LatentCore,
    attention_core,
    bias_of,
    input_width,
    matrix_of,
    vocabulary_shard,
    without_lora,
)
from ..layout import Block, Layout, Placed
from ..projections import head_projections
from ..step import Step
from .experts import tap_experts
from .heads import audit_queries, audit_values, tap_output, tap_projections
from .mlp import tap_neurons
from .norms import Norm, tap_norm
from .patterns import Patterns, tap_rotated
from .rig import Rig
from .stream import tap_stream


def install_taps(config: Any, layout: Layout) -> Rig:
    rig = Rig(config, layout.overlay)
    for block in layout.blocks:
        norms = _tap_block_norms(rig, block)
        _tap_attention(rig, block, norms.get("ln1") if rig.conventions.residual != "post_ln" else None)
        tap_neurons(rig, block)
        tap_experts(rig, block)
    if "ln_final" in layout.roles:
        tap_norm(rig, Norm(rig, "ln_final", layout.roles["ln_final"]), reads_stream=True, output_site=False)
    elif "unembed" in layout.roles:
        rig.refuse([f"ln_final.{leaf}" for leaf in NORM_LEAVES], "this model has no final norm")
    _add_vocabulary_weights(rig, layout.roles)
    tap_stream(rig, layout)
    if "embed" in layout.roles:
        _audit_embedding(rig, layout.roles["embed"], layout.blocks[0].placed)
    return rig


def _audit_embedding(rig: Rig, embed: Placed, first_block: Placed) -> None:
    """`W_E` is read from this module, though `hook_embed` may be taken further on."""
    d_vocab = rig.config.model_config.get_vocab_size()

    def note(step: Step, inputs: list[torch.Tensor]) -> None:
        step.scratch[EMBED] = getattr(without_lora(embed.module), "num_embeddings", d_vocab) >= d_vocab

    def check(step: Step, inputs: list[torch.Tensor]) -> None:
        if step.audit is not None and not step.scratch.get(EMBED):
            step.audit.mismatches.append((EMBED, f"`embed` names {embed.path!r}, which does not embed the tokens"))

    rig.tap(embed.module, [EMBED], before=note)
    rig.tap(first_block.module, [EMBED], before=check)


def _tap_block_norms(rig: Rig, block: Block) -> dict[str, Norm]:
    before_branches = rig.conventions.residual != "post_ln"
    mlp_in = block_site(block.layer, "hook_mlp_in")
    if not (before_branches and "ln2" in block.roles):
        rig.refuse([mlp_in], "this model's MLP does not read the stream through a norm of its own")
    norms: dict[str, Norm] = {}
    for role in ("ln1", "ln1_post", "ln2", "ln2_post"):
        name = block_site(block.layer, role)
        if role not in block.roles:
            rig.refuse([f"{name}.{leaf}" for leaf in NORM_LEAVES], f"this model's blocks have no {role}")
            continue
        norms[role] = Norm(rig, name, block.roles[role])
        reads_stream = before_branches and not role.endswith("_post")
        tap_norm(rig, norms[role], reads_stream, mlp_in if reads_stream and role == "ln2" else None)
    return norms


def _tap_attention(rig: Rig, block: Block, ln1: Norm | None) -> None:
    attn = block.roles["attn"]
    core = attention_core(attn.module)
    if (mlp := block.roles.get("mlp")) and attention_core(mlp.module):
        raise OverlayError(f"Overlay {rig.overlay.name!r}: `mlp` names {mlp.path!r}, which holds the attention.")
    projections = head_projections(block, core, rig.conventions, rig.config) if core else {}
    o = block.roles.get("o")
    if core is None:
        reason = "this layer has linear attention or another mixer that forms no pattern, so it has no ordinary heads"
    elif o is None:
        reason = "the overlay names no `o` projection"
    else:
        n_heads = core.n_heads * rig.config.parallel_config.tensor_parallel_size
        if not isinstance(core, LatentCore) or core.can_expand():
            Patterns(rig, block.layer, attn, core, n_heads)
        else:
            sites = [block_site(block.layer, f"attn.hook_{leaf}") for leaf in ("attn_scores", "pattern")]
            rig.refuse(sites, "this latent attention is sparse, or its keys come from quantised or adapted weights")
        if projections:
            tap_projections(rig, block, projections, core.d_head, ln1)
            if "v" in projections:
                audit_values(rig, block.layer, projections["v"], core)
                audit_queries(rig, block.layer, projections["q"], core)
            tap_rotated(rig, block.layer, attn, core, n_heads, projections["k"].total if "k" in projections else None)
            reason = "this layer does not project keys and values of its own, but reuses others"
        elif hasattr(rig.config.model_config.hf_text_config, "kv_lora_rank"):
            reason = "latent attention has no one projection to each head's queries, keys and values"
        else:
            reason = "the overlay names no `qkv` or `q` projection"
        tap_output(rig, block.layer, o, core.d_head if projections else input_width(o.module) // n_heads, n_heads)
    sites = [block_site(block.layer, role) for role in BLOCK_SITES if role in HEAD_INPUTS or role.startswith("attn.")]
    rig.refuse([site for site in sites if site not in rig.sites], reason)


def _add_vocabulary_weights(rig: Rig, roles: dict[str, Placed]) -> None:
    d_vocab = rig.config.model_config.get_vocab_size()

    def table(placed: Placed) -> torch.Tensor:
        return vocabulary_shard(placed.module, matrix_of(placed.module).T)

    def unembed_bias(placed: Placed) -> torch.Tensor | None:
        bias = bias_of(placed.module)
        return None if bias is None else vocabulary_shard(placed.module, bias)

    if embed := roles.get("embed"):
        rig.weights.add("embed.W_E", embed, partial(table, embed), total=d_vocab)
    if positions := roles.get("pos_embed"):
        # OPT keeps unused rows before position 0.
        offset = getattr(positions.module, "offset", 0)
        total = cast(int, positions.module.num_embeddings) - offset
        rig.weights.add("pos_embed.W_pos", positions, lambda: table(positions)[offset:], total=total)
    if unembed := roles.get("unembed"):
        rig.weights.add("unembed.W_U", unembed, lambda: table(unembed).T, axis=1, total=d_vocab)
        rig.weights.add("unembed.b_U", unembed, partial(unembed_bias, unembed), total=d_vocab)
