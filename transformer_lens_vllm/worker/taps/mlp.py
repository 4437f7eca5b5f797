"""The neurons of a dense MLP."""

from functools import partial

from ...protocol.sites import block_site
from ...vllm_compat.worker.modules import bias_of, input_width, matrix_of
from ..layout import Block
from ..projections import neuron_projections
from .registry import TapRegistry

_FUSED_EXPERTS = "this layer is a mixture of experts, whose neurons exist only inside one fused kernel"


def tap_neurons(taps: TapRegistry, block: Block) -> None:
    name = block_site(block.layer, "mlp")
    pre, pre_linear, post = (f"{name}.hook_{leaf}" for leaf in ("pre", "pre_linear", "post"))
    out = block.roles.get("mlp_out")
    if out is None:
        reason = _FUSED_EXPERTS if "experts" in block.roles else "the overlay names no `mlp_out` layer"
        if not block.has_mlp:
            reason = "this block has no MLP"
        taps.refuse([pre, pre_linear, post, f"{name}.out.hook_out"], reason)
        return
    d_mlp = input_width(out.module)
    projections = neuron_projections(block, d_mlp)
    if not projections:
        taps.refuse([pre, pre_linear], "the overlay names no `mlp_in` or `mlp_gate_in` layer")
    elif "gate" not in projections:
        taps.refuse([pre_linear], "this model's MLP is not gated")
    for site, (role, projection) in zip((pre, pre_linear), projections.items(), strict=False):
        taps.tap_projection(site, projection, (d_mlp,))
        taps.weights.add(f"{name}.W_{role}", projection.named, projection.weight, axis=1, total=d_mlp)
        taps.weights.add(f"{name}.b_{role}", projection.named, projection.bias, total=d_mlp)

    taps.weights.add(f"{name}.W_out", out, partial(matrix_of, out.module), total=d_mlp)
    taps.weights.add(f"{name}.b_out", out, partial(bias_of, out.module))
    taps.tap_output(f"{name}.out.hook_out", out)
    taps.declare(post, out, (d_mlp,))
    taps.tap_input(post, out.module, d_mlp)
