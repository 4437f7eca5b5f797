"""vLLM's config for a checkpoint, and the overlay that its workers are to use."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from ...protocol.overlay import INFERRED, Overlay, overlay_for
from ...protocol.ranks import KEY, BootSettings
from ...vllm_compat.engine.core import make_config
from ...vllm_compat.names import VllmConfig
from . import limits, options
from .comparison import Verdict, verdict_on
from .config_keys import is_audited
from .stages import Stage


@dataclass(frozen=True)
class OverlayChoice:
    """What a boot is told of its overlay. Only the tools that themselves compare with Hugging Face set the flags."""

    given: Overlay | None = None
    # Whether to work one out, even for a family that has one.
    infers: bool = False
    compares: bool = True


@dataclass(frozen=True)
class Configuration:
    """What an engine boots from, and what its user must be told of that."""

    vllm: VllmConfig
    notices: list[str]
    # Whether a group of hooks that fails the boot check is withheld. Otherwise the boot fails.
    is_inferred: bool

    @classmethod
    def of(
        cls, name: str, given: dict[str, Any], choice: OverlayChoice, begin: Callable[[Stage], None]
    ) -> "Configuration":
        try:
            config, notices = _vllm_config(name, given)
        except (NotImplementedError, OSError):
            raise
        except Exception:
            if choice.compares:
                _refuse_for_its_structure(name, given)
            raise
        model = config.model_config
        kinds = (model.hf_config.model_type, model.hf_text_config.model_type)
        overlay = choice.given
        if overlay is None and not (choice.infers or limits.runs_sparse(model)):
            overlay = overlay_for(kinds, model.hf_text_config)
        if choice.compares and not (overlay and any(map(is_audited, kinds))):
            begin(Stage.COMPARISON)
            overlay, changes, more = _compared(name, given, overlay, kinds[0], is_users=choice.given is not None)
            if changes:
                config, notices = _vllm_config(name, given | changes)
            notices += more
        settings = BootSettings(
            overlay=overlay,
            in_process=options.executor(given) == "uni",
            size_kv_cache=options.sizes_own_kv_cache(given),
            piecewise_prompts=options.asks_for_piecewise(given),
            warms_samplers=options.asks_for_warm_up(given),
        )
        config.additional_config[KEY] = msgspec.to_builtins(settings)
        return cls(config, notices, is_inferred=overlay is None or overlay.name == INFERRED)


def _vllm_config(name: str, given: dict[str, Any]) -> tuple[VllmConfig, list[str]]:
    arguments, dtype_notice = options.engine_options(name, given)
    config = make_config(arguments, fit_context=given.get("max_model_len") in (None, -1))
    model = config.model_config
    if model.runner_type != "generate" or model.is_encoder_decoder:
        raise NotImplementedError(f"{model.model} is not a decoder-only model that generates text.")
    return config, [dtype_notice] if dtype_notice else []


def _refuse_for_its_structure(name: str, given: dict[str, Any]) -> None:
    """After vLLM has failed on the config. If we would refuse the model anyway, that is the cause to give."""
    checkpoint, _ = options.read_config(name, given)
    kind = limits.text_settings(checkpoint, None).get("model_type")
    if not is_audited(str(kind)):
        _raise_refusal(verdict_on(name, given, None), kind)


def _raise_refusal(verdict: Verdict, kind: object) -> None:
    if verdict.refusal:
        raise NotImplementedError(f"This {kind!r} model cannot be served. {verdict.refusal}")


def _compared(
    name: str, given: dict[str, Any], overlay: Overlay | None, kind: str, is_users: bool
) -> tuple[Overlay | None, dict[str, str], list[str]]:
    """The overlay that passed, the options that it needs, and notices."""
    verdict = verdict_on(name, given, overlay)
    _raise_refusal(verdict, kind)
    if verdict.obstacle and verdict.has_reference and not is_users:
        raise NotImplementedError(
            f"This {kind!r} model is served only once a small copy of it has matched Hugging Face's code, or with an "
            f"`overlay` that you pass. No copy could be compared, because {verdict.obstacle}."
        )
    if verdict.obstacle:
        return overlay, {}, [f"The values are vLLM's, and were not compared with Hugging Face's: {verdict.obstacle}."]
    changes = {key: value for key, value in verdict.options.items() if given.get(key) is None}
    notices = []
    if "dtype" in changes:
        notices.append(f"vLLM does not run this model in float32, so this bridge runs in {changes['dtype']}.")
    return verdict.overlay, changes, notices
