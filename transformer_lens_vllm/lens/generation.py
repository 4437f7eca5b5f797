"""Generation, with activations captured as the tokens are made."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from transformer_lens.utilities import Slice
from transformers.generation.utils import GenerateDecoderOnlyOutput

from ..engine.job import Request, Spans
from ..plan.job import SAMPLER, Positions
from ..plan.numbers import token_ids
from ..plan.sites import FINAL, LOGITS, has_key_axis
from .batch import Batch, Padding
from .call import Call, Device, Lens, Lora
from .criteria import Criteria, criteria_list
from .detokenizer import Detokenizer
from .hooks import Attached
from .names import NamesFilter
from .readings import Reading, Selection, pick
from .recorder import Recorder
from .replies import LogitsProcessors, Reply, processors_by_row
from .sampling import Sampling

_RETURN_TYPES = ("input", "str", "tokens", "tensor")


@dataclass(frozen=True)
class StreamedToken:
    # Which row of the batch; with `n` samples, a prompt's rows are consecutive.
    row: int
    position: int
    token: int
    # What the token adds to its row's text. It is empty while a character is incomplete.
    text: str
    # At this token's own position, with no batch or position axis.
    activations: dict[str, torch.Tensor]


@dataclass(frozen=True)
class GenerationOutputs:
    return_type: str | None = "input"
    output_logits: bool = False
    return_cache: bool = False
    return_input_tokens: bool = False
    names_filter: NamesFilter = None
    device: Device = None


class Generation(Call):
    def __init__(
        self,
        lens: Lens,
        model: Any,
        batch: Batch,
        hooks: list[Attached],
        sampling: Sampling,
        outputs: GenerationOutputs,
        *,
        eos_token_id: Any,
        stopping_criteria: Any,
        logits_processors: LogitsProcessors,
        lora: Lora,
        verbose: bool,
    ) -> None:
        batch = batch.repeated(sampling.n)
        n_new = _checked_length(batch, sampling.max_new_tokens, lens.cfg.n_ctx)
        super().__init__(lens, model, batch, n_new)
        _check(batch, hooks, sampling, outputs, eos_token_id)
        self.show_progress = verbose
        self._outputs = outputs
        self._tokenizer = model._tokenizer() if self._returns_text() or sampling.stop_strings else model.tokenizer
        eos = self._eos_tokens(eos_token_id) if sampling.stop_at_eos else []
        filler = "eos_token_id" if sampling.stop_at_eos else "pad_token_id"
        self._filler = eos[0] if len(eos) == 1 else getattr(self._tokenizer, filler, None) or 0
        stop_tokens = sampling.stop_tokens | frozenset(eos)
        processors = processors_by_row(logits_processors, batch, model.tokenizer)
        criteria = criteria_list(stopping_criteria)
        self._replies = [
            Reply(prompt, n_new, sampling, stop_tokens, processors[row], bool(criteria), model._decode)
            for row, prompt in enumerate(batch.rows)
        ]
        if any(reply.needs_logits for reply in self._replies):
            self.writes.add_callback(SAMPLER, self._process_logits)

        whole = Selection.whole(batch.padding.grown([n_new] * len(batch)))
        self._cached = self._logits = None
        if outputs.return_cache:
            self._cached = self.read(lens.names.select(outputs.names_filter), whole, lens.device(outputs.device))
        if outputs.output_logits:
            self._logits = self.read({FINAL: FINAL}, whole, lens.engine.device, raw=True)
        self._criteria = Criteria(criteria, self._replies, batch.tokens, self._filler) if criteria else None
        if criteria:
            # A row may wait long for the others, and its hidden states are far smaller than its logits.
            steps = [Positions(length - 1, length - 1 + n_new) for length in batch.padding.lengths]
            selection = Selection(steps, Padding.on_side([n_new] * len(batch), "left"))
            self._states = self.read({FINAL: FINAL}, selection, torch.device("cpu"), raw=True)
        self.read_for_recorders(lambda pos_slice: whole)
        # vLLM never runs the last sampled token, and a cache has a row for it. So sample one more, and drop that.
        self._runs_last_token = bool(self._cached or self._recorded)
        self._announce: Callable[[int, int], None] | None = None
        self._n_ready, self._n_announced = [0] * len(batch), [0] * len(batch)
        options = {**sampling.options, "max_tokens": n_new + self._runs_last_token}
        seeds = sampling.seeds(len(batch))
        requests = [
            Request(row, {**options, "seed": seed}, stop_tokens) for row, seed in zip(batch.rows, seeds, strict=True)
        ]
        self.make_job(hooks, requests, lora, self._on_token)
        if self._criteria is not None and not self._runs_last_token:
            self.writes.callbacks[:] = map(self._criteria.until_all_end, self.writes.callbacks)

    def finish(self) -> Any:
        outputs, batch, device = self._outputs, self.batch, self.lens.engine.device
        rows = [reply.prompt + reply.tokens for reply in self._replies]
        reached = batch.padding.grown([len(reply.tokens) for reply in self._replies])
        tokens = reached.pad(rows, self._filler)
        tokens[:, : batch.padding.width] = batch.tokens
        self.deliver_recordings(rows, reached, lambda recorder, _: _recorded_places(recorder, reached), reached)

        result: Any = tokens.to(device)
        if self._logits is not None:
            result = GenerateDecoderOnlyOutput(sequences=result, logits=self._step_logits(self._logits, reached))
        elif self._returns_text():
            texts = self._tokenizer.batch_decode(rows, skip_special_tokens=True)
            result = texts[0] if len(texts) == 1 else texts
        extras = []
        if self._cached is not None:
            tensors = self._cached.tensors(self.lens.unembedding.uncapped, reached)
            extras.append(self.cache(tensors, reached, tokens, self._cached.device))
        if outputs.return_input_tokens:
            extras.append(batch.tokens.to(device))
        return (result, *extras) if extras else result

    async def stream(self) -> AsyncIterator[StreamedToken]:
        """Yield each token once its own position has run."""
        engine, job, loop = self.lens.engine, self.job, asyncio.get_running_loop()
        ready: asyncio.Queue[tuple[int, int] | None] = asyncio.Queue()

        def post(event: tuple[int, int] | None) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(ready.put_nowait, event)

        def announce(row: int, index: int) -> None:
            if self._cached is not None:
                engine.flush(job)
            post((row, index))

        texts = [Detokenizer(self._model._decode, row) if self._tokenizer else None for row in self.batch.rows]
        self._announce = announce
        job.done.add_done_callback(lambda _: post(None))
        engine.submit(job, blocking=False)
        try:
            while event := await ready.get():
                yield self._streamed(*event, texts[event[0]])
            await job.finished()
        finally:
            self._announce = None
            job.cancel()
        self.result()

    def _streamed(self, row: int, index: int, detokenizer: Detokenizer | None) -> StreamedToken:
        reply, activations = self._replies[row], {}
        position = len(reply.prompt) + index
        if (reading := self._cached) is not None:
            column = self.batch.padding.columns[row]
            for name, site in reading.sites.items():
                x = reading.output.buffers[FINAL if site == LOGITS else site][
                    reading.capture.first_rows[row] + position
                ]
                x = self.lens.unembedding.uncapped(x) if site == LOGITS else x
                activations[name] = (x[:, column : column + position + 1] if has_key_axis(site) else x).to(
                    reading.device, copy=True
                )
        is_last = reply.ended and index == len(reply.tokens) - 1
        text = detokenizer.step(reply.tokens[index], is_last) if detokenizer else ""
        return StreamedToken(row, position, reply.tokens[index], text, activations)

    def _on_token(self, row: int, token: int) -> bool:
        reply = self._replies[row]
        n_run, had_ended = len(reply.tokens), reply.ended
        if not had_ended:
            reply.take(token)
        self._n_ready[row] = n_run if self._runs_last_token else len(reply.tokens)
        judged = self._criteria is not None and self._criteria.catch_up(self._logits_at)
        if (announce := self._announce) is not None:
            for each in range(len(self._replies)) if judged else [row]:
                self._announce_certain(each, announce)
        return had_ended if self._runs_last_token else reply.ended

    def _announce_certain(self, row: int, announce: Callable[[int, int], None]) -> None:
        """The tokens that no stopping criterion can still take back."""
        n_certain = min(self._n_ready[row], len(self._replies[row].tokens))
        if self._criteria is not None:
            n_certain = min(n_certain, self._criteria.n_judged)
        for index in range(self._n_announced[row], n_certain):
            announce(row, index)
        self._n_announced[row] = n_certain

    def _logits_at(self, step: int) -> torch.Tensor:
        self.lens.engine.flush(self.job)
        unembedding = self.lens.unembedding
        hidden = self._states.output.buffers[FINAL][step :: self._n_new]
        return unembedding.apply_output_logits_transform(unembedding.uncapped(hidden))

    def _process_logits(self, spans: Spans, logits: torch.Tensor) -> torch.Tensor:
        rows = logits.to(self.lens.engine.device, torch.float32, copy=True)
        pairs = zip(spans, rows, strict=True)
        return torch.stack([self._replies[row].process(start + length, x).to(x) for (row, start, length), x in pairs])

    def _step_logits(self, reading: Reading, reached: Padding) -> tuple[torch.Tensor, ...]:
        unembedding, first = self.lens.unembedding, self.batch.padding.width
        hidden = reading.tensors(unembedding.uncapped, reached)[FINAL][:, first - 1 : -1]
        logits = unembedding.apply_output_logits_transform(unembedding.uncapped(hidden))
        logits[~reached.mask()[:, first:]] = 0.0
        return logits.unbind(dim=1)

    def _returns_text(self) -> bool:
        kind = self._outputs.return_type
        return kind == "str" or (kind == "input" and self.batch.kind != "ids")

    def _eos_tokens(self, given: Any) -> list[int]:
        d_vocab = self.lens.cfg.d_vocab
        if given is not None:
            return token_ids("eos_token_id", given, d_vocab)
        named = [getattr(source, "eos_token_id", None) for source in (self.lens.cfg, self._tokenizer)]
        if is_chat := self.batch.kind == "chat":
            # Any one of these may be alone in naming the token that ends a turn.
            model = self.lens.engine.config.model_config
            named += [getattr(config, "eos_token_id", None) for config in (model.hf_config, model.hf_text_config)]
            named.append(model.try_get_generation_config().get("eos_token_id"))
        lists = [torch.as_tensor(each).flatten().tolist() for each in named if each is not None]
        if not lists:
            raise ValueError("This model names no end-of-sequence token. Pass eos_token_id, or stop_at_eos=False.")
        return [token for token in dict.fromkeys(chain(*lists) if is_chat else lists[0]) if token < d_vocab]


def _recorded_places(recorder: Recorder, reached: Padding) -> list[list[int]]:
    index = Slice.unwrap(recorder._pos_slice).slice
    spans = zip(reached.columns, reached.lengths, strict=True)
    return [[column + position for position in pick(index, length)] for column, length in spans]


def _checked_length(batch: Batch, max_new_tokens: int | None, n_ctx: int) -> int:
    longest = max(batch.padding.lengths)
    n_new = max(n_ctx - longest, 1) if max_new_tokens is None else max_new_tokens
    if longest + n_new > n_ctx:
        prompt = batch.padding.lengths.index(longest) // batch.n_samples
        raise ValueError(
            f"Prompt {prompt} has {longest} tokens, and {n_new} more would pass the context limit of {n_ctx}. "
            "Shorten it, or lower max_new_tokens."
        )
    return n_new


def _check(
    batch: Batch, hooks: list[Attached], sampling: Sampling, outputs: GenerationOutputs, eos_token_id: Any
) -> None:
    padding = batch.padding
    ends_together = all(
        column + length == padding.width for column, length in zip(padding.columns, padding.lengths, strict=True)
    )
    for_cache = outputs.names_filter is not None or outputs.device is not None
    problems = [
        (outputs.return_type not in _RETURN_TYPES, f"return_type must be one of {_RETURN_TYPES}."),
        (
            outputs.output_logits and outputs.return_type == "str",
            "output_logits returns tokens, not return_type='str'.",
        ),
        (for_cache and not outputs.return_cache, "names_filter and device describe a cache. Pass return_cache=True."),
        (eos_token_id is not None and not sampling.stop_at_eos, "eos_token_id has no effect with stop_at_eos=False."),
        (not ends_together, "Generation continues from the right edge. Pad on the left, with padding_side='left'."),
        (
            any(hook.site == LOGITS for hook in hooks),
            f"In generation, use logits_processors in place of a hook on {LOGITS}.",
        ),
    ]
    for applies, message in problems:
        if applies:
            raise ValueError(message)
