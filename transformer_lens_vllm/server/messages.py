"""What passes between a front end and the engine's process. Both are ours, so each trusts these."""

from typing import Any

from msgspec import Struct

from ..protocol.backend import TokenEvent, Usage
from ..protocol.spec import JobSpec
from ..transport.messages import Failure, Request


class Refusal(Struct):
    """An error, with the HTTP status that says so."""

    status: int
    failure: Failure


class Relayed(Struct):
    """It opens the connection that carries one request of a connected bridge."""

    user: str
    kind: str
    # Whether the client can answer questions, as it can over a WebSocket.
    answers: bool


class ServerStatus(Struct):
    """Whether the server takes requests, how many run or wait, and how busy its engine is."""

    is_up: bool
    n_open: int
    usage: Usage


class ReadStatus(Request[ServerStatus]):
    """For `/health` and `/metrics`. It goes the way of a bridge's requests."""


# The rest share one connection. A front end numbers its requests, and a request's choices count from 0.


class Samples(Struct):
    """A valid job of one prompt, to run once with each seed."""

    spec: JobSpec
    seeds: list[int | None]


class StartChoices(Struct, tag=True):
    """The request counts towards its key's limit until it is closed."""

    request: int
    user: str
    prompts: list[Samples]
    n_bytes: int


class CancelChoice(Struct, tag=True):
    """Its text has reached a stop string."""

    request: int
    choice: int


class CloseRequest(Struct, tag=True):
    """Its reply has ended, one way or another."""

    request: int


class Started(Struct, tag=True, array_like=True):
    """All of a request's jobs were submitted, unless it has a refusal."""

    request: int
    refusal: Refusal | None


class ChoiceNews(Struct, tag=True, array_like=True):
    """What a choice has made since its last news."""

    request: int
    choice: int
    # For each capture, the bytes that its tensors have gained. They reach at least as far as the events.
    rows: list[dict[str, Any]]
    events: list[TokenEvent]
    # If its job has failed.
    refusal: Refusal | None = None


Order = StartChoices | CancelChoice | CloseRequest
News = list[Started | ChoiceNews]
