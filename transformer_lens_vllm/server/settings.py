"""What a server is started with. The command's `--help` reads this, so it imports nothing heavy."""

import math
from dataclasses import dataclass, field, fields
from typing import Any


def _limit(default: float, what: str) -> Any:
    return field(default=default, metadata={"help": what})


@dataclass(frozen=True)
class ServerLimits:
    """The most that users may ask for. Each is a flag of `tl-vllm serve`."""

    max_body_bytes: int = _limit(2**30, "the most bytes in a request's body")
    max_prompts: int = _limit(2**16, "the most prompts in a request, counting each of its `n` samples")
    max_capture_bytes: int = _limit(2**35, "the most bytes of activations and logits that a request captures")
    max_pixels: int = _limit(2**26, "the most pixels in the images of a request, as sent and again as processed")
    max_upload_bytes: int = _limit(2**32, "the most bytes of readouts' weights that are kept for each key")
    max_waiting: int = _limit(1024, "the most requests of each key that run or wait at once")
    max_graphs: int = _limit(32, "the most autograd graphs that are kept for each key")
    graph_timeout: float = _limit(600.0, "the most seconds that an autograd graph is kept without a backward pass")
    hook_timeout: float = _limit(30.0, "the most seconds that one call of a client's Python hook takes")
    hook_budget: float = _limit(1.0, "the most seconds for which a bridge's Python hooks keep other users waiting")

    def __post_init__(self) -> None:
        for each in fields(self):
            if not 0 < getattr(self, each.name) < math.inf:
                raise ValueError(f"{flag_of(each.name)} must be a finite number above 0.")


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """All but the model, and where to listen."""

    model_name: str
    api_keys: list[str] = field(repr=False)
    limits: ServerLimits
    # Name -> where it is.
    loras: dict[str, str]
    presets: dict[str, str]
    saes: dict[str, str]
    allows_weight_edits: bool
    # How long requests may go on after SIGTERM.
    drain_seconds: float
    # "auto" for the checkpoint's sampling defaults, or "vllm" for none.
    generation_config: str
    # Options of `vllm serve` that concern its routes, under the names of its own arguments.
    frontend: dict[str, Any]


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")
