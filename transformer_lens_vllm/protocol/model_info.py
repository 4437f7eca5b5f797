"""What a backend says of its model, as plain data."""

from msgspec import Struct

from .images import VisionInfo
from .overlay import Overlay
from .readouts import ReadoutOp
from .sites import FINAL, SiteInfo, has_key_axis

W_E, W_U, B_U = "embed.W_E", "unembed.W_U", "unembed.b_U"
READOUT_BYTES = 4 * 2**30


class WeightInfo(Struct, frozen=True):
    """A whole weight, in TransformerLens' layout."""

    shape: tuple[int, ...]
    writable: bool


class Limits(Struct, frozen=True):
    """The most that a prompt, a step and a call can hold."""

    n_ctx: int
    step_tokens: int
    step_prompts: int
    # Of one prompt, in a generation.
    samples: int
    # Of the readouts' weights that a rank keeps.
    readout_bytes: int = READOUT_BYTES
    # Of one prompt, in a step.
    drafts: int = 0


class CheckpointIdentity(Struct, frozen=True):
    """A checkpoint as a harvest's manifest names it."""

    model: str
    revision: str | None
    digests: dict[str, str]


class Provenance(Struct, frozen=True):
    """What, beside its name, identifies the model that was loaded."""

    revision: str | None
    # The engine's options that change activations, as text.
    options: dict[str, str]
    # Whether the config was changed in a way that `options` cannot show.
    has_own_config: bool
    booted_ns: int
    # From a server, whose files its clients cannot read.
    checkpoint: CheckpointIdentity | None = None


class DirectSupport(Struct):
    """What keeps a model from the direct lane, or from gradients in it."""

    why_not: str | None = None
    why_no_gradients: str | None = None
    # Whether the lane runs a layer in plain torch that has a far faster kernel.
    is_slower: bool = False
    # Whether a prompt may take from another the blocks below a layer, and the positions before one.
    shares_layers: bool = False
    shares_positions: bool = False
    # Of one token's keys and values on one rank, in the layer where they are largest.
    key_bytes: int = 0
    # Whether some layer's attention holds all its scores at once.
    forms_scores: bool = False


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
    # In the model's order, without the biases that it lacks and without quantised weights that cannot be read.
    weights: dict[str, WeightInfo]
    tied_embeddings: bool
    branch_scale: float
    logit_scale: float
    logit_cap: float | None
    # All that the model's configs name.
    eos_tokens: list[int]
    limits: Limits
    provenance: Provenance
    ranks: list[RankInfo]
    # Where no weight can be edited.
    why_read_only: str | None = None
    # Where the family takes images.
    vision: VisionInfo | None = None
    # Whether a server runs it, so that the unembedding would have to be fetched.
    is_served: bool = False
    # Whether others may edit the weights too. The backend is then a `SharedBackend`.
    shares_edits: bool = False

    def vocabulary_weights(self) -> tuple[str, ...]:
        """Those whose memory the unembedding reads."""
        return (W_U, B_U, W_E) if self.tied_embeddings else (W_U, B_U)

    def why_no_readout(self, site: str, readout: ReadoutOp) -> str | None:
        if site not in self.sites or has_key_axis(site) or "float" not in self.sites[site].dtype:
            return f"{site} is not one vector of the model's for each token, so no readout can read it"
        shape = self.sites[site].shape
        if not readout.fits(shape):
            return f"it reads vectors of width {readout.d_in}, and {site} has the shape {shape} at each token"
        if readout.weights and readout.weights.nbytes > self.limits.readout_bytes:
            return (
                f"its weights take {readout.weights.nbytes} bytes, and the engine keeps {self.limits.readout_bytes} "
                "for readouts. Raise `max_readout_bytes` in from_pretrained, or use half precision"
            )
        if readout.kind != "top_tokens":
            return None
        if site == FINAL or site.startswith("ln_final."):
            return f"the logit lens applies the final norm, and {site} has been through it. Read the residual stream"
        unembedding = self.weights.get(W_U)
        if "ln_final" not in self.norm_eps or not unembedding or unembedding.shape != (readout.d_in, readout.d_out):
            return "the logit lens needs a final norm that a readable unembedding follows directly"
        return None
