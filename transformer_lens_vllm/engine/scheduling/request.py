"""One prompt on its way through vLLM's scheduler: what it asks for, its new tokens, and when it stops."""

from collections.abc import Iterator

import torch

from ..._utils.detokenizer import StopStrings
from ...protocol.backend import LogitsCallback, Logprobs, StopReason
from ...protocol.spec import GenerationSpec, JobSpec, Penalties, Prompt, SamplerSpec
from ...vllm_compat.names import LoRARequest

# The cheapest way to have a prompt run.
_ONE_GREEDY_TOKEN = GenerationSpec(max_new_tokens=1, sampler=SamplerSpec(temperature=0.0), seeds=[])
# Answers return to the sampler in the model's dtype, which may be float16.
_LARGEST_LOGIT = 6e4


class Request:
    """One prompt and its continuation, from the job's submission to its result."""

    def __init__(
        self, prompt: Prompt, generation: GenerationSpec, max_tokens: int, seed: int | None, lora: LoRARequest | None
    ) -> None:
        """vLLM is asked for `max_tokens`, which may be one more than the generation keeps."""
        self.prompt = prompt
        self.generation = generation
        self.max_tokens = max_tokens
        self.seed = seed
        self.lora = lora
        # With speculation: its drafts for each step, in place of vLLM's.
        self.drafts: Iterator[list[int]] | None = None
        self.generated: list[int] = []
        self.stop_reason: StopReason | None = None
        # Filled by the loop, where the sampler asks for them.
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] = []
        # Set by `Decoding`.
        self.stop_strings: StopStrings | None = None
        self.on_logits: LogitsCallback | None = None
        # Step -> its logits after the processors, until the stopping criteria have seen them.
        self.processed: dict[int, torch.Tensor] = {}

    @property
    def ended(self) -> bool:
        return self.stop_reason is not None

    def take(self, token: int) -> None:
        self.generated.append(token)
        ends_a_string = self.stop_strings is not None and self.stop_strings.ends_with(token)
        self.stop_reason = self.generation.stop_reason(token, len(self.generated), ends_a_string)

    def stop_after(self, n_tokens: int, reason: StopReason) -> bool:
        """Whether that is allowed, which it is not before `min_tokens`."""
        if n_tokens <= self.generation.sampler.min_tokens:
            return False
        del self.generated[n_tokens:]
        self.processed = {step: logits for step, logits in self.processed.items() if step < n_tokens}
        self.stop_reason = reason
        return True

    def process(self, n_run: int, logits: torch.Tensor) -> torch.Tensor:
        """The logits after `n_run` positions, which are processed only if they choose this request's next token."""
        if self.ended or n_run != len(self.prompt.tokens) + len(self.generated):
            return logits
        penalties = self.generation.penalties
        if penalties:
            logits = _penalise(penalties, self.prompt.tokens + self.generated, logits)
        if self.on_logits:
            logits = self.on_logits(list(self.generated), logits)
        if self.generation.stop_callback is not None and (penalties or self.on_logits):
            self.processed[len(self.generated)] = logits.to("cpu", copy=True)
        if self.on_logits:
            logits = _fit_to_sample(logits)
        return logits


def requests_of(spec: JobSpec, loras: dict[int, LoRARequest]) -> list[Request]:
    """`loras` has the adapter of each prompt that has one."""
    generation = spec.generation or _ONE_GREEDY_TOKEN
    seeds = generation.seeds or [None] * len(spec.prompts)
    max_tokens = generation.max_new_tokens
    if spec.generation and spec.runs_last_token():
        # vLLM never runs the last token that it samples. So one more is sampled, and dropped.
        max_tokens += 1
    return [
        Request(prompt, generation, max_tokens, seeds[number], loras.get(number))
        for number, prompt in enumerate(spec.prompts)
    ]


def _penalise(penalties: Penalties, tokens: list[int], logits: torch.Tensor) -> torch.Tensor:
    counts = torch.bincount(torch.tensor(tokens, device=logits.device), minlength=len(logits))
    lowered = torch.where(logits > 0, logits / penalties.repetition, logits * penalties.repetition)
    return torch.where(counts > 0, lowered, logits) - penalties.frequency * counts


def _fit_to_sample(logits: torch.Tensor) -> torch.Tensor:
    """Given an infinity or a NaN, vLLM's sampler picks token 0 and says nothing."""
    top = logits.max().item()
    if not top > -torch.inf:
        raise ValueError("After the logits processors, the logits hold NaN or are all -inf. Leave one token possible.")
    if top > _LARGEST_LOGIT:
        return (logits - top).nan_to_num(0.0, neginf=-torch.inf)
    return logits
