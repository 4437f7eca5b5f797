"""The small jobs that the checks of a boot run, and how their rows are compared."""

from collections.abc import Iterable

import torch
from jaxtyping import Float
from msgspec.structs import replace
from torch import Tensor

from ...protocol.model_info import ModelInfo
from ...protocol.ops import CallbackOp, Positions
from ...protocol.spec import Capture, GenerationSpec, JobSpec, Prompt, SamplerSpec
from ...protocol.tokens import Padding
from ..job import Job

# More than one tile of any attention kernel.
_LONG_PROBE_TOKENS = 200


def probe_tokens(info: ModelInfo) -> list[int]:
    n_tokens = min(_LONG_PROBE_TOKENS, info.limits.n_ctx - 1, info.limits.step_tokens - 1)
    return [(info.d_vocab // 3 + 7 * step) % info.d_vocab for step in range(n_tokens)]


def probe_spec(sites: list[str], prompts: list[list[int]], n_decoded: int = 0) -> JobSpec:
    """Runs the whole model, and captures every position of the prompts and of the tokens that they decode."""
    lengths = list(map(len, prompts))
    generation = None
    if n_decoded:
        generation = GenerationSpec(
            max_new_tokens=n_decoded, sampler=SamplerSpec(temperature=0.0), seeds=[None] * len(prompts)
        )
    return JobSpec(
        prompts=list(map(Prompt, prompts)),
        padding=Padding.on_side(lengths, "right"),
        captures=[Capture(sites, [Positions(0, length + n_decoded) for length in lengths], None)],
        generation=generation,
        early_exit=False,
    )


def probe(
    info: ModelInfo,
    sites: list[str],
    prompts: list[list[int]],
    n_decoded: int = 0,
    eager: bool = False,
    hooked: Iterable[str] = (),
) -> Job:
    """`hooked` sites get a Python hook that answers with what it was given."""
    spec = replace(probe_spec(sites, prompts, n_decoded), writes={site: [CallbackOp(0)] for site in hooked})
    job = Job(spec, info, [lambda spans, rows: rows], loras={})
    job.plan.eager = eager
    return job


def token_errors(ours: Float[Tensor, "token d"], theirs: Float[Tensor, "token d"]) -> Float[Tensor, " token"]:
    """The relative error of each row."""
    sizes = theirs.double().norm(dim=-1).clamp(min=torch.finfo(torch.float32).tiny)
    return (ours.double() - theirs).norm(dim=-1) / sizes
