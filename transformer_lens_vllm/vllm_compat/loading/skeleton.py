"""vLLM's module tree for a config, with no engine and with weights that are never filled."""

from torch import nn
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.network_utils import get_distributed_init_method, get_open_port
from vllm.utils.torch_utils import set_default_torch_dtype

from ..worker.experts import is_fused_experts
from .loader import careful_loading

# Subclasses come before their bases.
_ROLE_OF_CLASS = {
    ParallelLMHead: "unembed",
    VocabParallelEmbedding: "embed",
    linear.QKVParallelLinear: "qkv",
    linear.MergedColumnParallelLinear: "mlp_gate_in",
    linear.RowParallelLinear: "output",
    Attention: "core",
    MLAAttention: "core",
}


def empty_model(config: VllmConfig) -> nn.Module:
    """Its layers need process groups of one rank, which the caller must end."""
    with set_current_vllm_config(config), careful_loading(config):
        address = get_distributed_init_method("127.0.0.1", get_open_port())
        parallel_state.init_distributed_environment(1, 0, address, 0, backend="gloo")
        parallel_state.initialize_model_parallel(backend="gloo")
        with set_default_torch_dtype(config.model_config.dtype):
            return initialize_model(config)


def role_by_class(module: nn.Module) -> str | None:
    """An overlay's role, or "output" for a branch's last layer, or "core" for the attention kernel."""
    if is_fused_experts(module):
        return "experts"
    return next((role for kind, role in _ROLE_OF_CLASS.items() if isinstance(module, kind)), None)
