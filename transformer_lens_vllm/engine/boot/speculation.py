"""What of `speculative_config` is served."""

from typing import Any

from . import limits

_METHODS = ("ngram", "mtp", "eagle", "eagle3")
# These only decide what is drafted. Others change which drafts are accepted, or move rows on the device.
_KEYS = (
    *("method", "num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max"),
    *("model", "revision", "quantization", "draft_tensor_parallel_size"),
)


def check_speculation(settings: dict[str, Any], given: dict[str, Any]) -> None:
    """`settings` are the model's."""
    config = given["speculative_config"]
    if not isinstance(config, dict):
        raise TypeError(
            "`speculative_config` must be a dict, such as {'method': 'ngram', 'num_speculative_tokens': 3}."
        )
    method = config.get("method")
    if method not in _METHODS:
        raise NotImplementedError(
            f"The method {method!r} in `speculative_config` is not supported. Name one of {', '.join(_METHODS)}."
        )
    for key in config.keys() - _KEYS:
        raise NotImplementedError(f"`{key}` in `speculative_config` is not supported. It takes {', '.join(_KEYS)}.")
    obstacles = {
        "in a pipeline: only its last stage knows which drafts were accepted. Use tensor_parallel_size": (
            given.get("pipeline_parallel_size", 1) > 1
        ),
        "for a model with recurrent layers: the boot check cannot show that their states forget a rejected draft": (
            limits.is_recurrent(settings)
        ),
        "with `watermark_config`, which needs a rule of its own to accept drafts": given.get("watermark_config"),
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise NotImplementedError(f"`speculative_config` is not supported {obstacle}.")
