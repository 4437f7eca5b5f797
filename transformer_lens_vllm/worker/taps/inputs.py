"""Each module's own copy of its input: TransformerBridge's `hook_in`. An edit there reaches no other reader."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...protocol.sites import FOLDED_INPUT, block_site
from ...vllm_compat.worker.modules import input_width
from ..layout import Block, NamedModule
from ..projections import Projection, head_projections, neuron_projections
from ..rows import token_rows
from ..step import Step
from .norms import NORMALIZED, Norm
from .registry import TapRegistry, main_output, writable

# In `Step.scratch`: the normalised input of the branch that is running, as any edits left it.
_BRANCH_INPUT = "branch input"


@dataclass
class _Call:
    """A call of a module, which can be made with another input."""

    original: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    keyword: str
    floating: bool

    def __post_init__(self) -> None:
        given = [self.kwargs.get(self.keyword), *self.args, *self.kwargs.values()]
        self.input = next((x for x in given if isinstance(x, Tensor) and x.is_floating_point() == self.floating), None)

    def run(self, step: Step, rows: Tensor | None = None) -> Any:
        if rows is None or self.input is None:
            return self.original(*self.args, **self.kwargs)
        own = self.input.clone(memory_format=torch.contiguous_format)
        step.unpadded(token_rows(own) if self.floating else own.view(-1)).copy_(rows)
        # Only the first: BLOOM's blocks may pass the same tensor again, as the residual.
        place = next((place for place, x in enumerate(self.args) if x is self.input), None)
        if place is not None:
            return self.original(*self.args[:place], own, *self.args[place + 1 :], **self.kwargs)
        name = next(name for name, x in self.kwargs.items() if x is self.input)
        return self.original(*self.args, **self.kwargs | {name: own})


class _Input:
    """One `hook_in`. Behind a norm it has a twin for compatibility mode, which is before the gain and bias."""

    def __init__(
        self, taps: TapRegistry, path: str, named: NamedModule, norm: Norm | None, within: "_Input | None"
    ) -> None:
        """`within` is the input of the module that holds this one."""
        self._norm = norm
        self._within = within
        self._centres = taps.conventions.norm == "layer"
        self.site = f"{path}.hook_in"
        self.twin = f"{path}.{FOLDED_INPUT}"
        taps.declare(self.site, named, (taps.d_model,))
        if norm:
            taps.declare(self.twin, named, (taps.d_model,), torch.float32)

    def visit(self, step: Step, padded: Tensor | None) -> Tensor | None:
        """The edited rows, if there are any."""
        if padded is None:
            return None
        x = step.unpadded(token_rows(padded))
        own = step.visit(self.site, x)
        if self._norm and self.twin in step.sites:
            follows = self._within and self._within.twin in step.sites
            given = step.scratch[_BRANCH_INPUT if follows else NORMALIZED]
            edited = step.visit(self.twin, given)
            if self._within is None:
                step.scratch[_BRANCH_INPUT] = edited
            if edited is not given:
                # Folded weights are centred, so they cannot see a mean that an edit gave to their input.
                folded = self._norm.finish(edited - edited.mean(dim=-1, keepdim=True) if self._centres else edited)
                own = torch.where(step.changed_rows((edited, given)), folded.to(own.dtype), own)
        return None if own is x else own


def tap_inputs(taps: TapRegistry, block: Block, norms: dict[str, Norm]) -> None:
    """Install first, so that the other taps see what comes of these edits. `norms` learn who reads them."""
    roles = block.roles
    before_branches = {} if taps.conventions.residual == "post_ln" else norms
    ln1 = before_branches.get("ln1")
    ln2 = before_branches.get("ln2", ln1 if taps.conventions.residual == "parallel" else None)
    attn, mlp = (block_site(block.layer, name) for name in ("attn", "mlp"))
    core = block.attention()
    if core and "o" in roles:
        _tap_branch(taps, attn, roles["attn"], head_projections(block, core, taps.conventions, taps.config), ln1)
    neurons = neuron_projections(block, input_width(roles["mlp_out"].module)) if "mlp_out" in roles else {}
    reader = roles.get("mlp", roles.get("mlp_in"))
    if reader:
        _tap_branch(taps, mlp, reader, neurons, ln2)
    missing = [
        f"{mlp}.{leaf}" for leaf in ("hook_in", "gate.hook_in", "in.hook_in") if f"{mlp}.{leaf}" not in taps.sites
    ]
    taps.refuse(missing, "this model's MLP has no such layer")


def _tap_branch(
    taps: TapRegistry, path: str, named: NamedModule, projections: dict[str, Projection], norm: Norm | None
) -> None:
    whole = _Input(taps, path, named, norm, None)
    by_module: dict[torch.nn.Module, list[tuple[_Input, Projection | None]]] = {}
    for role, projection in projections.items():
        point = _Input(taps, f"{path}.{role}", projection.named, norm, whole)
        by_module.setdefault(projection.named.module, []).append((point, projection))
    for module, points in by_module.items():
        _tap_module(taps, module, points)
    _tap_module(taps, named.module, [(whole, None)])
    if norm:
        norm.readers.update([whole.twin], (point.twin for points in by_module.values() for point, _ in points))


def _tap_module(taps: TapRegistry, module: torch.nn.Module, points: list[tuple[_Input, Projection | None]]) -> None:
    """A fused projection runs again for each role whose input is its own."""
    wanted = frozenset(site for point, _ in points for site in (point.site, point.twin))

    def visit(step: Step, padded: Tensor | None) -> list[Tensor | None]:
        return [point.visit(step, padded) for point, _ in points]

    def forward(step: Step, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = _Call(original, args, kwargs, "hidden_states", floating=True)
        first, *others = step.guarded(wanted, visit, call.input) or [None] * len(points)
        output = call.run(step, first)
        for rows, (_, projection) in zip(others, points[1:], strict=True):
            if rows is not first and projection:
                output = writable(output) if step.gradients else output
                own = projection.select(main_output(call.run(step, rows)))
                projection.select(main_output(output)).copy_(own)
        return output

    taps.intercept(module, wanted, forward)
    taps.uncut_writes.update(wanted)


def existing_indices(step: Step, site: str, chosen: Tensor, total: int, what: str) -> Tensor:
    """Fail the jobs whose edits chose an index outside 0 to `total - 1`. Any others in the step go on."""
    outside = (chosen < 0) | (chosen >= total)
    if not outside.any():
        return chosen
    problem = f"an edit chose {what} outside 0 to {total - 1}"
    if len(step.slices) == 1:
        raise IndexError(problem)
    for job_slice in step.slices:
        if outside[job_slice.rows.index].any():
            job_slice.job.fail(f"at {site}: {problem}")
    return chosen.clamp(0, total - 1)


def tap_ids(taps: TapRegistry, name: str, named: NamedModule, total: int) -> None:
    """The token ids or positions that an embedding looks up, of which there are `total`."""
    site = f"{name}.hook_in"
    wanted = frozenset([site])

    def visit(step: Step, padded: Tensor | None) -> Tensor | None:
        if padded is None:
            return None
        ids = step.unpadded(padded.flatten()).long()
        own = step.visit(site, ids)
        if own is ids:
            return None
        return existing_indices(step, site, own, total, "a row of the embedding")

    def forward(step: Step, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = _Call(original, args, kwargs, "position_ids", floating=False)
        return call.run(step, step.guarded(wanted, visit, call.input))

    taps.declare(site, named, (), torch.int64)
    taps.intercept(named.module, wanted, forward)
    taps.uncut_writes.add(site)
