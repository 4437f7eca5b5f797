"""The neurons of a dense MLP."""

from functools import partial

import torch

from ...plan.sites import block_site
from ..internals.modules import bias_of, input_width, matrix_of, quantises_input
from ..layout import Block, Placed
from ..projections import Projection, neuron_projections
from ..step import Step
from .rig import Rig

_FUSED_EXPERTS = "this layer is a mixture of experts, whose neurons exist only inside one fused kernel"
# Between neighbouring neurons a sound overlay has about a hundredth, and a missed or swapped gate over a fifth.
_MOST_ROUGHNESS = 0.12
_FEWEST_AUDITED_NEURONS = 64


def tap_neurons(rig: Rig, block: Block) -> None:
    name = block_site(block.layer, "mlp")
    pre, pre_linear, post = (f"{name}.hook_{leaf}" for leaf in ("pre", "pre_linear", "post"))
    out = block.roles.get("mlp_out")
    if out is None:
        reason = _FUSED_EXPERTS if "experts" in block.roles else "the overlay names no `mlp_out` layer"
        rig.refuse([pre, pre_linear, post], reason)
        return
    d_mlp = input_width(out.module)
    projections = neuron_projections(block, d_mlp)
    if not projections:
        rig.refuse([pre, pre_linear], "the overlay names no `mlp_in` or `mlp_gate_in` layer")
    elif "gate" not in projections:
        rig.refuse([pre_linear], "this model's MLP is not gated")
    for site, (role, projection) in zip((pre, pre_linear), projections.items(), strict=False):
        rig.tap_projection(site, projection, (d_mlp,))
        rig.weights.add(f"{name}.W_{role}", projection.placed, projection.weight, axis=1, total=d_mlp)
        rig.weights.add(f"{name}.b_{role}", projection.placed, projection.bias, total=d_mlp)

    rig.weights.add(f"{name}.W_out", out, partial(matrix_of, out.module), total=d_mlp)
    rig.weights.add(f"{name}.b_out", out, partial(bias_of, out.module))
    rig.declare(post, out, (d_mlp,))
    if quantises_input(out.module):
        rig.refuse([post], "this model's kernels quantise the neurons as they compute them")
    rig.tap(out.module, [post], before=lambda step, inputs: step.rewrite(post, inputs[0], d_mlp))
    if projections:
        _audit_neurons(rig, pre, list(projections.values()), out)


def _audit_neurons(rig: Rig, site: str, projections: list[Projection], out: Placed) -> None:
    """Whatever the activation, a token's `post / pre_linear` must change smoothly with its `pre`."""

    def keep(number: int, step: Step, output: torch.Tensor, _: None) -> None:
        if step.audit is not None:
            step.scratch[site, number] = projections[number].select(output).double()

    def compare(step: Step, inputs: list[torch.Tensor]) -> None:
        if step.audit is None:
            return
        pre, post = step.scratch[site, 0], inputs[0].double()
        linear = step.scratch.get((site, 1), torch.ones_like(pre))
        if not (pre.shape == linear.shape == post.shape and pre.shape[1] >= _FEWEST_AUDITED_NEURONS):
            return
        order = pre.argsort(dim=1)
        post, linear = post.gather(1, order), linear.gather(1, order)
        a, b = post[:, 1:] * linear[:, :-1], post[:, :-1] * linear[:, 1:]
        if ((a - b).abs() / (a.abs() + b.abs())).nan_to_num().median() > _MOST_ROUGHNESS:
            step.audit.mismatches.append((site, "the neurons are no activation of it; see `mlp_gate` and `mlp_in`"))

    for number, projection in enumerate(projections):
        rig.tap(projection.placed.module, [site], after=partial(keep, number))
    if not quantises_input(out.module):
        rig.tap(out.module, [site], before=compare)
