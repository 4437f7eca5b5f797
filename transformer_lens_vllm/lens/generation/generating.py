"""The four ways to generate: at once, awaited, token by token, and in chunks."""

from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from ..context import BridgeContext
from ..hooks.names import NamesFilter
from ..jobs.call import Call
from .chunks import Chunk, ChunkedGeneration
from .generation import Generation, GenerationOutput, StreamedToken
from .uncached import UncachedGeneration

# The value of every parameter of `generate`, by its name.
Arguments = Mapping[str, Any]

# The arguments that add to what `generate` returns, and those that change its form.
_EXTRAS = ("output_logits", "return_cache", "return_input_tokens", "return_stop_reasons")
_FORMS = ("return_type", "reply_only", "positions", "pool")


def generate(context: BridgeContext, arguments: Arguments) -> GenerationOutput:
    if arguments["use_past_kv_cache"]:
        generation = Generation(context, arguments)
    else:
        generation = UncachedGeneration(context, arguments)
    return generation.run(arguments["verbose"])


def generation_call(context: BridgeContext, arguments: Arguments) -> Call[GenerationOutput]:
    return Generation(context, arguments).call()


def keywords_for_stream(names_filter: NamesFilter, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `astream`, as those of `generate`."""
    shaping = kwargs.keys() & {*_EXTRAS, *_FORMS}
    if shaping:
        raise TypeError(f"astream yields tokens one by one, and takes no `{min(shaping)}`.")
    keeps_any = names_filter is not None or kwargs.get("readouts") is not None
    return {**kwargs, "names_filter": names_filter, "return_cache": keeps_any, "return_type": "tokens"}


def stream_tokens(context: BridgeContext, arguments: Arguments) -> AsyncIterator[StreamedToken]:
    generation = Generation(context, arguments, streams=True)
    return generation.stream(generation.call())


def stream_chunks(context: BridgeContext, arguments: Arguments, size: int) -> Iterator[Chunk]:
    for name in _EXTRAS:
        if arguments[name]:
            raise TypeError(f"generate_stream yields tokens or text, and takes no `{name}`. See `astream`.")
    generation = ChunkedGeneration(context, arguments, streams=True)
    if generation.has_logprobs():
        raise TypeError("generate_stream yields tokens or text, and no log-probabilities. See `astream`.")
    return generation.chunks(generation.call(), size)
