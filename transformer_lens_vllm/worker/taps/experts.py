"""The router of a mixture of experts: its logits, and the experts that it chooses with their weights."""

import torch

from ...protocol.overlay import OverlayError
from ...protocol.sites import block_site
from ...vllm_compat.worker.experts import Choice, experts_of
from ..layout import Block
from ..step import Lane, Step
from .inputs import existing_indices
from .registry import TapRegistry


def tap_experts(taps: TapRegistry, block: Block) -> None:
    sites = [
        block_site(block.layer, f"mlp.hook_{leaf}") for leaf in ("router_logits", "expert_weights", "expert_indices")
    ]
    logits_site, weights_site, indices_site = sites
    named = block.roles.get("experts")
    router = block.roles.get("router")
    if named is None or router is None:
        taps.refuse(sites, "this layer is not a mixture of experts")
        return
    experts = experts_of(named.module, taps.config)
    if experts is None:
        kind = type(named.module).__name__
        raise OverlayError(f"{weights_site} needs vLLM's layer of experts, and {named.path!r} is a {kind}.")
    taps.declare(logits_site, router, (experts.count,), torch.float32, writable=experts.reads_logits)
    taps.declare(weights_site, named, (experts.count,), torch.float32, writable=experts.takes_choice)
    taps.declare(indices_site, named, (experts.top_k,), torch.int64, writable=experts.takes_choice)

    def visit_logits(step: Step, output: torch.Tensor, _: None) -> None:
        logits = output.float()
        edited = step.visit(logits_site, logits)
        if edited is not logits:
            output.copy_(edited)

    def visit_choice(step: Step, padded: Choice) -> Choice:
        choice = step.unpadded(padded[0]), step.unpadded(padded[1])
        weights, order = (choice[0].float() * experts.output_scale).sort(dim=-1, descending=True, stable=True)
        indices = choice[1].long().gather(-1, order)
        spread = weights.new_zeros(len(weights), experts.count).scatter_(-1, indices, weights)
        own_spread = step.visit(weights_site, spread)
        chosen = indices
        if own_spread is not spread:
            # As in TransformerLens, the largest edited weights choose the experts, and are not normalised again.
            is_edited = (own_spread != spread).any(dim=-1, keepdim=True)
            chosen = torch.where(is_edited, own_spread.topk(experts.top_k).indices, indices)
        own_indices = step.visit(indices_site, chosen)
        if own_spread is spread and own_indices is indices:
            return padded
        own_indices = existing_indices(step, indices_site, own_indices, experts.count, "an expert")
        changed = step.changed_rows((own_spread, spread), (own_indices, indices))
        own_weights = own_spread.gather(-1, own_indices) / experts.output_scale
        edited = padded[0].clone(), padded[1].clone()
        for rows, own in zip(map(step.unpadded, edited), (own_weights, own_indices), strict=True):
            rows.copy_(torch.where(changed, own.to(rows.dtype), rows))
        return edited

    wanted = frozenset([weights_site, indices_site])

    def visit(choice: Choice) -> Choice:
        return taps.step.guarded(wanted, visit_choice, choice) or choice

    # Shared experts run beside the router, on a second stream.
    taps.uncut_sites.update(sites)
    taps.tap(router.module, [logits_site], after=visit_logits)
    experts.on_choice(lambda: taps.lane is Lane.EAGER and taps.step.wants(wanted), visit)
