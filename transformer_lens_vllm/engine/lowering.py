"""From a validated `JobSpec` to what the loop and the ranks run."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from msgspec.structs import asdict
from vllm.lora.request import LoRARequest

from .._utils.memory import require_memory
from ..protocol.backend import Callback
from ..protocol.model_info import ModelInfo
from ..protocol.ops import CallbackOp, choosing_positions, lengths_of
from ..protocol.ranks import SAMPLER, DirectPlan, RankCapture, RankPlan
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
        generates=spec.generation is not None,
        depth=None if None in depths else max(filter(None, depths), default=0),
    )


def direct_plan(spec: JobSpec, loras: dict[int, LoRARequest]) -> DirectPlan:
    ids = [loras[prompt].lora_int_id if prompt in loras else 0 for prompt in range(len(spec.prompts))] if loras else []
    return DirectPlan(
        prompts=spec.prompts,
        position_ids=spec.position_ids,
        first_layer=spec.first_layer,
        gradients=spec.gradients,
        recompute=spec.recompute,
        loras=ids or [0] * len(spec.prompts),
    )


def forward_requests(spec: JobSpec, loras: dict[int, LoRARequest]) -> list[Request]:
    return [Request(prompt, lora=loras.get(number)) for number, prompt in enumerate(spec.prompts)]


def forward_job(
    spec: JobSpec, plan: RankPlan, callbacks: Sequence[Callback], info: ModelInfo, loras: dict[int, LoRARequest]
) -> Job:
    outputs = capture_buffers(spec, info)
    for capture, output in zip(spec.captures, outputs, strict=True):
        if LOGITS in capture.sites and capture.reduction not in ("loss", "log_probs"):
            size = output.n_rows * len(capture.logit_tokens or range(info.d_vocab)) * 4
            require_memory(size, torch.device(info.device), "Holding the logits", _FEWER_LOGITS)
    requests = [Request([], lora=lora) for lora in loras.values()] if plan.direct else forward_requests(spec, loras)
    return Job(plan, requests, outputs, spec.tensors, list(callbacks))


def generation_job(
    spec: JobSpec,
    plan: RankPlan,
    callbacks: Sequence[Callback],
    outputs: list[CaptureBuffers],
    decoding: Decoding,
    loras: dict[int, LoRARequest],
) -> Job:
    """It adds to `plan` and `outputs` what `decoding` needs."""
    generation, hooks = spec.generation, list(callbacks)
    assert generation is not None
    if any(sequence.needs_logits for sequence in decoding.sequences):
        plan.writes[SAMPLER] = [CallbackOp(len(hooks))]
        hooks.append(decoding.on_logits)
    if decoding.criteria is not None:
        steps = choosing_positions(plan.prompt_lengths, spec.n_new)
        plan.captures.append(RankCapture([FINAL], steps, list(range(0, decoding.states.n_rows, spec.n_new))))
        outputs.append(decoding.states)
        if not decoding.runs_last_token:
            hooks = list(map(decoding.criteria.until_all_end, hooks))
    options = asdict(generation.sampler) | {"max_tokens": spec.n_new + decoding.runs_last_token}
    requests = [
        Request(prompt, options | {"seed": seed}, generation.stop_tokens, loras.get(number))
        for number, (prompt, seed) in enumerate(zip(spec.prompts, generation.seeds, strict=True))
    ]
    return Job(plan, requests, outputs, spec.tensors, hooks, decoding.on_token)


def _rank_capture(capture: Capture) -> RankCapture:
    if capture.padding:
        first_rows = capture.padding.first_rows()
    else:
        first_rows = list(accumulate(lengths_of(capture.positions[:-1]), initial=0))
    return RankCapture(capture.model_sites(), capture.positions, first_rows, capture.readout)


def capture_buffers(spec: JobSpec, info: ModelInfo) -> list[CaptureBuffers]:
    return [
        CaptureBuffers(
            len(each.positions) * each.padding.width if each.padding else sum(lengths_of(each.positions)),
            torch.device(info.device if each.reduction else each.device),
        )
        for each in spec.captures
    ]
