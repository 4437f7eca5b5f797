"""What an SAE expects of its input: the activations that it was trained on, and whether it needs whole prompts."""

from typing import Any, NamedTuple

_STEPS = ("fold_ln", "center_writing_weights", "fold_value_biases", "refactor_factored_attn_matrices")


class Training(NamedTuple):
    """Only what the config states."""

    # Flags of compatibility mode, each on or off.
    steps: dict[str, bool]
    # The one head that it reads.
    head: int | None

    @classmethod
    def of(cls, sae: Any) -> "Training":
        metadata = getattr(getattr(sae, "cfg", None), "metadata", None)
        loading = getattr(metadata, "model_from_pretrained_kwargs", None) or {}
        steps = {flag: bool(loading[flag]) for flag in _STEPS if loading.get(flag) is not None}
        return cls(steps, getattr(metadata, "hook_head_index", None))


def reads_context(sae: Any) -> bool:
    """Whether a token's features depend on the tokens before it. By name, since SAELens may not be installed."""
    return any(kind.__name__ == "TemporalSAE" for kind in type(sae).__mro__)
