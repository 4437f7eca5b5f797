"""From a validated `JobSpec` to what the loop and the ranks run."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from msgspec.structs import asdict

from .._utils.memory import require_memory
from ..protocol.backend import Callback
from ..protocol.model_info import ModelInfo
from ..protocol.ops import CallbackOp, Positions
from ..protocol.ranks import SAMPLER, RankCapture, RankPlan
from ..protocol.sites import FINAL, LOGITS, depth_of
from ..protocol.spec import Capture, JobSpec
from .decoding import Decoding
from .job import CaptureBuffers, Job, Request

_FEWER_LOGITS = "Pass a names_filter and return_type=None or 'loss', use positions or logit_tokens, or fewer prompts"


def rank_plan(spec: JobSpec, info: ModelInfo) -> RankPlan:
    captures = [_rank_capture(capture) for capture in spec.captures]
    watched = spec.hooked_sites().union(*(each.sites for each in captures))
    depths = [depth_of(site, info.n_layers) for site in watched] if spec.early_exit and not spec.generation else [None]
    return RankPlan(
        prompt_lengths=spec.padding.lengths,
        writes=dict(spec.writes),
        captures=captures,
        columns=spec.padding.columns,
        width=spec.padding.width + spec.n_new,
        finite_mask=spec.finite_mask,
        depth=None if None in depths else max(filter(None, depths), default=0),
    )


def forward_job(spec: JobSpec, plan: RankPlan, callbacks: Sequence[Callback], info: ModelInfo) -> Job:
    outputs = _outputs(spec, info)
    for capture, output in zip(spec.captures, outputs, strict=True):
        if LOGITS in capture.sites and capture.reduction != "loss":
            size = output.n_rows * len(capture.logit_tokens or range(info.d_vocab)) * 4
            require_memory(size, torch.device(info.device), "Holding the logits", _FEWER_LOGITS)
    return Job(plan, list(map(Request, spec.prompts)), outputs, spec.tensors, list(callbacks))


def generation_job(
    spec: JobSpec, plan: RankPlan, callbacks: Sequence[Callback], info: ModelInfo, decoding: Decoding
) -> Job:
    """It adds to `plan` what `decoding` needs."""
    generation, outputs, hooks = spec.generation, _outputs(spec, info), list(callbacks)
    assert generation is not None
    if any(sequence.needs_logits for sequence in decoding.sequences):
        plan.writes[SAMPLER] = [CallbackOp(len(hooks))]
        hooks.append(decoding.on_logits)
    if decoding.judge is not None:
        steps = [Positions(length - 1, length - 1 + spec.n_new) for length in plan.prompt_lengths]
        plan.captures.append(RankCapture([FINAL], steps, list(range(0, decoding.states.n_rows, spec.n_new))))
        outputs.append(decoding.states)
        if not decoding.runs_last_token:
            hooks = list(map(decoding.judge.until_all_end, hooks))
    options = asdict(generation.sampler) | {"max_tokens": spec.n_new + decoding.runs_last_token}
    requests = [
        Request(prompt, options | {"seed": seed}, generation.stop_tokens)
        for prompt, seed in zip(spec.prompts, generation.seeds, strict=True)
    ]
    return Job(plan, requests, outputs, spec.tensors, hooks, decoding.on_token)


def _rank_capture(capture: Capture) -> RankCapture:
    # Ranks make no logits. The backend unembeds the final state.
    sites = list(dict.fromkeys(FINAL if site == LOGITS else site for site in capture.sites))
    if capture.padding:
        return RankCapture(sites, capture.positions, capture.padding.first_rows())
    return RankCapture(sites, capture.positions, list(accumulate(map(len, capture.positions[:-1]), initial=0)))


def _outputs(spec: JobSpec, info: ModelInfo) -> list[CaptureBuffers]:
    return [
        CaptureBuffers(
            len(each.positions) * each.padding.width if each.padding else sum(map(len, each.positions)),
            torch.device(info.device if each.reduction else each.device),
        )
        for each in spec.captures
    ]
