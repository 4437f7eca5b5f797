"""The check that the direct lane computes what vLLM's own kernels do, and that nothing in it lacks a backward."""

from collections.abc import Callable
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from ...protocol.backend import EngineDeadError, Spans
from ...protocol.model_info import ModelInfo
from ...protocol.ops import CallbackOp
from ...protocol.sites import FINAL, block_site
from ..errors import OutOfMemoryError
from ..job import Job
from .probes import probe, probe_spec, probe_tokens, token_errors

_LENGTHS = (12, 5)
# Of the median token, since rounding sends a few to other experts. A wrong layout or a missed term is off by far more.
_TOLERANCE = {True: 0.02, False: 0.15}


def direct_problem(info: ModelInfo, run: Callable[[Job], None], gradients: bool) -> str | None:
    """Each block is given the input that it had in the scheduler's lane, so that rounding does not add up."""
    tokens = probe_tokens(info)
    prompts = [tokens[: _LENGTHS[0]], tokens[::-1][: _LENGTHS[1]]]
    inputs = [block_site(layer, "hook_resid_pre") for layer in range(info.n_layers)]
    roles = ("hook_attn_out", "hook_mlp_out", "hook_per_layer_out")
    branches = [block_site(layer, role) for layer in range(info.n_layers) for role in roles]
    outputs = [site for site in branches if site in info.sites]
    if info.overlay.absent.keys() & {"attn_out", "mlp_out"}:
        outputs += [block_site(layer, "hook_resid_post") for layer in range(info.n_layers)]
    reference = probe(info, [*inputs, *outputs, FINAL], prompts)
    run(reference)
    expected = reference.outputs[0].buffers

    def answer(site: str, spans: Spans, rows: Tensor) -> Tensor:
        if site == inputs[0]:
            found[site] = rows.detach().to("cpu", copy=True)
        return expected[site].to(rows.device, copy=True).requires_grad_(gradients)

    found: dict[str, Tensor] = {}
    spec = replace(
        probe_spec([*outputs, FINAL], prompts),
        writes={site: [CallbackOp(number)] for number, site in enumerate(inputs)},
        gradients=gradients,
        recompute=False,
    )
    job = Job(spec, info, [partial(answer, site) for site in inputs], loras={}, is_direct=True)
    job.plan.watches_kernels = gradients
    try:
        # Whatever mode the caller is in, the answers must be able to have an autograd graph.
        with torch.inference_mode(False):
            run(job)
    except (EngineDeadError, OutOfMemoryError):
        raise
    except RuntimeError as error:
        return str(error).rstrip(".")
    for site, value in (found | job.outputs[0].buffers).items():
        ours = value.double()
        theirs = expected[site].double()
        if site.endswith("hook_resid_post"):
            # What the block adds, which a large stream would hide.
            given = expected[site.replace("post", "pre")]
            ours = ours - given
            theirs = theirs - given
        median = token_errors(ours, theirs).median()
        if not median <= _TOLERANCE[info.dtype == "float32"]:
            return f"outside vLLM's own kernels, {site} comes out with a relative error of {median:.2g}"
    return None
