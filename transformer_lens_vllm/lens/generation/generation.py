"""Generation, with activations captured as the tokens are made."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import torch
from jaxtyping import Int
from torch import Tensor
from transformers.generation.utils import GenerateDecoderOnlyOutput

from ..._utils.checks import token_ids
from ..._utils.detokenizer import Detokenizer, added_text
from ...edits.kinds import PerPrompt, is_plain
from ...edits.positions import Where, checked_positions
from ...protocol.backend import JobResult, StopReason
from ...protocol.images import PROCESSOR_KEYS
from ...protocol.ops import choosing_positions
from ...protocol.pooling import PoolKind, check_pool
from ...protocol.sites import LOGITS
from ...protocol.spec import Capture, GenerationSpec, StopRule
from ...protocol.tokens import Padding
from ...protocol.validation import raise_first
from ...readouts import Threshold
from ..adapters import Lora
from ..context import BridgeContext, Device
from ..hooks.names import NamesFilter
from ..hooks.registry import AttachedHook, HookList
from ..interface.refusals import refuse_keyword
from ..jobs.builder import JobBuilder
from ..jobs.call import Call
from ..jobs.captures import NamedCapture, Selection
from ..jobs.pooling import poolable_readouts, poolable_sites
from ..jobs.readouts import BoundReadout, Readouts, bind_readouts
from ..text.codec import Batch
from ..text.prompts import Prompts, TemplateKwargs
from .callbacks import LogitsProcessors, StoppingCriteria, processors_by_row, run_processors, stop_callback
from .chosen import ChosenCache
from .logprobs import TokenLogprobs
from .sampling import Sampling, SamplingArguments

if TYPE_CHECKING:
    from vllm import SamplingParams

# Text or tokens. The cache, the input's tokens, stop reasons and log-probabilities follow in a tuple, if asked for.
GenerationOutput: TypeAlias = str | list[str] | Int[Tensor, "batch pos"] | GenerateDecoderOnlyOutput | tuple[Any, ...]
_RETURN_TYPES = ("input", "str", "tokens", "tensor")
_T = TypeVar("_T")


@dataclass(frozen=True)
class StreamedToken:
    """One token of `astream`.

    Attributes:
        row: Its row of the batch. With `n` samples, a prompt's rows are consecutive.
        position: Its position, counted from the prompt's first token.
        token: Its id.
        text: What it adds to its row's text. That is empty while a character is incomplete.
        activations: Hooks and readouts at its own position, with no batch or position axis.
        stop_reason: Why its row ends here; None for every token but the last.
        logprob: With `logprobs=k`, its log-probability.
        top_logprobs: With `logprobs=k`, those of the `k` likeliest tokens by their ids, the likeliest first.
    """

    row: int
    position: int
    token: int
    text: str
    activations: dict[str, torch.Tensor]
    stop_reason: StopReason | None = None
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None


@dataclass(frozen=True)
class GenerationOptions:
    """The arguments of `generate` that are not `SamplingArguments`."""

    input: Prompts
    eos_token_id: int | Sequence[int] | None
    use_past_kv_cache: bool
    prepend_bos: bool | None
    padding_side: str | None
    return_type: str | None
    output_logits: bool
    return_cache: bool
    return_input_tokens: bool
    names_filter: NamesFilter
    device: Device
    stopping_criteria: StoppingCriteria
    attention_mask: Int[Tensor, "batch pos"] | None
    sampling_params: "SamplingParams | None"
    logits_processors: LogitsProcessors
    lora: Lora
    fwd_hooks: HookList
    chat_template_kwargs: TemplateKwargs
    reply_only: bool
    readouts: Readouts
    stop_when: Threshold | None
    return_stop_reasons: bool
    positions: Where
    pool: PoolKind | None
    unsupported: dict[str, Any]


class Generation:
    """Checks the arguments of `generate`, and makes its text, tokens, logits and cache from the job's result."""

    def __init__(self, context: BridgeContext, arguments: Mapping[str, Any], streams: bool = False) -> None:
        """`arguments` are all of `generate`'s, by name."""
        self._context = context
        self._options = options = _select(GenerationOptions, arguments)
        batch = context.text.batch(
            options.input,
            options.prepend_bos,
            options.padding_side,
            options.attention_mask,
            default_side="left",
            chat_template_kwargs=options.chat_template_kwargs,
            continues=True,
        )
        others = options.unsupported
        if not others.keys().isdisjoint(PROCESSOR_KEYS):
            batch, others = context.text.with_pixels(batch, others)
        for name, value in others.items():
            refuse_keyword(name, value)
        sampling = Sampling.of(_select(SamplingArguments, arguments), options.sampling_params, context.info)
        if streams and sampling.sampler.prompt_logprobs is not None:
            raise NotImplementedError("A stream has no prompt_logprobs. Use `generate`, or `score`.")
        self._hooks = context.hooks.snapshot(options.fwd_hooks)
        self._batch = batch = batch.repeated(sampling.n)
        n_new = _checked_length(batch, sampling.max_new_tokens, context.cfg.n_ctx)
        self._builder = builder = JobBuilder(context, batch, n_new)
        _check(batch, self._hooks, sampling, options)
        needs_text = self._returns_text() or sampling.stop_strings
        self._tokenizer = context.text.require_tokenizer() if needs_text else context.text.tokenizer
        eos = self._eos_tokens(options.eos_token_id) if sampling.stop_at_eos else []
        filler = "eos_token_id" if sampling.stop_at_eos else "pad_token_id"
        self._filler = eos[0] if len(eos) == 1 else getattr(self._tokenizer, filler, None) or 0
        processors = processors_by_row(options.logits_processors, batch, context.text.tokenizer)
        criteria = stop_callback(options.stopping_criteria, batch.tokens, self._filler)

        if options.output_logits:
            steps = choosing_positions(batch.padding.lengths, n_new)
            layout = Padding.on_side([n_new] * len(batch), "right")
            self._logits = builder.add(Capture([LOGITS], steps, layout, context.info.device))
        whole = Selection.whole(batch.padding.grown([n_new] * len(batch)))
        self._cached: NamedCapture | None = None
        self._chosen: ChosenCache | None = None
        if options.return_cache:
            self._add_cache(whole, streams)
        builder.add_recorders(whole)
        self._spec = GenerationSpec(
            max_new_tokens=n_new,
            sampler=sampling.sampler,
            seeds=sampling.seeds(len(batch)),
            stop_tokens=sampling.stop_tokens | frozenset(eos),
            stop_strings=sampling.stop_strings,
            penalties=sampling.penalties,
            logits_callbacks={
                row: builder.writes.add_callback(partial(run_processors, own))
                for row, own in enumerate(processors)
                if own
            },
            stop_callback=None if criteria is None else builder.writes.add_callback(criteria),
            stop_when=None if options.stop_when is None else self._stop_rule(options.stop_when),
            streams=streams,
        )

    def run(self, show_progress: bool) -> GenerationOutput:
        return self.call().run(show_progress)

    def call(self) -> Call[GenerationOutput]:
        if self._reruns_prompts():
            raise NotImplementedError(
                "Only `generate` shows Python hooks the whole sequence, as use_past_kv_cache=False asks."
            )
        self._builder.add_writes(self._hooks, self._options.lora)
        return self._builder.build(self._finish, self._spec)

    async def stream(self, call: Call[GenerationOutput]) -> AsyncIterator[StreamedToken]:
        """Yield each token once its own position has run."""
        texts = [Detokenizer(self._tokenizer, row) for row in self._batch.rows] if self._tokenizer else []
        handle = call.submit(blocking=False)
        try:
            async for event in handle.events():
                text = texts[event.prompt].step(event.token, event.is_last) if texts else ""
                activations = self._cached.at(event) if self._cached else {}
                step = StreamedToken(event.prompt, event.position, event.token, text, activations, event.stop_reason)
                found = event.logprobs
                if found:
                    top = dict(zip(found.tokens[1:], found.values[1:], strict=True))
                    step = replace(step, logprob=found.values[0], top_logprobs=top)
                yield step
            self._builder.deliver_recordings(await handle)
        finally:
            handle.cancel()

    def _add_cache(self, whole: Selection, streams: bool) -> None:
        context = self._context
        options = self._options
        device = context.device(options.device)
        readouts = bind_readouts(context, options.readouts)
        is_whole = options.positions is None and options.pool is None
        sites = self._builder.select_cached(readouts, options.names_filter, is_whole and not streams)
        if is_whole:
            self._cached = self._builder.add_named(sites, readouts, whole.capture(device, streams), is_cache=True)
            return
        check_pool(options.pool)
        if options.pool:
            sites = poolable_sites(context, sites, options.names_filter, options.pool)
            readouts = poolable_readouts(readouts, options.pool)
        where = checked_positions(options.positions)
        self._chosen = ChosenCache(context, self._builder, self._batch, whole, where, options.pool, device)
        may_end_earlier = options.stopping_criteria is not None or options.stop_when is not None
        self._chosen.add(sites, readouts, may_end_earlier)

    def _finish(self, result: JobResult) -> GenerationOutput:
        options = self._options
        batch = self._batch
        device = self._context.device()
        rows = [prompt + tokens for prompt, tokens in zip(batch.rows, result.generated, strict=True)]
        reached = batch.padding.grown(list(map(len, result.generated)))
        tokens = reached.pad(rows, self._filler)
        tokens[:, : batch.padding.width] = batch.tokens
        self._builder.deliver_recordings(result)

        first_column = batch.padding.width if options.reply_only else 0
        output: Any = tokens[:, first_column:].to(device)
        if options.output_logits:
            made = reached.mask()[:, batch.padding.width :]
            uncapped = result.captures[self._logits][LOGITS][:, : made.shape[1]]
            logits = self._context.unembedding.apply_output_logits_transform(uncapped)
            logits[~made] = 0.0
            output = GenerateDecoderOnlyOutput(sequences=output, logits=logits.unbind(dim=1))
        elif self._returns_text():
            decode = partial(self._context.text.require_tokenizer().batch_decode, skip_special_tokens=True)
            texts = decode(rows)
            if options.reply_only:
                # Decoded alone, a reply may lose its leading space.
                texts = list(map(added_text, decode(batch.rows), texts))
            output = texts[0] if len(texts) == 1 else texts
        extras: list[Any] = []
        if self._cached is not None:
            tensors = self._cached.hook_tensors(result) | self._cached.readout_tensors(result, reached)
            extras.append(self._builder.cache(tensors, reached, tokens, self._cached.device))
        if self._chosen is not None:
            extras.append(self._chosen.cache(result, reached, tokens))
        if options.return_input_tokens:
            extras.append(batch.tokens.to(device))
        if options.return_stop_reasons:
            extras.append(result.stop_reasons)
        extras += self._logprobs(result, device)
        return (output, *extras) if extras else output

    def has_logprobs(self) -> bool:
        return self._spec.sampler.logprobs is not None

    def _logprobs(self, result: JobResult, device: torch.device) -> Iterator[TokenLogprobs]:
        sampler = self._spec.sampler
        prompts = self._batch.padding
        if sampler.logprobs is not None:
            replies = Padding.on_side(list(map(len, result.generated)), "right")
            yield TokenLogprobs.of(result.logprobs, replies, sampler.logprobs, device)
        if sampler.prompt_logprobs is not None:
            # Nothing predicts a prompt's first token.
            later = Padding([n - 1 for n in prompts.lengths], [n + 1 for n in prompts.columns], prompts.width)
            yield TokenLogprobs.of(result.prompt_logprobs, later, sampler.prompt_logprobs, device)

    def _stop_rule(self, threshold: Threshold) -> StopRule:
        if not isinstance(threshold, Threshold):
            raise TypeError(f"`stop_when` takes a readout's threshold, such as probe.above(0.9), not {threshold!r}.")
        readout = BoundReadout.of(self._context, "stop_when", threshold.readout)
        return self._builder.add_stop_rule(readout, threshold.value, threshold.index)

    def _reruns_prompts(self) -> bool:
        """Only a Python hook can tell whether the KV cache is used."""
        if self._options.use_past_kv_cache:
            return False
        functions: list[Any] = []
        for hook in self._hooks:
            functions += hook.function.edits if isinstance(hook.function, PerPrompt) else [hook.function]
        return not all(each is None or is_plain(each, may_resolve=True) for each in functions)

    def _returns_text(self) -> bool:
        kind = self._options.return_type
        return kind == "str" or (kind == "input" and self._batch.kind != "ids")

    def _eos_tokens(self, given: int | Sequence[int] | None) -> list[int]:
        d_vocab = self._context.cfg.d_vocab
        if given is not None:
            return token_ids("eos_token_id", given, d_vocab)
        named = [getattr(source, "eos_token_id", None) for source in (self._context.cfg, self._tokenizer)]
        is_chat = self._batch.kind == "chat"
        if is_chat:
            # Any one of these may be alone in naming the token that ends a turn.
            named.append(self._context.info.eos_tokens or None)
        lists = [torch.as_tensor(each).flatten().tolist() for each in named if each is not None]
        if not lists:
            raise ValueError("This model names no end-of-sequence token. Pass eos_token_id, or stop_at_eos=False.")
        tokens = chain(*lists) if is_chat else lists[0]
        return [token for token in dict.fromkeys(tokens) if 0 <= token < d_vocab]


def _select(kind: type[_T], arguments: Mapping[str, Any]) -> _T:
    return kind(**{name: arguments[name] for name in kind.__annotations__})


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


def _check(batch: Batch, hooks: list[AttachedHook], sampling: Sampling, options: GenerationOptions) -> None:
    padding = batch.padding
    ends_together = all(
        column + length == padding.width for column, length in zip(padding.columns, padding.lengths, strict=True)
    )
    for_cache = any(each is not None for each in (options.names_filter, options.device, options.readouts))
    problems = [
        (options.return_type not in _RETURN_TYPES, f"return_type must be one of {_RETURN_TYPES}."),
        (
            options.output_logits and options.return_type == "str",
            "output_logits returns tokens, not return_type='str'.",
        ),
        (
            for_cache and not options.return_cache,
            "readouts, names_filter and device describe a cache. Pass return_cache=True.",
        ),
        (
            (options.positions is not None or options.pool is not None) and not options.return_cache,
            "positions and pool describe a cache. Pass return_cache=True.",
        ),
        (
            options.eos_token_id is not None and not sampling.stop_at_eos,
            "eos_token_id has no effect with stop_at_eos=False.",
        ),
        (
            sampling.sampler.logprobs is not None and (sampling.penalties or options.logits_processors),
            "logprobs are the model's own, which freq_penalty and logits_processors hide. Pass output_logits=True.",
        ),
        (batch.gapped_mask is not None, "attention_mask has a gap inside a prompt. Generation can mask only padding."),
        (not ends_together, "Generation continues from the right edge. Pad on the left, with padding_side='left'."),
        (
            any(hook.site == LOGITS for hook in hooks),
            f"In generation, use logits_processors in place of a hook on {LOGITS}.",
        ),
    ]
    raise_first(problems)
