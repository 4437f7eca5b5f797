"""What an engine's ranks are booted with, and what they report."""

from msgspec import Struct

from .model_info import DirectSupport
from .overlay import Overlay
from .sites import SiteInfo

# The key in `additional_config` and in each request's `extra_args`.
KEY = "transformer_lens_vllm"
# The callbacks through which, in the direct lane, a pipeline stage hands the stream to the client and takes it back.
STAGE_OUTPUT = -1
STAGE_INPUT = -2
# The one through which a pass that has paused fetches its answer.
PAUSED_ANSWER = -3


class BootSettings(Struct):
    """What travels in `additional_config`."""

    # None, to have each rank work it out.
    overlay: Overlay | None
    in_process: bool
    size_kv_cache: bool
    # Whether prompts take piecewise graphs even where they could have whole ones.
    piecewise_prompts: bool
    # Whether the boot compiles the kernels of top-k, top-p and penalties, and not their first use.
    warms_samplers: bool


class WeightShard(Struct):
    """A rank's share of a weight. Ranks may split `axis`, whose whole size is `total`."""

    shape: tuple[int, ...]
    axis: int
    total: int | None
    writable: bool


class RankReport(Struct, kw_only=True):
    """A rank's description of its share of the model."""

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
    shards: dict[str, WeightShard]
    tied_embeddings: bool
    branch_scale: float
    logit_scale: float
    logit_cap: float | None
    direct: DirectSupport
    # The most tokens that a CUDA graph of prompts holds.
    prompt_graph_tokens: int


class AuditReport(Struct):
    """What the boot check's audit met on one rank."""

    # The shape of one token's value, each time that a site fired.
    fired: dict[str, list[tuple[int, ...]]] = {}
    # Site, what is wrong with it.
    mismatches: list[tuple[str, str]] = []
    # Site -> the size of the stream at each token. Tensor-parallel ranks must agree.
    stream_norms: dict[str, list[float]] = {}


class PeerError(Exception):
    """Work has ended for a reason that another rank or process reports."""
