"""Attention's projections: what goes into each head and what comes out of it."""

from functools import partial

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from ...protocol.sites import HEAD_INPUTS, block_site
from ...vllm_compat.worker.modules import bias_of, is_quantised, matrix_of, why_unreadable
from ..job_slice import JobSlice
from ..layout import Block, NamedModule
from ..projections import Projection
from ..step import Step
from .norms import Norm
from .registry import TapRegistry

_NEEDS_WEIGHTS = "it is computed from weights, and {}"


def tap_projections(
    taps: TapRegistry, block: Block, projections: dict[str, Projection], d_head: int, ln1: Norm | None
) -> None:
    input_sites = [block_site(block.layer, role) for role in HEAD_INPUTS]
    reasons = list(filter(None, (why_unreadable(each.named.module) for each in projections.values())))
    if ln1 is None:
        taps.refuse(input_sites, "this model's attention does not read the stream through a norm")
    elif reasons:
        taps.refuse(input_sites, _NEEDS_WEIGHTS.format(reasons[0]))
    else:
        _tap_head_inputs(taps, block.layer, projections, ln1)
    for letter, projection in projections.items():
        site = block_site(block.layer, f"attn.hook_{letter}")
        taps.tap_projection(site, projection, (projection.total, d_head))
        name = block_site(block.layer, "attn")
        named = projection.named
        total = projection.total
        taps.weights.add(f"{name}.W_{letter.upper()}", named, partial(_by_head, projection), total=total)
        taps.weights.add(f"{name}.b_{letter.upper()}", named, projection.bias, total=total)


def project_heads(
    projection: Projection, inputs: Float[Tensor, "token head d_model"]
) -> Float[Tensor, "token head d_head"]:
    """Each head from its own input, in float32."""
    projected = torch.einsum("thm,mhd->thd", inputs, projection.weight().float())
    bias = projection.bias()
    return projected if bias is None else projected + bias


def _by_head(projection: Projection) -> torch.Tensor:
    return rearrange(projection.weight(), "d_model head d_head -> head d_model d_head")


def _tap_head_inputs(taps: TapRegistry, layer: int, projections: dict[str, Projection], ln1: Norm) -> None:
    """Give each head its own copy of the stream, and project again for the heads whose copy was edited."""
    shared_site = block_site(layer, "hook_attn_in")
    own_sites = {letter: block_site(layer, f"hook_{letter}_input") for letter in projections}
    n_heads = projections["q"].total
    taps.declare(shared_site, ln1.named, (n_heads, taps.d_model))
    for letter, site in own_sites.items():
        taps.declare(site, ln1.named, (projections[letter].total, taps.d_model))

    def fork(step: Step, inputs: list[torch.Tensor]) -> None:
        stream = ln1.input_of(inputs).clone()[:, None]
        untouched = stream.expand(-1, n_heads, -1)
        shared = step.visit(shared_site, untouched)
        for letter, site in own_sites.items():
            # With grouped queries, TransformerLens feeds the keys and values from the first heads' copies.
            given = shared[:, : projections[letter].total]
            copies = step.visit(site, given)
            if copies is not given or shared is not untouched:
                step.scratch[site] = copies, stream

    def project(letter: str, step: Step, output: torch.Tensor, _: None) -> None:
        site = own_sites[letter]
        projection = projections[letter]
        if site not in step.scratch:
            return
        copies, stream = step.scratch.pop(site)
        heads = projection.select(output)
        copies = step.tp.own(copies, heads.shape[1])
        projected = project_heads(projection, ln1(copies))
        if is_quantised(projection.named.module):
            # Its kernel may round the stream, so only the edit's effect is added to what that gave.
            unedited = project_heads(projection, ln1(stream.detach()).expand_as(copies))
            projected = projected - unedited + heads.detach()
        heads.copy_(torch.where(step.changed_rows((copies, stream)), projected.to(heads.dtype), heads))

    taps.tap(ln1.named.module, [shared_site, *own_sites.values()], before=fork)
    for letter, site in own_sites.items():
        taps.tap(projections[letter].named.module, [shared_site, site], after=partial(project, letter))


def tap_output(taps: TapRegistry, layer: int, o: NamedModule, d_head: int, n_heads: int) -> None:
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
            z = step.tp.own(z, len(own_weight))
        for whole in step.slices_wanting(frozenset([result_site])):
            job_slice = whole.narrowed([result_site])
            if job_slice:
                results = torch.einsum("thd,hdm->thm", z[job_slice.rows.index], own_weight)
                step.tp.visit(results, n_heads, partial(visit_results, step, job_slice, output))

    def visit_results(step: Step, job_slice: JobSlice, output: torch.Tensor, results: torch.Tensor) -> torch.Tensor:
        rows = job_slice.rows.index
        edited = step.visit(result_site, results, job_slice)
        if edited is not results:
            # The gradient goes through the heads alone.
            change = (edited.float() - results.detach().float()).sum(dim=1)
            output[rows] = (output[rows].detach().float() + change).to(output.dtype)
        return results

    taps.weights.add(block_site(layer, "attn.W_O"), o, weight, total=n_heads)
    taps.weights.add(block_site(layer, "attn.b_O"), o, partial(bias_of, o.module))
    taps.declare(z_site, o, (n_heads, d_head))
    taps.declare(result_site, o, (n_heads, taps.d_model))
    reason = why_unreadable(o.module, after_trying=True)
    if reason:
        taps.refuse([result_site], _NEEDS_WEIGHTS.format(reason))
    taps.tap(o.module, [result_site], lambda step, inputs: by_head(inputs), add_head_edits)
    reader_site = block_site(layer, "attn.o.reader_input")
    taps.declare(reader_site, o, (n_heads, d_head))
    for site in (reader_site, z_site):
        taps.tap_input(site, o.module, n_heads, d_head)
    for site in (out_site, block_site(layer, "attn.hook_hidden_states")):
        taps.tap_output(site, o)
