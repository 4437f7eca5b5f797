"""The types and functions of vLLM that the engine and the ranks use as they are."""

from vllm import __version__ as vllm_version
from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.sequence import IntermediateTensors
from vllm.utils.network_utils import get_ip

__all__ = [
    "EngineArgs",
    "IntermediateTensors",
    "LoRARequest",
    "ModelConfig",
    "VllmConfig",
    "current_platform",
    "envs",
    "get_ip",
    "get_pp_group",
    "get_tp_group",
    "set_forward_context",
    "vllm_version",
]
