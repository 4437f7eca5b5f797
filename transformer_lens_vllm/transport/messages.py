"""The form of every exchange, and the requests that `tl-vllm serve` takes from a connected bridge.

A client sends a `Request`. It gets any amount of `News` and `Question`, and then `Done` or `Failure`.
"""

from typing import Annotated, Any, Generic, TypeVar, get_args

import torch
from msgspec import Meta, Struct
from torch import Tensor

from ..protocol.backend import JobResult, SharedEdits, StepCounts, TokenEvent, TokenizerFiles, WeightUpdate
from ..protocol.images import EncodedTiles, Tile
from ..protocol.model_info import ModelInfo
from ..protocol.serving import EarlyRows
from ..protocol.spec import JobSpec

# Raise the number with any change to these or to what they hold, since a field that one side lacks would be dropped.
PREFIX = "/lens/2"
READ_ONLY = "weight edits change a server's model for all its users, so it must be started with --allow-weight-edits"
# An error crosses as the first of these that it is.
_ERROR_KINDS = (
    NotImplementedError,
    MemoryError,
    torch.OutOfMemoryError,
    TimeoutError,
    PermissionError,
    ValueError,
    TypeError,
    IndexError,
)

Value = TypeVar("Value")


class Request(Struct, Generic[Value], tag=True):
    """A `Request[T]` is answered with a `T`. Its fields, in their order, are the arguments of its handler."""

    @classmethod
    def value_type(cls) -> Any:
        (base,) = vars(cls)["__orig_bases__"]
        return get_args(base)[0]


def path_of(kind: type[Request[Any]]) -> str:
    """Where a web server takes this kind of request."""
    return f"{PREFIX}/{kind.__name__}"


class Progress(Struct, tag=True):
    """How many of a job's prompts have finished."""

    n_finished: int


class Token(Struct, tag=True):
    """Of a generation that streams."""

    event: TokenEvent


class Question(Request[Any]):
    """A job waits for one of its callbacks. A rank asks this of its engine, and a server of a connected bridge."""

    # A bridge's connection has one job, so there it is 0.
    job: int
    callback: int
    # The callback's arguments: spans or tokens, and the rows that belong to them.
    places: Any
    rows: Tensor


class Done(Struct, tag=True):
    """The answer to a request."""

    value: Any


class Failure(Struct, tag=True):
    """In its place, if the request has failed. `kind` is the name of the exception's class."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        kinds = (each for each in _ERROR_KINDS if isinstance(error, each))
        kind = next(kinds, RuntimeError)
        return cls(kind.__name__, str(error).encode(errors="replace").decode())

    def exception(self) -> Exception:
        kinds = (each for each in _ERROR_KINDS if each.__name__ == self.kind)
        kind = next(kinds, RuntimeError)
        return kind(self.message)


News = Progress | Token | EarlyRows
Reply = News | Question | Done | Failure


class ServedModel(Struct, kw_only=True):
    """All that a client needs to make its bridge."""

    info: ModelInfo
    # As JSON.
    hf_config: str
    tokenizer: TokenizerFiles
    max_body_bytes: int
    max_waiting: int


class DescribeModel(Request[ServedModel]):
    """A bridge's first request."""


class RunJob(Request[JobResult]):
    """A readout whose weights have a key and no tensors names an upload. The result lacks any `EarlyRows`."""

    spec: JobSpec
    n_callbacks: Annotated[int, Meta(ge=0, le=2**20)]
    # The same for all of one bridge's jobs.
    bridge: Annotated[str, Meta(max_length=64)] = ""


class TakeBack(Request[Tensor]):
    """On the connection of a job with gradients, once it is over: from one callback's rows to the answer before."""

    cut: int
    gradient: Tensor | None
    # Whether a backward pass is waiting at this cut.
    resumes: bool


class ReadEdits(Request[SharedEdits | None]):
    """None while the weights are still those of this epoch."""

    epoch: int


class WriteWeights(Request[None]):
    """For all users, once the jobs that are running are over."""

    update: WeightUpdate
    edits: SharedEdits


class RestoreWeights(Request[None]):
    """The same, back to those that were loaded."""


class ReadWeight(Request[Tensor | None]):
    """A whole weight, or None for a bias that the model lacks."""

    name: str


class DigestAdapter(Request[str]):
    """Of the files of a LoRA adapter that the server was started with."""

    name: str


class ReadProcessor(Request[bytes]):
    """The files of the checkpoint's processor, as a zip archive."""


class EncodeTiles(Request[EncodedTiles]):
    """Run the vision tower, and keep its values at some sites."""

    tiles: list[Tile]
    sites: list[str]


class Upload(Request[str]):
    """Keep a readout's weights for later jobs. The answer is their key."""

    tensors: dict[str, Tensor]


class HasUpload(Request[bool]):
    """Whether the weights with this key are still kept."""

    key: str


class CountSteps(Request[StepCounts]):
    """Ranks answer this too."""
