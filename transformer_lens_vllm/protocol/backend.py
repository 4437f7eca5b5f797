"""The seam: all that the bridge asks of whatever runs the model."""

from collections.abc import AsyncIterator, Callable, Generator, Sequence
from typing import Any, Protocol

from jaxtyping import Float, Shaped
from msgspec import Struct
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from .model_info import ModelInfo
from .spec import JobSpec

# (prompt, first position, length), in the order of the prompts.
Spans = list[tuple[int, int, int]]
# A step's rows at one site -> other rows, or None to keep them.
HookCallback = Callable[[Spans, Shaped[Tensor, "token ..."]], Shaped[Tensor, "token ..."] | None]
# A prompt's new tokens so far, and the logits for the next -> other logits.
LogitsCallback = Callable[[list[int], Float[Tensor, " d_vocab"]], Float[Tensor, " d_vocab"]]
# Each prompt's token at one step, None after its end, and their logits -> which prompts stop there.
StopCallback = Callable[[list[int | None], Float[Tensor, "batch d_vocab"]], list[bool]]
Callback = Callable[..., Any]


class JobResult(Struct):
    """All that comes back from a job."""

    # For each capture, site -> its tensor. Scores and patterns are `[batch, head, query, key]`.
    captures: list[dict[str, Shaped[Tensor, "..."]]]
    # Each prompt's new tokens.
    generated: list[list[int]]


class TokenEvent(Struct):
    """A token that nothing can take back, with the streamed captures at its position."""

    prompt: int
    position: int
    token: int
    is_last: bool
    activations: dict[str, Shaped[Tensor, "..."]]


class StepCounts(Struct):
    """How a rank has run its steps since boot."""

    graph_replays: int = 0
    eager: int = 0
    early_exits: int = 0
    tokens: int = 0
    # Tokens that ran twice, because their request was preempted.
    recomputed_tokens: int = 0


class JobHandle(Protocol):
    """A job that was submitted. Its result can be taken once, by `result` or by awaiting the handle."""

    def result(self, on_progress: Callable[[int], None] | None = None) -> JobResult:
        """Block, or raise the job's error. `on_progress` is told now and then how many prompts have finished."""

    def __await__(self) -> Generator[Any, None, JobResult]: ...

    def events(self) -> AsyncIterator[TokenEvent]:
        """The tokens of a generation that streams, until the job is over."""

    def cancel(self) -> None: ...


class Backend(Protocol):
    """Runs jobs on one model."""

    info: ModelInfo
    hf_config: PretrainedConfig
    # Stop strings are looked for in the text that this makes.
    tokenizer: PreTrainedTokenizerBase | None
    why_no_tokenizer: str

    def submit(self, spec: JobSpec, callbacks: Sequence[Callback] = (), blocking: bool = False) -> JobHandle:
        """Validate a job and start it. With `blocking`, hooks run on the thread that waits in `result`."""

    def weight(self, name: str) -> Shaped[Tensor, "..."] | None:
        """A whole weight, which may be the model's own memory. None for a bias that the model lacks."""

    def step_counts(self) -> StepCounts: ...

    def is_closed(self) -> bool: ...

    def close(self, wait: bool = True) -> None: ...
