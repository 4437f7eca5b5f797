"""What a backend says of its model, as plain data."""

from msgspec import Struct

from .overlay import Overlay
from .sites import has_key_axis


class SiteInfo(Struct, frozen=True):
    """One token's value at a site. In scores and patterns, a key axis of the job's width follows `shape`."""

    path: str
    shape: tuple[int, ...]
    dtype: str
    writable: bool = True

    def token_shape(self, site: str, n_keys: int) -> tuple[int, ...]:
        return (*self.shape, n_keys) if has_key_axis(site) else self.shape


class Limits(Struct, frozen=True):
    """The most that a prompt, a step and a call can hold."""

    n_ctx: int
    step_tokens: int
    step_prompts: int
    # Of one prompt, in a generation.
    samples: int


class Provenance(Struct, frozen=True):
    """What, beside its name, identifies the model that was loaded."""

    revision: str | None
    # The engine's options that change activations, as text.
    options: dict[str, str]
    # Whether the config was changed in a way that `options` cannot show.
    has_own_config: bool
    booted_ns: int


class RankInfo(Struct, frozen=True):
    """A rank's place, and the sites that fired on it in the boot check."""

    pp_rank: int
    tp_rank: int
    sites: frozenset[str]


class ModelInfo(Struct, frozen=True, kw_only=True):
    """The whole model: its shapes, sites, weights and limits."""

    name: str
    architecture: str
    dtype: str
    # Where results and weights arrive by default.
    device: str
    n_layers: int
    d_model: int
    d_vocab: int
    overlay: Overlay
    # In the model's order.
    sites: dict[str, SiteInfo]
    # Why this model lacks a hook that others have.
    absent: dict[str, str]
    norm_eps: dict[str, float]
    ranks_of_weight: dict[str, list[int]]
    branch_scale: float
    logit_scale: float
    logit_cap: float | None
    # All that the model's configs name.
    eos_tokens: list[int]
    limits: Limits
    provenance: Provenance
    ranks: list[RankInfo]
