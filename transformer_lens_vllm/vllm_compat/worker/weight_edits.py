"""What vLLM keeps beside a weight, or shares between two, and so must follow when one is written to."""

import copy
from collections.abc import Callable
from typing import Any

from torch import nn
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from ..._utils.wrapping import wrap
from ...worker.layout import NamedModule
from .modules import without_lora


def repack(module: nn.Module) -> None:
    """The CPU build multiplies by a packed copy of the weight."""
    layer = without_lora(module)
    if getattr(layer, "cpu_linear", None) not in (None, nn.functional.linear):
        dispatch_cpu_unquantized_gemm(layer, remove_weight=False)


class Head:
    """The module that gives the sampler its logits. It may share the embedding's weight, or be the embedding."""

    def __init__(self, model: nn.Module, named: NamedModule) -> None:
        self._model = model
        self._named = named
        self._loaded = named.module
        self._is_redirected = False

    def is_tied(self) -> bool:
        """The last pipeline stage of a tied model holds an embedding too, so it can tell alone."""
        head = without_lora(self._loaded)
        others = (vars(each)["_parameters"].get("weight") for each in self._model.modules() if each is not head)
        shares = any(other is not None and other.data_ptr() == head.weight.data_ptr() for other in others)
        return shares or not isinstance(head, ParallelLMHead)

    def untie(self) -> None:
        """The head moves to a copy. CUDA graphs hold the embedding's address, and end before the logits."""
        own = copy.copy(without_lora(self._loaded))
        own._parameters = own._parameters | {"weight": nn.Parameter(own.weight.detach().clone(), requires_grad=False)}
        repack(own)
        self._named.module = own
        if not self._is_redirected:
            self._is_redirected = True
            for module in self._model.modules():
                if isinstance(without_lora(module), LogitsProcessor):
                    wrap(module, "forward", self._redirect)

    def retie(self) -> None:
        self._named.module = self._loaded

    def _redirect(self, original: Callable[..., Any], lm_head: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return original(lm_head if self._named.module is self._loaded else self._named.module, *args, **kwargs)
