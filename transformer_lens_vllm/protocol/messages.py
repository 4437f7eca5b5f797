"""What passes between `tl-vllm serve` and a connected bridge, in the form of `wire.pieces`."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from .backend import JobResult, TokenEvent, TokenizerFiles
from .model_info import ModelInfo
from .spec import JobSpec

# Raise the number with any change to these or to what they hold, since a field that one side lacks would be dropped.
PREFIX = "/lens/2"
NO_GRADIENTS = "A server computes no gradients. Use from_pretrained, or run under torch.no_grad()."
READ_ONLY = "a server's weights are shared, so it takes no weight edits. Use `edits`, or from_pretrained"


class ServedModel(Struct, kw_only=True):
    """All that a client needs to make its bridge."""

    info: ModelInfo
    # As JSON.
    hf_config: str
    tokenizer: TokenizerFiles
    max_body_bytes: int
    max_waiting: int


class JobRequest(Struct):
    """A job. A readout whose weights have a key and no tensors names an upload."""

    spec: JobSpec
    n_callbacks: Annotated[int, Meta(ge=0, le=2**20)]


class Progress(Struct, tag=True):
    """How many of a job's prompts have finished."""

    n_finished: int


class Token(Struct, tag=True):
    """Of a generation that streams."""

    event: TokenEvent


class Question(Struct, tag=True):
    """The engine waits for the answer of one of the client's callbacks to these arguments."""

    callback: int
    arguments: tuple[Any, Any]


class Done(Struct, tag=True):
    """A job's last message."""

    result: JobResult


class Failure(Struct, tag=True):
    """The same, if it has failed. `kind` is the name of a built-in exception."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        kind = next((each for each in _KINDS if isinstance(error, each)), RuntimeError)
        return cls(kind.__name__, str(error).encode(errors="replace").decode())

    def exception(self) -> Exception:
        return next((each for each in _KINDS if each.__name__ == self.kind), RuntimeError)(self.message)


Reply = Progress | Token | Question | Done | Failure
_KINDS = (NotImplementedError, MemoryError, TimeoutError, PermissionError, ValueError, TypeError, IndexError)
