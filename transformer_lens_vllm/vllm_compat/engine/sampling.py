"""What vLLM's sampler is asked for, and what it reports beside the tokens."""

from typing import Any, NamedTuple

from msgspec.structs import asdict
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.engine import EngineCoreOutputs, FinishReason
from vllm.v1.outputs import LogprobsLists, LogprobsTensors

from ...engine.scheduling.request import Request
from ...protocol.backend import Logprobs

# Below this, vLLM decodes greedily.
_LEAST_TEMPERATURE = 1e-5


def sampling_params(request: Request, first_needed: int, extra_args: dict[str, Any]) -> SamplingParams:
    sampler = request.generation.sampler
    options = asdict(sampler)
    temperature = options.pop("temperature")
    grammar = sampler.structured_outputs
    if grammar:
        own = {name: value for name, value in asdict(grammar).items() if not name.startswith("reasoning_")}
        options["structured_outputs"] = StructuredOutputsParams(**own)
    params = SamplingParams(
        **options,
        max_tokens=request.max_tokens,
        seed=request.seed,
        temperature=float(temperature >= _LEAST_TEMPERATURE),
        # We stop requests ourselves, because a cache needs one more step after the stop token.
        ignore_eos=True,
        detokenize=False,
        skip_clone=True,
        skip_reading_prefix_cache=first_needed == 0 or sampler.prompt_logprobs is not None,
        extra_args=extra_args,
    )
    # The constructor raises a low temperature and refuses one over 2. The sampler, like TransformerLens, takes any.
    params.temperature *= temperature
    # `min_tokens` masks these, and a grammar ends with one.
    params.all_stop_token_ids.update(request.generation.stop_tokens)
    return params


class RequestStep(NamedTuple):
    """What one step gave one request."""

    request_id: str
    new_token_ids: list[int]
    finished: bool
    has_failed: bool
    # Our workers' flag: the logits left nothing to sample, so the last token means nothing.
    is_unusable: bool
    logprobs: LogprobsLists | None
    prompt_logprobs: LogprobsTensors | None


def request_steps(batch: EngineCoreOutputs) -> list[RequestStep]:
    return [
        RequestStep(
            output.request_id,
            output.new_token_ids,
            output.finish_reason is not None,
            output.finish_reason == FinishReason.ERROR,
            0 < output.num_nans_in_logits <= len(output.new_token_ids),
            logprobs,
            output.new_prompt_logprobs_tensors,
        )
        for output, logprobs in zip(batch.outputs, _sampled_logprobs(batch), strict=True)
    ]


def _sampled_logprobs(batch: EngineCoreOutputs) -> list[LogprobsLists | None]:
    """From 0.36 on, vLLM packs those of a whole step together."""
    if hasattr(batch, "packed_logprobs"):  # vllm>=0.36
        return _unpacked_logprobs(batch)
    return [output.new_logprobs for output in batch.outputs]  # vllm<0.36


def _unpacked_logprobs(batch: EngineCoreOutputs) -> list[LogprobsLists | None]:  # vllm>=0.36
    packed = batch.packed_logprobs
    if packed is None:
        return [None] * len(batch.outputs)
    slices = map(packed.slice_request, range(len(batch.outputs)))
    return [each if len(each.logprobs) else None for each in slices]


def keep_logprobs(step: RequestStep, request: Request) -> None:
    """Add those of one step to its request."""
    if step.logprobs is not None:
        request.logprobs += _rows(step.logprobs, request.generation.sampler.logprobs)
    if step.prompt_logprobs is not None:
        request.prompt_logprobs += _rows(step.prompt_logprobs, request.generation.sampler.prompt_logprobs)


def _rows(arrays: Any, k: int | None) -> list[Logprobs]:
    assert k is not None
    # They are as wide as the widest that any request of the step asked for.
    tokens = arrays[0][:, : k + 1]
    values = arrays[1][:, : k + 1]
    ranks = arrays[2]
    return list(map(Logprobs, tokens.tolist(), values.tolist(), ranks.tolist()))


def has_broken_grammar(step: RequestStep, request: Request) -> bool:
    return step.has_failed and request.generation.sampler.structured_outputs is not None
