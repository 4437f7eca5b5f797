"""`generate(use_past_kv_cache=False)`, under which a Python hook sees the whole sequence at every step."""

from dataclasses import replace

import torch
from msgspec.structs import replace as with_fields

from ..._utils.detokenizer import StopStrings
from ...edits.kinds import Edit, is_plain
from ...protocol.backend import JobResult
from ..jobs.builder import JobBuilder
from ..text.codec import Batch
from .generation import Generation, GenerationOutput

# They follow a sequence from step to step inside one job.
_NEED_ONE_JOB = (
    "return_cache output_logits logits_processors stopping_criteria sampling_params stop_when return_stop_reasons"
).split()


class UncachedGeneration(Generation):
    """With Python hooks, one job for each new token. Without, the KV cache changes nothing and is used."""

    def run(self, show_progress: bool) -> GenerationOutput:
        if not self._reruns_prompts():
            return super().run(show_progress)
        self._refuse_what_needs_one_job()
        batch = self._batch
        spec = self._spec
        stops = [StopStrings(spec.stop_strings, self._tokenizer, row) for row in batch.rows if spec.stop_strings]
        generated: list[list[int]] = [[] for _ in batch.rows]
        running = set(range(len(batch)))
        for step in range(spec.max_new_tokens):
            column = [token if row in running else self._filler for row, token in enumerate(self._next(batch, step))]
            for row in sorted(running):
                generated[row].append(column[row])
                ends_a_string = bool(stops) and stops[row].ends_with(column[row])
                if spec.stop_reason(column[row], step + 1, ends_a_string):
                    running.remove(row)
            if not running:
                break
            batch = replace(
                batch,
                rows=[[*row, token] for row, token in zip(batch.rows, column, strict=True)],
                padding=batch.padding.grown([1] * len(batch)),
                tokens=torch.cat([batch.tokens, torch.tensor(column)[:, None]], dim=1),
            )
        return self._finish(JobResult([], generated))

    def _next(self, batch: Batch, step: int) -> list[int]:
        seeds = [None if seed is None else (seed + (step << 32)) % 2**63 for seed in self._spec.seeds]
        spec = with_fields(self._spec, max_new_tokens=1, seeds=seeds, stop_strings=())
        builder = JobBuilder(self._context, batch, 1)
        builder.add_writes(self._hooks, self._options.lora)
        call = builder.build(lambda result: result, spec)
        return [token for (token,) in call.run(show_progress=False).generated]

    def _refuse_what_needs_one_job(self) -> None:
        edits = [hook.function for hook in self._hooks if is_plain(hook.function, may_resolve=True)]
        given = [f"`{name}`" for name in _NEED_ONE_JOB if getattr(self._options, name)]
        if self.has_logprobs():
            given.append("`logprobs`")
        if self._spec.sampler.structured_outputs:
            given.append("`structured_outputs`")
        if self._context.recorders:
            given.append("`bridge.record`")
        if not all(isinstance(edit, Edit) and edit.selects_all() for edit in edits):
            given.append("an edit of chosen positions or prompts")
        if given:
            raise NotImplementedError(
                f"With Python hooks, use_past_kv_cache=False runs each step anew, and cannot have {given[0]}. "
                "Leave out one of them."
            )
