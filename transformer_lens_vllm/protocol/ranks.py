"""What an engine tells its ranks to do, and what they report."""

from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from .model_info import DirectSupport, SiteInfo
from .overlay import Overlay
from .sites import depth_of
from .spec import Capture, GenerationSpec, JobSpec, SamplerSpec

# The key in `additional_config` and in each request's `extra_args`.
KEY = "transformer_lens_vllm"
# The callbacks through which, in the direct lane, a pipeline stage hands the stream to the client and takes it back.
STAGE_OUTPUT = -1
STAGE_INPUT = -2


class BootSettings(Struct):
    """What travels in `additional_config`."""

    overlays: list[Overlay]
    in_process: bool
    size_kv_cache: bool
    # Whether prompts take piecewise graphs even where they could have whole ones.
    piecewise_prompts: bool
    # Whether the boot compiles the kernels of top-k, top-p and penalties, and not their first use.
    warms_samplers: bool


class RankPlan(Struct, kw_only=True):
    """A job's spec, with what the engine has decided for it. vLLM's requests carry only its id and a prompt's index."""

    spec: JobSpec
    # For each capture, the row of its buffers at which each prompt starts.
    first_rows: list[list[int]]
    id: int = 0
    # Blocks from this one on need not run.
    depth: int | None = None
    is_direct: bool = False
    # In the direct lane, vLLM's id of each prompt's adapter, or 0.
    lora_ids: list[int] = []
    # Whether a rank may record a CUDA graph for it, during which nobody in its process may wait for the whole device.
    may_record: bool = False
    # For the boot check: whether to take no CUDA graph, and whether to look for kernels that have no backward.
    eager: bool = False
    watches_kernels: bool = False

    @classmethod
    def of(cls, spec: JobSpec, n_layers: int, is_direct: bool = False) -> Self:
        return cls(
            spec=_for_ranks(spec, is_direct),
            first_rows=[capture.first_rows() for capture in spec.captures],
            depth=_depth(spec, n_layers),
            is_direct=is_direct,
        )


def _for_ranks(spec: JobSpec, is_direct: bool) -> JobSpec:
    """Without what the engine alone reads, since it may travel to every rank."""
    captures = [Capture(each.model_sites(), each.positions, None, readout=each.readout) for each in spec.captures]
    generation = None
    if spec.generation:
        generation = GenerationSpec(max_new_tokens=spec.n_new, sampler=SamplerSpec(), seeds=[])
    return replace(
        spec,
        # The scheduler brings the tokens of its jobs.
        prompts=spec.prompts if is_direct else [],
        # These go beside the plan, which a rank's last step still holds when the job is closed.
        tensors=[],
        captures=captures,
        generation=generation,
        loras={},
        centre_logits=False,
        early_exit=False,
    )


def _depth(spec: JobSpec, n_layers: int) -> int | None:
    if spec.generation or not spec.early_exit:
        return None
    deepest = 0
    for site in spec.hooked_sites() | spec.captured_sites():
        depth = depth_of(site, n_layers)
        if depth is None:
            return None
        deepest = max(deepest, depth)
    return deepest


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
