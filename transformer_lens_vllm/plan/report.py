"""What a rank tells the client about itself and about a job."""

from msgspec import Struct

from .overlay import Overlay


class SiteInfo(Struct, frozen=True):
    """One token's value at a site. In scores and patterns, a key axis of the job's width follows `shape`."""

    path: str
    shape: tuple[int, ...]
    dtype: str
    writable: bool = True


class RankReport(Struct, kw_only=True):
    rank: int
    pp_rank: int
    tp_rank: int
    device: str
    overlay: Overlay
    sites: dict[str, SiteInfo]
    # Why this model lacks a hook that others have.
    absent: dict[str, str]
    norm_eps: dict[str, float]
    weights: list[str]
    branch_scale: float
    logit_scale: float
    logit_cap: float | None


class AuditReport(Struct):
    """What the boot check's probe met on one rank."""

    # The shape of one token's value, each time that a site fired.
    fired: dict[str, list[tuple[int, ...]]] = {}
    # Site, what is wrong with it.
    mismatches: list[tuple[str, str]] = []


class JobReport(Struct):
    error: str | None = None
    audit: AuditReport | None = None


class StepCounts(Struct):
    """How a rank has run its steps since boot."""

    graph_replays: int = 0
    eager: int = 0
    early_exits: int = 0
    tokens: int = 0
    # Tokens that ran twice, because their request was preempted.
    recomputed_tokens: int = 0
