"""What a card can run, as pure functions of the card and the model. They follow vLLM's choice of kernels."""

from dataclasses import dataclass
from typing import Any

# A GPU's compute capability, or None for the CPU.
Card = tuple[int, int] | None

# The most shared memory that one block of threads may have, in KiB. Other cards have 227.
_SHARED_KIB = {(7, 0): 96, (7, 5): 64, (8, 0): 163, (8, 6): 99, (8, 7): 163, (8, 9): 99, (12, 0): 99, (12, 1): 99}
_FLOAT32_BACKENDS = ("TRITON_ATTN", "FLEX_ATTENTION")
_ALIASES = {"float": "float32", "half": "float16"}


@dataclass(frozen=True)
class Traits:
    """What decides a model's kernels."""

    head_sizes: frozenset[int]
    # What vLLM makes of "auto".
    own_dtype: str = "bfloat16"
    quantised: bool = False
    latent_attention: bool = False
    linear_attention: bool = False
    mamba: bool = False
    chunked_attention: bool = False
    # Hugging Face's own loop over experts, which asks the GPU which ones were chosen.
    plain_experts: bool = False
    # Why float16 would give wrong values.
    float16_fault: str | None = None


def common_card(visible: list[Card], chosen: list[int]) -> Card:
    """vLLM picks its kernels for the first GPU that the process sees, so the chosen ones must be of that kind."""
    for number in chosen:
        if number not in range(len(visible)):
            raise ValueError(f"`device_ids` names GPU {number!r}, and this process sees {len(visible)}.")
        if visible[number] != visible[0]:
            raise NotImplementedError(
                f"GPU {number} is of another generation than GPU 0, for which vLLM would pick its kernels. "
                "Choose it with CUDA_VISIBLE_DEVICES, in place of `device_ids`."
            )
    return visible[0]


def choose_dtype(card: Card, model: Traits, options: dict[str, Any]) -> tuple[str, str | None]:
    """The dtype, and a notice if a default had to give way. A dtype that was asked for and cannot run is refused."""
    asked = options.get("dtype")
    asked = model.own_dtype if asked == "auto" else _ALIASES.get(asked or "", asked)
    if asked is None and model.quantised and _obstacle(model.own_dtype, card, model, options) is None:
        return model.own_dtype, None
    obstacles = {dtype: _obstacle(dtype, card, model, options) for dtype in ("float32", "bfloat16", "float16")}
    best = next((dtype for dtype, obstacle in obstacles.items() if obstacle is None), None)
    if asked is not None and obstacles.get(asked) is None:
        return asked, None
    if best is None:
        reasons = "; ".join(dict.fromkeys(filter(None, obstacles.values())))
        raise NotImplementedError(f"No dtype runs this model on this card: {reasons}.")
    if asked is not None:
        raise NotImplementedError(f"{obstacles[asked]}. Pass dtype={best!r}.")
    notice = f"{obstacles['float32']}, so this bridge runs in {best}. Pass dtype={best!r} to silence this."
    return best, None if best == "float32" else notice


def graph_mode(model: Traits) -> str:
    """Where the attention backend cannot put prompts in graphs, vLLM keeps to decoding by itself."""
    if model.plain_experts or model.chunked_attention:
        return "NONE"
    # On Blackwell, latent attention claims to take prompts in graphs, and then fails to record them.
    return "FULL_DECODE_ONLY" if model.linear_attention or model.mamba or model.latent_attention else "FULL"


def _obstacle(dtype: str, card: Card, model: Traits, options: dict[str, Any]) -> str | None:
    if dtype == "float16":
        return model.float16_fault
    if dtype == "bfloat16":
        return "This card has no bfloat16" if card is not None and card < (8, 0) else None
    if model.linear_attention:
        return "vLLM's linear-attention kernels do not run in float32"
    if card is None:
        return None
    backend = options.get("attention_backend")
    backend = getattr(backend, "name", backend or "TRITON_ATTN").upper()
    if model.latent_attention:
        return "vLLM's latent-attention kernels for the GPU do not run in float32"
    if options.get("enable_lora"):
        return "vLLM's LoRA kernels for the GPU do not run in float32"
    if backend not in (*_FLOAT32_BACKENDS, "AUTO"):
        return f"The attention backend {backend} does not run in float32"
    for size in sorted(model.head_sizes) if backend != "FLEX_ATTENTION" else ():
        if _float32_attention_kib(card, size) > _SHARED_KIB.get(card, 227):
            return f"Heads of size {size} do not fit this card's shared memory in float32"
    return None


def _float32_attention_kib(card: tuple[int, int], head_size: int) -> float:
    """Triton's attention holds a tile of queries, one each of keys and values, and their scores."""
    n_queries, n_keys = (32, 128) if card[0] == 10 and head_size == 256 else (16, 32)
    padded = 1 << (head_size - 1).bit_length()
    return ((n_queries + 2 * n_keys) * padded + n_queries * n_keys) * 4 / 1024
