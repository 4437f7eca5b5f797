"""Generation, with activations captured as the tokens are made."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import torch
from jaxtyping import Int
from torch import Tensor
from transformers.generation.utils import GenerateDecoderOnlyOutput

from ..._utils.checks import token_ids
from ..._utils.detokenizer import Detokenizer
from ...protocol.backend import JobResult
from ...protocol.ops import Positions
from ...protocol.padding import Padding
from ...protocol.sites import LOGITS
from ...protocol.spec import Capture, GenerationSpec
from ..context import BridgeContext, Device
from ..hooks.names import NamesFilter
from ..hooks.registry import AttachedHook, HookList
from ..text.batch import Batch
from ..text.prompts import Prompts
from .builder import JobBuilder, Lora, refuse_others
from .call import Call
from .callbacks import LogitsProcessors, StoppingCriteria, processors_by_row, run_processors, stop_callback
from .captures import CaptureRequest, Selection
from .sampling import Sampling, SamplingArguments

if TYPE_CHECKING:
    from vllm import SamplingParams

# Text or tokens. The cache and the input's tokens follow them in a tuple, where they are asked for.
GenerationOutput: TypeAlias = str | list[str] | Int[Tensor, "batch pos"] | GenerateDecoderOnlyOutput | tuple[Any, ...]
_RETURN_TYPES = ("input", "str", "tokens", "tensor")
_T = TypeVar("_T")


@dataclass(frozen=True)
class StreamedToken:
    """One token of `astream`."""

    # Which row of the batch; with `n` samples, a prompt's rows are consecutive.
    row: int
    position: int
    token: int
    # What the token adds to its row's text. It is empty while a character is incomplete.
    text: str
    # At this token's own position, with no batch or position axis.
    activations: dict[str, torch.Tensor]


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
    unsupported: dict[str, Any]


class Generation:
    """Checks the arguments of `generate`, and makes its text, tokens, logits and cache from the job's result."""

    def __init__(self, context: BridgeContext, arguments: Mapping[str, Any], streams: bool = False) -> None:
        """`arguments` are all of `generate`'s, by name."""
        self._context = context
        self._options = options = _select(GenerationOptions, arguments)
        refuse_others(options.unsupported)
        if not options.use_past_kv_cache:
            raise NotImplementedError("vLLM always uses its KV cache. Leave out use_past_kv_cache=False.")
        batch = context.text.batch(
            options.input, options.prepend_bos, options.padding_side, options.attention_mask, default_side="left"
        )
        sampling = Sampling.of(_select(SamplingArguments, arguments), options.sampling_params, context.info)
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
            # It is the job's first capture.
            steps = [Positions(length - 1, length - 1 + n_new) for length in batch.padding.lengths]
            builder.add(Capture([LOGITS], steps, Padding.on_side([n_new] * len(batch), "right"), context.info.device))
        whole = Selection.whole(batch.padding.grown([n_new] * len(batch)))
        self._cached: CaptureRequest | None = None
        if options.return_cache:
            sites, device = context.names.select(options.names_filter), context.device(options.device)
            self._cached = builder.capture(sites, whole, device, streamed=streams)
        builder.capture_for_recorders(whole)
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
            streams=streams,
        )

    def call(self) -> Call[GenerationOutput]:
        return self._builder.build(self._hooks, self._finish, self._options.lora, self._spec)

    async def stream(self, call: Call[GenerationOutput]) -> AsyncIterator[StreamedToken]:
        """Yield each token once its own position has run."""
        texts = [Detokenizer(self._tokenizer, row) for row in self._batch.rows] if self._tokenizer else []
        sites = self._cached.sites if self._cached else {}
        handle = call.submit(blocking=False)
        try:
            async for event in handle.events():
                text = texts[event.prompt].step(event.token, event.is_last) if texts else ""
                activations = {name: event.activations[site] for name, site in sites.items()}
                yield StreamedToken(event.prompt, event.position, event.token, text, activations)
            self._builder.deliver_recordings(await handle)
        finally:
            handle.cancel()

    def _finish(self, result: JobResult) -> GenerationOutput:
        options, batch, device = self._options, self._batch, self._context.device()
        rows = [prompt + tokens for prompt, tokens in zip(batch.rows, result.generated, strict=True)]
        reached = batch.padding.grown(list(map(len, result.generated)))
        tokens = reached.pad(rows, self._filler)
        tokens[:, : batch.padding.width] = batch.tokens
        self._builder.deliver_recordings(result)

        output: Any = tokens.to(device)
        if options.output_logits:
            made = reached.mask()[:, batch.padding.width :]
            logits = self._context.unembedding.apply_output_logits_transform(
                result.captures[0][LOGITS][:, : made.shape[1]]
            )
            logits[~made] = 0.0
            output = GenerateDecoderOnlyOutput(sequences=output, logits=logits.unbind(dim=1))
        elif self._returns_text():
            texts = self._context.text.require_tokenizer().batch_decode(rows, skip_special_tokens=True)
            output = texts[0] if len(texts) == 1 else texts
        extras = []
        if self._cached is not None:
            extras.append(self._builder.cache(self._cached.tensors(result), reached, tokens, self._cached.device))
        if options.return_input_tokens:
            extras.append(batch.tokens.to(device))
        return (output, *extras) if extras else output

    def _returns_text(self) -> bool:
        kind = self._options.return_type
        return kind == "str" or (kind == "input" and self._batch.kind != "ids")

    def _eos_tokens(self, given: int | Sequence[int] | None) -> list[int]:
        d_vocab = self._context.cfg.d_vocab
        if given is not None:
            return token_ids("eos_token_id", given, d_vocab)
        named = [getattr(source, "eos_token_id", None) for source in (self._context.cfg, self._tokenizer)]
        if is_chat := self._batch.kind == "chat":
            # Any one of these may be alone in naming the token that ends a turn.
            named.append(self._context.info.eos_tokens or None)
        lists = [torch.as_tensor(each).flatten().tolist() for each in named if each is not None]
        if not lists:
            raise ValueError("This model names no end-of-sequence token. Pass eos_token_id, or stop_at_eos=False.")
        return [token for token in dict.fromkeys(chain(*lists) if is_chat else lists[0]) if 0 <= token < d_vocab]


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
    for_cache = options.names_filter is not None or options.device is not None
    problems = [
        (options.return_type not in _RETURN_TYPES, f"return_type must be one of {_RETURN_TYPES}."),
        (
            options.output_logits and options.return_type == "str",
            "output_logits returns tokens, not return_type='str'.",
        ),
        (for_cache and not options.return_cache, "names_filter and device describe a cache. Pass return_cache=True."),
        (
            options.eos_token_id is not None and not sampling.stop_at_eos,
            "eos_token_id has no effect with stop_at_eos=False.",
        ),
        (not ends_together, "Generation continues from the right edge. Pad on the left, with padding_side='left'."),
        (
            any(hook.site == LOGITS for hook in hooks),
            f"In generation, use logits_processors in place of a hook on {LOGITS}.",
        ),
    ]
    for applies, message in problems:
        if applies:
            raise ValueError(message)
