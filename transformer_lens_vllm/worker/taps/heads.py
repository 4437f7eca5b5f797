"""Attention's projections: what goes into each head and what comes out of it."""

from functools import partial

import torch
from torch.nn.functional import normalize

from ...plan.sites import HEAD_INPUTS, block_site
from ..internals.modules import AttentionCore, bias_of, is_quantised, matrix_of
from ..layout import Block, Placed
from ..projections import Projection
from ..rows import changed_rows
from ..step import Part, Step
from .norms import Norm, norm_input
from .rig import Rig

_NEEDS_WEIGHTS = "it is computed from weights, and this model's are quantised"


def tap_projections(rig: Rig, block: Block, projections: dict[str, Projection], d_head: int, ln1: Norm | None) -> None:
    input_sites = [block_site(block.layer, role) for role in HEAD_INPUTS]
    if ln1 is None:
        rig.refuse(input_sites, "this model's attention does not read the stream through a norm")
    elif is_quantised(projections["q"].placed.module):
        rig.refuse(input_sites, _NEEDS_WEIGHTS)
    else:
        _tap_head_inputs(rig, block.layer, projections, ln1)
    for letter, projection in projections.items():
        site = block_site(block.layer, f"attn.hook_{letter}")
        rig.tap_projection(site, projection, (projection.total, d_head))
        name, placed, total = block_site(block.layer, "attn"), projection.placed, projection.total
        rig.weights.add(f"{name}.W_{letter.upper()}", placed, partial(_by_head, projection), total=total)
        rig.weights.add(f"{name}.b_{letter.upper()}", placed, projection.bias, total=total)


def audit_values(rig: Rig, layer: int, values: Projection, core: AttentionCore) -> None:
    """Check the order of a fused projection's outputs: what we take for the values must be what attention gets."""
    site = block_site(layer, "attn.hook_v")

    def keep(step: Step, output: torch.Tensor, _: None) -> None:
        if step.audit is not None:
            step.scratch[site] = values.select(output).clone()

    def compare(step: Step, inputs: list[torch.Tensor]) -> None:
        if step.audit is not None:
            # By direction, because some models normalise each head's value on the way.
            ours, models = step.scratch.pop(site), core.split_heads(inputs)[2]
            ours, models = (normalize(x.float(), dim=-1, eps=1e-30).to(x.dtype) for x in (ours, models))
            step.compare(site, "these are not the values that attention gets; see `qkv_layout`", ours, models)

    rig.tap(values.placed.module, [site], after=keep)
    rig.tap(core.module, [site], before=compare)


def audit_queries(rig: Rig, layer: int, queries: Projection, core: AttentionCore) -> None:
    """Rotation leaves position 0 alone, so there it shows if what we take for the queries are the keys."""
    site = block_site(layer, "attn.hook_q")

    def keep(step: Step, output: torch.Tensor, _: None) -> None:
        if step.audit is not None:
            step.scratch[site] = queries.select(output)[0].clone()

    def compare(step: Step, inputs: list[torch.Tensor]) -> None:
        if step.audit is not None:
            ours, (q, k) = step.scratch.pop(site), (x[0] for x in core.split_heads(inputs)[:2])
            if torch.equal(ours, k) and not torch.equal(q, k):
                step.audit.mismatches.append((site, "these are the keys that attention gets"))

    rig.tap(queries.placed.module, [site], after=keep)
    rig.tap(core.module, [site], before=compare)


def _by_head(projection: Projection) -> torch.Tensor:
    return projection.weight().transpose(0, 1)


def _tap_head_inputs(rig: Rig, layer: int, projections: dict[str, Projection], ln1: Norm) -> None:
    """Give each head its own copy of the stream, and project again for the heads whose copy was edited."""
    shared_site = block_site(layer, "hook_attn_in")
    own_sites = {letter: block_site(layer, f"hook_{letter}_input") for letter in projections}
    n_heads = projections["q"].total
    rig.declare(shared_site, ln1.placed, (n_heads, rig.d_model))
    for letter, site in own_sites.items():
        rig.declare(site, ln1.placed, (projections[letter].total, rig.d_model))

    def fork(step: Step, inputs: list[torch.Tensor]) -> None:
        stream = norm_input(inputs).clone()[:, None]
        untouched = stream.expand(-1, n_heads, -1)
        shared = step.visit(shared_site, untouched)
        for letter, site in own_sites.items():
            # With grouped queries, TransformerLens feeds the keys and values from the first heads' copies.
            given = shared[:, : projections[letter].total]
            copies = step.visit(site, given)
            if copies is not given or shared is not untouched or step.audit is not None:
                step.scratch[site] = copies, stream

    def project(letter: str, step: Step, output: torch.Tensor, _: None) -> None:
        site, projection = own_sites[letter], projections[letter]
        if site not in step.scratch:
            if step.audit is not None:
                step.audit.mismatches.append((site, f"it runs after {projection.placed.path!r}, which should read it"))
            return
        copies, stream = step.scratch.pop(site)
        heads = projection.select(output)
        copies = step.shards.own(copies, heads.shape[1])
        projected = torch.einsum("thm,mhd->thd", ln1(copies), projection.weight().float())
        if (bias := projection.bias()) is not None:
            projected += bias
        if step.audit is not None:
            step.compare(site, f"{projection.placed.path!r} does not project the normalised stream", projected, heads)
        heads.copy_(torch.where(changed_rows(copies, stream), projected.to(heads.dtype), heads))

    rig.tap(ln1.placed.module, [shared_site, *own_sites.values()], before=fork)
    for letter, site in own_sites.items():
        rig.tap(projections[letter].placed.module, [shared_site, site], after=partial(project, letter))


def tap_output(rig: Rig, layer: int, o: Placed, d_head: int, n_heads: int) -> None:
    z_site, result_site, out_site = (
        block_site(layer, f"attn.{leaf}") for leaf in ("hook_z", "hook_result", "o.hook_out")
    )

    def weight() -> torch.Tensor:
        return matrix_of(o.module).unflatten(0, (-1, d_head))

    def by_head(inputs: list[torch.Tensor]) -> torch.Tensor:
        return inputs[0].unflatten(-1, (-1, d_head))

    def add_head_edits(step: Step, output: torch.Tensor, z: torch.Tensor) -> None:
        own_weight = weight()
        if z.shape[1] != len(own_weight):
            z = step.shards.own(z, len(own_weight))
        for whole in step.parts_wanting(frozenset([result_site])):
            if (part := whole.narrowed([result_site])).n_tokens:
                results = torch.einsum("thd,hdm->thm", z[part.rows.index], own_weight)
                step.shards.visit(results, n_heads, partial(visit_results, step, part, output))

    def visit_results(step: Step, part: Part, output: torch.Tensor, results: torch.Tensor) -> torch.Tensor:
        rows = part.rows.index
        if step.audit is not None:
            bias = bias_of(o.module)
            summed = results.float().sum(dim=1) + (0 if bias is None else bias)
            step.compare(result_site, "the heads do not sum to its output", summed, output[rows])
        edited = step.visit(result_site, results, part)
        if edited is not results:
            output[rows] = (output[rows].float() + (edited.float() - results.float()).sum(dim=1)).to(output.dtype)
        return results

    rig.weights.add(block_site(layer, "attn.W_O"), o, weight, total=n_heads)
    rig.weights.add(block_site(layer, "attn.b_O"), o, partial(bias_of, o.module))
    rig.declare(z_site, o, (n_heads, d_head))
    rig.declare(result_site, o, (n_heads, rig.d_model))
    rig.declare(out_site, o, (rig.d_model,))
    if is_quantised(o.module):
        rig.refuse([result_site], _NEEDS_WEIGHTS)
    rig.tap(o.module, [result_site], lambda step, inputs: by_head(inputs), add_head_edits)
    rig.tap(o.module, [z_site], before=lambda step, inputs: step.rewrite(z_site, by_head(inputs), n_heads))
    rig.tap(o.module, [out_site], after=lambda step, output, _: step.rewrite(out_site, output))
