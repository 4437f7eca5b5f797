"""A backend that lets nothing through but bytes, in front of the real one."""

import copy
from typing import Any

import pytest
import torch

from transformer_lens_vllm import VLLMBridge
from transformer_lens_vllm.protocol.backend import JobResult, StepCounts, TokenEvent, WeightUpdate
from transformer_lens_vllm.protocol.model_info import ModelInfo
from transformer_lens_vllm.protocol.spec import JobSpec
from transformer_lens_vllm.transport import wire

from . import SERVERS, restored


def through_bytes(message, kind=Any):
    return wire.parse(b"".join(wire.pieces(message)), kind)


def _on(device, value):
    if isinstance(value, list | tuple):
        return [_on(device, each) for each in value]
    return value.to(device) if isinstance(value, torch.Tensor) else value


class EncodingBackend:
    def __init__(self, backend):
        self._backend = backend
        self.info = through_bytes(backend.info, ModelInfo)
        self.hf_config = copy.deepcopy(backend.hf_config)
        self.tokenizer, self.why_no_tokenizer = backend.tokenizer, backend.why_no_tokenizer
        self.is_closed, self.is_in_hook = backend.is_closed, backend.is_in_hook
        self.reset_weights = backend.reset_weights

    def submit(self, spec, callbacks=(), blocking=False):
        def encoded(callback):
            return lambda *args: self._carry(callback(*self._carry(args)))

        spec = through_bytes(spec, JobSpec)
        return EncodingHandle(self._backend.submit(spec, list(map(encoded, callbacks)), blocking), spec)

    def weight(self, name):
        return self._carry(self._backend.weight(name))

    def set_weights(self, update):
        self._backend.set_weights(through_bytes(update, WeightUpdate))

    def step_counts(self):
        return through_bytes(self._backend.step_counts(), StepCounts)

    def close(self, wait=True):
        """The engine is another bridge's."""

    def _carry(self, value):
        return _on(self.info.device, through_bytes(value))


class EncodingHandle:
    def __init__(self, handle, spec):
        self._handle, self._spec, self.cancel = handle, spec, handle.cancel

    def result(self, on_progress=None):
        return self._carry(self._handle.result(on_progress))

    def __await__(self):
        return self._carry((yield from self._handle.__await__()))

    async def events(self):
        async for event in self._handle.events():
            event = through_bytes(event, TokenEvent)
            for capture in (each for each in self._spec.captures if each.streamed):
                event.activations.update({site: event.activations[site].to(capture.device) for site in capture.sites})
            yield event

    def _carry(self, result):
        result = through_bytes(result, JobResult)
        for capture, tensors in zip(self._spec.captures, result.captures, strict=True):
            tensors.update({site: x.to(capture.device) for site, x in tensors.items()})
        return result


def through_the_wire(bridge):
    """Another bridge on the same engine."""
    if SERVERS:
        return VLLMBridge.connect(SERVERS["llama"])
    return VLLMBridge(EncodingBackend(bridge._context.backend))


@pytest.fixture(name="llama", params=["connected"] if SERVERS else ["local", "encoded"])
def llama_on_both_backends(request, _llama):
    """A module that imports this runs each of its tests of `llama` on both."""
    bridge = through_the_wire(_llama) if request.param == "encoded" else _llama
    with restored(bridge):
        yield bridge
