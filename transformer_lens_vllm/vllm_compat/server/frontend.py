"""The parts of vLLM's API server that we serve, and their state."""

import importlib
import os
from argparse import Namespace
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from fastapi import Depends, FastAPI
from vllm.config import VllmConfig
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.openai.models import api_router as models
from vllm.entrypoints.openai.models.protocol import LoRAModulePath
from vllm.entrypoints.serve.exception_handling.register import init_exception_handler
from vllm.entrypoints.serve.instrumentator import basic, metrics
from vllm.entrypoints.serve.tokenize import api_router as tokenize
from vllm.renderers.chat_utils import load_chat_template
from vllm.utils.argparse_utils import FlexibleArgumentParser

from ..._utils.wrapping import wrap
from ...server.openai.choices import CURRENT
from ...server.openai.content import require_text
from ...server.settings import ServerSettings
from .client import LensEngineClient

_ARGUMENTS = "vllm.entrypoints.common.cli_args"
_EARLIER_ARGUMENTS = "vllm.entrypoints.launchers.cli_args"  # vllm<0.35


async def attach_frontend(app: FastAPI, client: LensEngineClient, settings: ServerSettings, names: list[str]) -> None:
    """Only these of vLLM's routes: the others take paths, or would generate without a preset's edits."""
    # Our --max-prompts takes the place of vLLM's own caps.
    os.environ.update(dict.fromkeys(("VLLM_MAX_COMPLETION_PROMPTS", "VLLM_MAX_N_SEQUENCES"), str(2**31)))
    app.state.args = arguments = _arguments(settings, names, client.vllm_config)
    app.state.served_template = load_chat_template(arguments.chat_template)
    app.include_router(basic.router)
    app.include_router(tokenize.router, dependencies=[Depends(require_text)])
    for module in (metrics, models):
        module.attach_router(app)
    init_exception_handler(app)
    await init_app_state(client, app.state, arguments, ("generate",))
    wrap(app.state.openai_serving_models, "model_name", _preset_or_model)


def _preset_or_model(model_name: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    """What a reply calls its model."""
    choices = CURRENT.get(None)
    if choices is not None and choices.preset is not None:
        return choices.preset
    return model_name(*args, **kwargs)


def _arguments(settings: ServerSettings, names: list[str], config: VllmConfig) -> Namespace:
    module = importlib.import_module(_EARLIER_ARGUMENTS if find_spec(_EARLIER_ARGUMENTS) else _ARGUMENTS)
    arguments = module.make_arg_parser(FlexibleArgumentParser()).parse_args([])
    vars(arguments).update(
        settings.frontend,
        model=settings.model_name,
        served_model_name=names,
        # The engine is told the folder later, so `/v1/models` shows no path.
        lora_modules=[LoRAModulePath(name, name) for name in settings.loras],
        structured_outputs_config=config.structured_outputs_config,
        reasoning_parser=config.structured_outputs_config.reasoning_parser,
    )
    module.validate_parsed_serve_args(arguments)
    return arguments
