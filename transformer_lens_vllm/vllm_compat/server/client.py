"""What vLLM's routes take for their engine. It turns each of their prompts into jobs of ours."""

import copy
import inspect
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import torch
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.outputs import RequestOutput
from vllm.renderers import renderer_from_config
from vllm.renderers.inputs.preprocess import extract_prompt_components
from vllm.utils.async_utils import merge_async_iterators
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.output_processor import OutputProcessor, OutputProcessorOutput
from vllm.v1.engine.parallel_sampling import ParentRequest
from vllm.v1.outputs import LogprobsLists, LogprobsTensors

from ...lens.generation.sampling import Sampling, SamplingArguments
from ...protocol.backend import Logprobs, TokenEvent
from ...protocol.model_info import ModelInfo
from ...server.errors import RequestError, refusing_bad_input
from ...server.openai.choices import CURRENT, CheckedPrompt, Choices

# These concern only the text, which vLLM's output processor makes.
_OF_TEXT = """
    detokenize skip_special_tokens spaces_between_special_tokens include_stop_str_in_output output_kind
    stream_interval skip_clone stop
""".split()
# vllm<0.35
_STATS_ARGUMENT = "log_stats" if "log_stats" in inspect.signature(OutputProcessor).parameters else "collect_stats"


class LensEngineClient:
    """As much of vLLM's `EngineClient` as the routes that we serve use."""

    def __init__(self, info: ModelInfo, config: VllmConfig) -> None:
        self.vllm_config = config
        self.model_config = config.model_config
        self.renderer = renderer_from_config(config)
        self.input_processor = InputProcessor(config, self.renderer)
        self._info = info
        self._defaults = SamplingParams()

    # A dead engine refuses each job, with its cause.
    errored = False

    def check_admission(self, *args: Any, **kwargs: Any) -> None:
        """The engine's process admits the request."""

    async def is_tracing_enabled(self) -> bool:
        return False

    async def add_lora(self, lora: object) -> bool:
        """The engine loads an adapter with the first job that names it."""
        return True

    def generate(
        self, prompt: dict[str, Any], params: SamplingParams, request_id: str, lora_request: Any = None, **options: Any
    ) -> AsyncIterator[RequestOutput]:
        choices = CURRENT.get()
        images = choices.images
        if images is not None:
            prompt = prompt | {"prompt_token_ids": images.tokens}
            if images.fills_context:
                params.max_tokens = min(params.max_tokens, self._info.limits.n_ctx - len(images.tokens))
        try:
            if prompt["type"] != "token":
                raise RequestError("This server takes text and token ids, and no images, audio or embeddings.")
            with refusing_bad_input():
                sampling = self._sampling(params, options)
        except RequestError as error:
            choices.fail(error)
            raise
        # The engine does this too, on parameters of its own. Here it refuses a request before the reply has begun.
        request = self.input_processor.process_inputs(request_id, prompt, params, supported_tasks=("generate",))
        self.input_processor.assign_request_id(request)
        checked = request.sampling_params
        # By now it has the checkpoint's own stop tokens.
        stops = frozenset({*checked.stop_token_ids, checked.eos_token_id} - {None})
        lora = lora_request and lora_request.lora_name
        sampling = replace(sampling, stop_tokens=stops)
        indices = choices.add(CheckedPrompt(request.prompt_token_ids, sampling, lora, request.cache_salt))
        processor = OutputProcessor(self.renderer.tokenizer, **{_STATS_ARGUMENT: False})
        text = extract_prompt_components(self.model_config, prompt)[0]
        parent = ParentRequest(request) if len(indices) > 1 else None
        streams = []
        for number, index in enumerate(indices):
            own = copy.copy(request)
            if parent:
                own.request_id, own.sampling_params = parent.get_child_info(number)
            processor.add_request(own, text, parent, number)
            streams.append(_outputs(choices, index, own, processor))
        return _merged(streams) if parent else streams[0]

    def _sampling(self, params: SamplingParams, options: dict[str, Any]) -> Sampling:
        of_tokens = copy.copy(params)
        for name in _OF_TEXT:
            setattr(of_tokens, name, getattr(self._defaults, name))
        # /v1/responses gives an empty one.
        of_tokens.extra_args = of_tokens.extra_args or None
        sampling = Sampling.of(SamplingArguments(), of_tokens, self._info)
        grammar = sampling.sampler.structured_outputs
        if not grammar:
            return sampling
        reasoning = {name: options.get(name) for name in ("reasoning_ended", "reasoning_parser_kwargs")}
        grammar = msgspec.structs.replace(grammar, **reasoning)
        return replace(sampling, sampler=msgspec.structs.replace(sampling.sampler, structured_outputs=grammar))


async def _merged(streams: list[AsyncIterator[RequestOutput]]) -> AsyncIterator[RequestOutput]:
    async for _, output in merge_async_iterators(*streams):
        yield output


async def _outputs(
    choices: Choices, index: int, request: EngineCoreRequest, texts: OutputProcessor
) -> AsyncIterator[RequestOutput]:
    # Stop strings are found in the text, so the engine knows nothing of them, and tokens after one must not count.
    async for events in choices.events(index, one_by_one=bool(request.sampling_params.stop)):
        core_output = _core_output(events, request)
        processed = _process(texts, core_output, [each.logprobs for each in events if each.logprobs])
        is_last = events[-1].is_last or bool(processed.reqs_to_abort)
        if is_last:
            is_cut = core_output.finish_reason == FinishReason.LENGTH and not core_output.stop_reason
            choices.finish(index, "length" if is_cut else "stop", is_running=not events[-1].is_last)
        for output in processed.request_outputs:
            for completion in output.outputs:
                if completion.stop_reason == "stop_when":
                    completion.finish_reason = "stop"
            yield output
        if is_last:
            return


def _process(texts: OutputProcessor, output: EngineCoreOutput, logprobs: list[Logprobs]) -> OutputProcessorOutput:
    if not logprobs:
        return texts.process_outputs([output])
    rows = LogprobsLists(*_arrays(logprobs))
    if hasattr(output, "new_logprobs"):  # vllm<0.36
        output.new_logprobs = rows  # vllm<0.36
        return texts.process_outputs([output])
    packed = rows._replace(cu_num_generated_tokens=[0])
    return texts.process_outputs([output], packed_logprobs=packed)  # vllm>=0.36


def _core_output(events: list[TokenEvent], request: EngineCoreRequest) -> EngineCoreOutput:
    output = EngineCoreOutput(request.request_id, [each.token for each in events])
    params = request.sampling_params
    of_prompt = events[0].prompt_logprobs
    if of_prompt:
        output.new_prompt_logprobs_tensors = LogprobsTensors(*map(torch.from_numpy, _arrays(of_prompt)))
    event = events[-1]
    if event.stop_reason == "stop_when":
        # With STOP, vLLM would take the last token for an end marker, and leave its text out.
        output.finish_reason = FinishReason.LENGTH
        output.stop_reason = event.stop_reason
    elif event.stop_reason == "stop_token":
        output.finish_reason = FinishReason.STOP
        output.stop_reason = None if event.token == params.eos_token_id else event.token
    elif event.is_last:
        output.finish_reason = FinishReason.LENGTH
    return output


def _arrays(rows: list[Logprobs]) -> list[np.ndarray]:
    return [np.array(column) for column in zip(*map(msgspec.structs.astuple, rows), strict=True)]
