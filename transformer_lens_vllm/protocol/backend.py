"""All that a bridge or a server asks of whatever runs the model."""

from collections.abc import AsyncIterator, Callable, Generator, Sequence
from typing import Any, Literal, Protocol

from jaxtyping import Float, Shaped
from msgspec import Struct
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

from .images import EncodedTiles, Tile
from .model_info import W_E, W_U, ModelInfo
from .spec import JobSpec

# (prompt, first position, length), in the order of the prompts.
Spans = list[tuple[int, int, int]]
# A step's rows at one site -> other rows, or None to keep them. In a job with gradients, both are under autograd.
# One with a true attribute `runs_anywhere` holds no code of the user's, and need not wait for the caller's thread.
HookCallback = Callable[[Spans, Shaped[Tensor, "token ..."]], Shaped[Tensor, "token ..."] | None]
# A prompt's new tokens so far, and the logits for the next -> other logits.
LogitsCallback = Callable[[list[int], Float[Tensor, " d_vocab"]], Float[Tensor, " d_vocab"]]
# Each prompt's token at one step, None after its end, and their logits -> which prompts stop there.
StopCallback = Callable[[list[int | None], Float[Tensor, "batch d_vocab"]], list[bool]]
Callback = Callable[..., Any]
StopReason = Literal["length", "stop_token", "stop_string", "stopping_criteria", "stop_when"]

IN_HOOK = "A hook cannot run or close its own bridge, which is waiting for that hook. It may read weights."
EDITED_MEANWHILE = "The weights were edited after this call was made and before it began. Call again."
CLOSED = "This bridge is closed."


class EngineDeadError(RuntimeError):
    """The engine has stopped, and the bridge cannot be used again."""


class RankError(RuntimeError):
    """A rank could not do what one job asked of it, and the engine goes on."""


class Logprobs(Struct, array_like=True):
    """At one position, the token that is there and then the likeliest ones, before any temperature or penalty."""

    tokens: list[int]
    values: list[float]
    # Of the first token; the likeliest has rank 1.
    rank: int


class JobResult(Struct):
    """All that comes back from a job."""

    # For each capture, site -> its tensor. Scores and patterns are `[batch, head, query, key]`.
    # A readout has its parts in place of its site.
    captures: list[dict[str, Shaped[Tensor, "..."]]]
    # Each prompt's new tokens.
    generated: list[list[int]]
    stop_reasons: list[StopReason] = []
    # Where the sampler asks for them: those of each prompt's new tokens, and of its own from the second on.
    logprobs: list[list[Logprobs]] = []
    prompt_logprobs: list[list[Logprobs]] = []


class TokenEvent(Struct):
    """A token that nothing can take back, with the streamed captures at its position."""

    prompt: int
    position: int
    token: int
    is_last: bool
    activations: dict[str, Shaped[Tensor, "..."]]
    # By the number of their capture, the parts of streamed readouts.
    readouts: dict[int, dict[str, Shaped[Tensor, "..."]]] = {}
    # Only the last token has one.
    stop_reason: StopReason | None = None
    logprobs: Logprobs | None = None
    # With a prompt's first new token.
    prompt_logprobs: list[Logprobs] | None = None


class StepCounts(Struct):
    """How a rank has run its steps since boot."""

    graph_replays: int = 0
    eager: int = 0
    # Of the eager ones, those that were passes of the direct lane.
    direct: int = 0
    early_exits: int = 0
    tokens: int = 0
    # Tokens that ran twice, because their request was preempted.
    recomputed_tokens: int = 0
    # Of the graph replays, those that stopped between pieces for hooks that no kernel serves.
    piecewise: int = 0
    # Tokens that did not run, because the direct lane took them from another prompt of their call.
    shared_tokens: int = 0
    # Over the tokens that ran, the lower blocks that they took from another prompt.
    shared_blocks: int = 0
    # With speculation: the drafts that ran, and those of them that the model would have chosen itself.
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Usage(Struct, frozen=True):
    """The prompts that vLLM's scheduler holds at one moment."""

    running: int
    waiting: int
    # A share, from 0 to 1.
    kv_cache: float


class TokenizerFiles(Struct, frozen=True):
    """The checkpoint's tokenizer as a zip archive; or None, and why there is none."""

    archive: bytes | None
    why_none: str


class WeightUpdate(Struct, frozen=True):
    """New values for whole weights, by name."""

    values: dict[str, Shaped[Tensor, "..."]]
    # Whether tied embeddings stay one matrix, which is then given under both names.
    tied: bool
    # Some of a job's writes are computed from weights. From now on, a job of another `weights_epoch` is refused.
    epoch: int

    def validate(self, info: ModelInfo) -> None:
        for name, value in self.values.items():
            weight = info.weights.get(name)
            if weight is None or not weight.writable or value.shape != weight.shape:
                raise ValueError(f"This model has no weight {name} of shape {tuple(value.shape)} that can be set.")
        if self.tied and info.tied_embeddings and (W_E in self.values) != (W_U in self.values):
            raise ValueError(f"{W_E} and {W_U} are tied, so they are set together.")


class SharedEdits(Struct, frozen=True):
    """How a server's weights differ from the checkpoint's, as an `EditLog` has it. Each change adds 1 to `epoch`."""

    epoch: int = 0
    edited: frozenset[str] = frozenset()
    uncentred: frozenset[str] = frozenset()
    added: dict[str, Float[Tensor, " d_model"]] = {}
    has_processed_edits: bool = False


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
        """Start a job, which the engine's side validates. With `blocking`, hooks run on the thread in `result`."""

    def weight(self, name: str) -> Shaped[Tensor, "..."] | None:
        """A whole weight, which may be the model's own memory. None for a bias that the model lacks."""

    def set_weights(self, update: WeightUpdate) -> None:
        """Wait for the jobs that were submitted, and write. Later jobs reuse nothing of earlier ones."""

    def reset_weights(self) -> None:
        """The same, back to the weights that were loaded, and to epoch 0."""

    def adapter_digest(self, location: str) -> str:
        """Of the files that a job which names this LoRA adapter would run now."""

    def load_processor(self) -> ProcessorMixin:
        """The checkpoint's own, which cuts images into tiles."""

    def encode_tiles(self, tiles: list[Tile], sites: list[str]) -> EncodedTiles:
        """Run the vision tower, and keep its values at `sites`. The result is on the model's device."""

    def is_in_hook(self) -> bool:
        """Whether a job is waiting for code that this thread runs."""

    def step_counts(self) -> StepCounts: ...

    def is_closed(self) -> bool: ...

    def close(self, wait: bool = True) -> None: ...


class SharedBackend(Backend, Protocol):
    """One whose weights other bridges edit too. A job's `weights_epoch` is that of its `SharedEdits`."""

    def edits_after(self, epoch: int) -> SharedEdits | None:
        """None while the weights are still those of this epoch."""

    def share_weights(self, update: WeightUpdate, edits: SharedEdits) -> None:
        """In place of `set_weights`, with what other bridges must know to compute the same."""

    def forget_weights(self) -> None:
        """Drop any that it keeps, since another bridge has changed them."""
