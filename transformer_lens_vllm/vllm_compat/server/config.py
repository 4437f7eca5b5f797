"""vLLM's config, on its way from a server's engine to its own front ends. No client's bytes come here."""

import copy
import pickle

import cloudpickle
from vllm.config import VllmConfig


def pack_config(engine_config: VllmConfig, n_ctx: int, generation_config: str) -> bytes:
    """As users must see it: without its spare position, and with sampling defaults."""
    config = copy.copy(engine_config)
    config.model_config = copy.copy(engine_config.model_config)
    config.model_config.max_model_len = n_ctx
    config.model_config.generation_config = generation_config
    # With a rank in this process, these hold its layers.
    config.compilation_config = copy.copy(engine_config.compilation_config)
    config.compilation_config.static_forward_context = {}
    config.quant_config = None
    return cloudpickle.dumps(config)


def unpack_config(packed: bytes) -> VllmConfig:
    return pickle.loads(packed)
