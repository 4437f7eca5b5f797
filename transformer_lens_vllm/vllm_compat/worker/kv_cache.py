"""The size of a rank's KV cache, where the user gives none."""

from typing import Any

import torch
from vllm.v1.kv_cache_interface import MambaSpec

from ..._utils.memory import host_bytes_free

# What it holds, memory allowing. The rest stays free for activations.
_TOKENS = {"cuda": 2**17, "cpu": 2**14}
_SHARE_OF_FREE_MEMORY = {"cuda": 0.5, "cpu": 0.25}


def default_kv_bytes(worker: Any) -> int:
    kind = worker.device.type
    if kind == "cuda":
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(worker.device)
    else:
        free = host_bytes_free()
    n_tokens = max(_TOKENS[kind], worker.vllm_config.model_config.max_model_len)
    return min(_bytes_for(worker, n_tokens), int(free * _SHARE_OF_FREE_MEMORY[kind]))


def _bytes_for(worker: Any, n_tokens: int) -> int:
    """Roughly what this rank's layers need to keep that many tokens."""
    if hasattr(worker.model_runner, "get_kv_cache_spec"):
        specs = list(worker.get_kv_cache_spec().values())
    else:
        specs = [layer.spec for layer in worker.get_kv_cache_layer_configs().values()]
    # However short it is, each running request holds a recurrent state and a block of that size in every other layer.
    n_states = worker.scheduler_config.max_num_seqs * any(isinstance(spec, MambaSpec) for spec in specs)
    return sum(spec.page_size_bytes * (max(n_tokens // spec.block_size, n_states) + 4) for spec in specs)
