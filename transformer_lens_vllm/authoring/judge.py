"""Judging a family by Hugging Face's code, on a small random copy of one checkpoint.

A boot runs this in a process of its own. It reads a `Comparison`, and writes its `Verdict` to the named file.
"""

import sys
import warnings
from contextlib import suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import torch
from torch import nn
from transformers import CONFIG_MAPPING, AutoProcessor, PretrainedConfig, PreTrainedModel

from ..bridge import VLLMBridge
from ..engine.boot.comparison import Comparison, Verdict
from ..engine.boot.configuration import OverlayChoice
from ..engine.errors import summary
from ..protocol.hook_groups import GRADIENTS, group_of
from ..protocol.overlay import Overlay
from ..worker.inference.calls import record_calls
from ..worker.inference.streams import StructureError, block_calls, require_one_stream
from .check import GRADIENT, Row, compare, context_for
from .tiny import hub_options, load_config, random_model, small_configs
from .trace import find_blocks

_PROBE = torch.arange(8, 21)[None]


def boot_uncompared(
    checkpoint: str, overlay: Overlay | None = None, infers: bool = False, **options: Any
) -> VLLMBridge:
    """For callers that compare the model with Hugging Face themselves."""
    choice: Any = OverlayChoice(overlay, infers, compares=False)
    return VLLMBridge.from_pretrained(checkpoint, overlay=choice, **options)


def judge(comparison: Comparison) -> Verdict:
    hub = hub_options(comparison.options)
    kind = PretrainedConfig.get_config_dict(comparison.checkpoint, **hub)[0].get("model_type")
    has_reference = kind in CONFIG_MAPPING
    if not has_reference and not hub["trust_remote_code"]:
        return Verdict(obstacle=f"transformers has no code for {kind!r} models", has_reference=False)
    obstacles = []
    # Before any boot, since vLLM puts config classes of its own in the place of some.
    try:
        original = load_config(comparison.checkpoint, comparison.options)
    except Exception as error:
        return Verdict(obstacle=f"transformers cannot read its config ({summary(error)})", has_reference=False)
    for make_config in small_configs(original, hub["trust_remote_code"]):
        try:
            config = make_config()
            if config is None:
                continue
            model = random_model(config, attn_implementation="eager", trust_remote_code=hub["trust_remote_code"])
            _require_one_stream(model)
        except StructureError as error:
            return Verdict(refusal=str(error))
        except Exception as error:
            obstacles.append(f"transformers cannot run it ({summary(error)})")
            continue
        with TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            del model
            verdict = _judge_copy(folder, config, comparison)
        if verdict.obstacle is None:
            return verdict
        obstacles.append(verdict.obstacle)
    return Verdict(obstacle=obstacles[0], has_reference=has_reference)


def _require_one_stream(model: PreTrainedModel) -> None:
    blocks = find_blocks(model)
    linears = {module for module in blocks.modules() if isinstance(module, nn.Linear)}
    run = partial(model, input_ids=_PROBE, use_cache=False)
    first, second = (block_calls(record_calls(model, run, linears.__contains__, seed), blocks) for seed in (0, 1))
    d_model = model.config.get_text_config().hidden_size
    require_one_stream(first, second, lambda call: call.inputs[:1], _PROBE.numel(), d_model)


def _judge_copy(folder: str, config: PretrainedConfig, comparison: Comparison) -> Verdict:
    """Where vLLM's own code for the family fails, its Transformers backend may not."""
    options = {name: x for name, x in comparison.options.items() if name not in ("revision", "hf_overrides")}
    options |= {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": context_for(config)}
    if config.get_text_config() is not config:
        # The Transformers backend reads a wrapper's processor even for text.
        with suppress(OSError, ValueError):
            processor = AutoProcessor.from_pretrained(comparison.checkpoint, **hub_options(comparison.options))
            processor.save_pretrained(folder)
            options["skip_tokenizer_init"] = False
    implementations: list[dict[str, str]] = [{}]
    if options.get("model_impl", "auto") == "auto":
        implementations.append({"model_impl": "transformers"})
    failures = []
    for implementation in implementations:
        for changes in (implementation, implementation | {"dtype": "bfloat16"}):
            verdict = _attempt(folder, config, comparison.overlay, options, changes)
            if verdict.overlay:
                return verdict
            failures.append(verdict)
            if verdict.refusal:
                break
    return next((each for each in failures if each.refusal), failures[0])


def _attempt(
    folder: str, config: PretrainedConfig, given: Overlay | None, options: dict[str, Any], changes: dict[str, str]
) -> Verdict:
    try:
        with boot_uncompared(folder, given, infers=given is None, **options | changes) as bridge:
            overlay = bridge._context.info.overlay
            rows = compare(
                bridge, folder, config=deepcopy(config), trust_remote_code=options.get("trust_remote_code", False)
            )
    except StructureError as error:
        return Verdict(refusal=str(error))
    except Exception as error:
        return Verdict(obstacle=f"it fails on vLLM ({summary(error)})")
    # Whoever wrote an overlay answers for a hook that has no counterpart.
    failed = [row for row in rows if not row.passed and (given is None or row.error is not None)]
    groups = list(map(_withheld_for, failed))
    if None in groups:
        first = next((row for row in failed if row.error is not None), failed[0])
        return Verdict(refusal=f"On a small random copy, {_finding(first)}. So vLLM computes another function.")
    absent: dict[str, str] = {}
    for group, row in zip(filter(None, groups), failed, strict=True):
        absent.setdefault(group, _finding(row))
    return Verdict(overlay=msgspec.structs.replace(overlay, absent=absent | overlay.absent), options=changes)


def _withheld_for(row: Row) -> str | None:
    """What a model can do without, if this row fails."""
    return group_of(row.hook) or (GRADIENTS if row.name.startswith(GRADIENT) else None)


def _finding(row: Row) -> str:
    if row.error is None:
        return f"{row.name} has no counterpart in Hugging Face's code"
    return f"{row.name} differs from Hugging Face's, with a relative error of {row.error:.2g}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    asked = msgspec.json.decode(sys.stdin.buffer.read(), type=Comparison)
    Path(sys.argv[1]).write_bytes(msgspec.json.encode(judge(asked)))
