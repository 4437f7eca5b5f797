"""The requests between an engine and its ranks. Ranks trust them, so `tl-vllm serve` has a handler for none."""

from typing import Any

from torch import Tensor

from .._utils.pages import SharedHandle
from ..protocol.ranks import AuditReport, RankReport
from ..protocol.spec import RankPlan
from .messages import Request

# At boot.


class DescribeRank(Request[RankReport]):
    """Its share of the model."""


class CanShare(Request[bool]):
    """Whether the rank finds the secret in the engine's memory, which it does not from another host."""

    pages: SharedHandle
    secret: bytes


class BeginAudit(Request[None]):
    """The next job is the boot check's."""


class EndAudit(Request[AuditReport]):
    """What that job met."""


# The life of a job.


class MakeRoomForReadouts(Request[list[str]]):
    """The answer has the keys of the weights that the rank lacks."""

    # Key -> bytes.
    sizes: dict[str, int]
    limit: int


class AddReadout(Request[None]):
    """Keep a readout's weights."""

    key: str
    tensors: dict[str, Tensor]


class OpenJob(Request[bool]):
    """Before a job's first step. The answer is whether its rows must be drained."""

    plan: RankPlan
    tensors: list[Tensor]
    # For each capture, site -> its buffer: a tensor, or for another process a `SharedTensor`. None if out of reach.
    buffers: list[dict[str, Any]] | None


class MarkSteps(Request[None]):
    """Note the steps so far, so that a flush need not wait for the next one. With `sends`, their rows set off."""

    sends: bool


class FlushJobs(Request[dict[int, str]]):
    """Wait for these jobs' rows. The answer is what has gone wrong with any of them so far."""

    jobs: list[int]
    to_mark: bool


class DrainRows(Request[list[tuple[int, int, str, Tensor, Tensor]]]):
    """Rows that the rank could not write itself: the job, capture and site, the buffer's rows, and their values."""


class CloseJob(Request[str | None]):
    """After a job's last step. The answer is what went wrong with it."""

    job: int


class ForgetPages(Request[None]):
    """The engine will not use these shared pages again."""

    inodes: list[int]


# Backward passes.


class SendGradient(Request[None]):
    """Start to take a gradient through the model, from one hook to the one before."""

    job: int
    cut: int
    gradient: Tensor | None
    resumes: bool


class TakeGradient(Request[Tensor | None]):
    """Wait until it has arrived there."""

    job: int


class ReleaseAutogradGraph(Request[None]):
    """No backward pass can reach this job any more."""

    job: int


# Weights.


class ReadShard(Request[tuple[Tensor | None, int, int | None]]):
    """The rank's share of a weight, the axis that ranks may split, and that axis' whole size."""

    name: str


class WriteShard(Request[None]):
    """Set the rank's share of a weight."""

    name: str
    shard: Tensor
    tied: bool


class ResetWeights(Request[None]):
    """Back to those that were loaded."""


# From a rank to its engine, as is a `Question`.


class FailJob(Request[None]):
    """One job cannot go on, and the others can."""

    job: int
    error: str


class ReportCrash(Request[None]):
    """A step has failed, and the rank's process is about to end."""

    cause: str
