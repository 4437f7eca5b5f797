"""What vLLM's sampler is asked for, and what it reports beside the tokens."""

from typing import Any

from msgspec.structs import asdict
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.engine import FinishReason

from ...protocol.backend import Logprobs
from ..job import Request

# Below this, vLLM decodes greedily.
_LEAST_TEMPERATURE = 1e-5


def sampling_params(request: Request, first_needed: int, extra_args: dict[str, Any]) -> SamplingParams:
    options = dict(request.sampling)
    temperature = options.pop("temperature")
    if grammar := options.get("structured_outputs"):
        own = {name: value for name, value in asdict(grammar).items() if not name.startswith("reasoning_")}
        options["structured_outputs"] = StructuredOutputsParams(**own)
    params = SamplingParams(
        **options,
        temperature=float(temperature >= _LEAST_TEMPERATURE),
        # We stop requests ourselves, because a cache needs one more step after the stop token.
        ignore_eos=True,
        detokenize=False,
        skip_clone=True,
        skip_reading_prefix_cache=first_needed == 0 or options.get("prompt_logprobs") is not None,
        extra_args=extra_args,
    )
    # The constructor raises a low temperature and refuses one over 2. The sampler, like TransformerLens, takes any.
    params.temperature *= temperature
    # `min_tokens` masks these, and a grammar ends with one.
    params.all_stop_token_ids.update(request.stop_tokens)
    return params


def keep_logprobs(output: Any, request: Request) -> None:
    """Add those of one step's output to its request."""
    if output.new_logprobs is not None:
        request.logprobs += _rows(output.new_logprobs, request.sampling["logprobs"])
    if output.new_prompt_logprobs_tensors is not None:
        request.prompt_logprobs += _rows(output.new_prompt_logprobs_tensors, request.sampling["prompt_logprobs"])


def _rows(arrays: Any, k: int) -> list[Logprobs]:
    # They are as wide as the widest that any request of the step asked for.
    tokens, values, ranks = arrays[0][:, : k + 1], arrays[1][:, : k + 1], arrays[2]
    return list(map(Logprobs, tokens.tolist(), values.tolist(), ranks.tolist()))


def has_broken_grammar(output: Any, request: Request) -> bool:
    return output.finish_reason == FinishReason.ERROR and request.sampling.get("structured_outputs") is not None
