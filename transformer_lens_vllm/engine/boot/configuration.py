"""vLLM's config for a checkpoint, with the overlays that its workers may choose from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec

from ...protocol.overlay import Overlay, OverlayError, known_overlays
from ...protocol.ranks import KEY, BootSettings
from ...vllm_compat.engine.core import make_config
from ...vllm_compat.names import VllmConfig
from . import options

_WRITE_AN_OVERLAY = "Draft an overlay with `tl-vllm new-overlay MODEL`, and pass it as `overlay=`."


@dataclass(frozen=True)
class Configuration:
    """What an engine boots from, and what its user must be told of that."""

    vllm: VllmConfig
    dtype_notice: str | None
    guesses_overlay: bool

    @classmethod
    def of(cls, name: str, given: dict[str, Any], chosen: Overlay | None) -> "Configuration":
        arguments, dtype_notice = options.engine_options(name, given)
        config = make_config(arguments, fit_context=given.get("max_model_len") in (None, -1))
        model = config.model_config
        if model.runner_type != "generate" or model.is_encoder_decoder:
            raise NotImplementedError(f"{model.model} is not a decoder-only model that generates text.")
        overlays = [chosen] if chosen else known_overlays()
        kinds = {model.hf_config.model_type, model.hf_text_config.model_type}
        known = [each for each in overlays if kinds & set(each.model_types) and each.applies_to(model.hf_text_config)]
        settings = BootSettings(
            overlays=known or overlays,
            in_process=options.executor(given) == "uni",
            size_kv_cache=options.sizes_own_kv_cache(given),
            piecewise_prompts=options.asks_for_piecewise(given),
            warms_samplers=options.asks_for_warm_up(given),
        )
        config.additional_config[KEY] = msgspec.to_builtins(settings)
        return cls(config, dtype_notice, guesses_overlay=not (chosen or known))

    @contextmanager
    def explaining_guesses(self) -> Iterator[None]:
        try:
            yield
        except OverlayError as error:
            if not self.guesses_overlay:
                raise
            kind = self.vllm.model_config.hf_config.model_type
            raise OverlayError(f"No overlay is known for {kind!r} models. {_WRITE_AN_OVERLAY}\n{error}") from None

    def notices(self, overlay: Overlay) -> list[str]:
        guess = (
            f"No overlay is known for this model. {overlay.name!r} fits its structure and "
            "passed the boot check; compare it with Hugging Face by `tl-vllm check-overlay MODEL`."
        )
        return list(filter(None, [self.dtype_notice, guess * self.guesses_overlay]))
