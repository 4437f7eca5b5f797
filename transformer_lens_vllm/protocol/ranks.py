"""What an engine tells its ranks to do, and what they report."""

import numpy as np
from msgspec import Struct

from .model_info import DirectSupport, SiteInfo
from .ops import UNBOUNDED, CallbackOp, Positions, Write
from .overlay import Overlay
from .readouts import ReadoutOp
from .sites import has_key_axis

# The key in `additional_config` and in each request's `extra_args`.
KEY = "transformer_lens_vllm"
# Where logits processors run. It has one row per request, where every other site has one per token.
SAMPLER = "sampler"
# The callbacks through which, in the direct lane, a pipeline stage hands the stream to the client and takes it back.
STAGE_OUTPUT, STAGE_INPUT = -1, -2


class BootSettings(Struct):
    """What travels in `additional_config`."""

    overlays: list[Overlay]
    in_process: bool
    size_kv_cache: bool
    # Whether prompts take piecewise graphs even where they could have whole ones.
    piecewise_prompts: bool
    # Whether the boot compiles the kernels of top-k, top-p and penalties, and not their first use.
    warms_samplers: bool


class RankCapture(Struct):
    """Copy each prompt's `positions` at `sites` into consecutive rows of a buffer, from that prompt's `first_rows`."""

    sites: list[str]
    positions: list[Positions]
    first_rows: list[int]
    # Its weights have only their key here. The buffers are those of its parts.
    readout: ReadoutOp | None = None


class DirectPlan(Struct, kw_only=True):
    """What the direct lane needs beyond a plan. The fields are `JobSpec`'s."""

    prompts: list[list[int]]
    position_ids: list[list[int]] | None = None
    first_layer: int = 0
    gradients: bool = False
    recompute: bool | None = None
    # vLLM's id of each prompt's adapter, or 0.
    loras: list[int] = []
    # Whether to look for kernels that have no backward.
    watches_kernels: bool = False


class RankPlan(Struct, kw_only=True):
    """Everything that the workers do for one call. Its requests carry only the job's id and their prompt's index."""

    id: int = 0
    prompt_lengths: list[int]
    writes: dict[str, list[Write]] = {}
    captures: list[RankCapture] = []
    # Attention scores and patterns lay each prompt's keys out from its column, in rows of this width.
    columns: list[int] = []
    width: int = 0
    finite_mask: bool = True
    # Blocks from this one on need not run.
    depth: int | None = None
    # The boot check's reference: take no CUDA graph.
    eager: bool = False
    generates: bool = False
    # Whether a rank may record a CUDA graph for it, during which nobody in its process may wait for the whole device.
    may_record: bool = False
    # None for a job of the scheduler.
    direct: DirectPlan | None = None

    def sites(self) -> set[str]:
        return {*self.writes, *(site for capture in self.captures for site in capture.sites)} - {SAMPLER}

    def has_python_hooks(self) -> bool:
        writes = (write for site, at_site in self.writes.items() if site != SAMPLER for write in at_site)
        return any(isinstance(write, CallbackOp) for write in writes)

    def first_needed(self) -> list[int]:
        """For each prompt, the first position that must run even if the prefix cache holds it."""
        if self.has_python_hooks() or any(map(has_key_axis, self.sites())):
            return [0] * len(self.prompt_lengths)
        return self.first_captured()

    def first_captured(self) -> list[int]:
        starts = [[UNBOUNDED] * len(self.prompt_lengths)]
        for capture in self.captures:
            start_of = {each: each.start if each else UNBOUNDED for each in set(capture.positions)}
            starts.append(list(map(start_of.__getitem__, capture.positions)))
        return np.min(starts, axis=0).tolist()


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
