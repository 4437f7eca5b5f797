"""vLLM's config, engine core and scheduler."""

import gc
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from transformers import PretrainedConfig
from vllm.config import ModelConfig, VllmConfig
from vllm.config import model as model_module
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.transformers_utils.config import MistralConfigParser
from vllm.usage.usage_lib import UsageContext
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core_client import InprocClient
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.executor.abstract import Executor

from ..._utils.wrapping import replaced, wrap
from ...engine.boot.stages import Stage
from ...engine.scheduling.request import Request
from ...engine.scheduling.salts import Salt
from ...protocol.backend import Usage
from ...protocol.ranks import KEY
from .block_hashes import salt_later_blocks
from .drafts import choose_drafts, sparing_numba
from .sampling import RequestStep, request_steps, sampling_params

# Longer than vLLM takes to go from asking a worker to end to killing it.
_KILL_SECONDS = 15
_ROOM_FOR_LORAS = 2**30


def _inspecting_here() -> AbstractContextManager[None]:
    """vLLM inspects a model's class in a fresh interpreter, in case this process forks later. We never do."""
    return replaced(registry, "_run_in_subprocess", lambda function: function())


def has_own_code(architecture: str) -> bool:
    """Whether vLLM runs this architecture without the Transformers backend."""
    return architecture in registry._VLLM_MODELS and architecture not in registry._TRANSFORMERS_SUPPORTED_MODELS


def make_model_config(options: dict[str, Any]) -> ModelConfig:
    with _inspecting_here():
        return EngineArgs(**options).create_model_config()


def mistral_config(source: str, **hub: Any) -> PretrainedConfig:
    """From a `params.json`."""
    return MistralConfigParser().parse(source, trust_remote_code=False, **hub)[1]


def allows_float16(model_config: ModelConfig) -> bool:
    return model_module._is_valid_dtype(model_config.hf_config.model_type, torch.float16)


def make_config(options: dict[str, Any], fit_context: bool) -> VllmConfig:
    with _inspecting_here():
        config = EngineArgs(**options).create_engine_config(UsageContext.LLM_CLASS)
    # vLLM wants room for one sampled token after the prompt. That position never runs.
    config.model_config.max_model_len += 1
    if config.lora_config is not None:
        # So vLLM drops no adapter. It would read it again inside a step, from files that may have changed.
        config.lora_config.max_cpu_loras += _ROOM_FOR_LORAS
    if fit_context:
        config.model_config.original_max_model_len = -1
    return config


@dataclass(frozen=True)
class Load:
    """What some requests ask of the engine at once, or the most that it can give."""

    requests: int = 0
    step_tokens: int = 0
    kv_blocks: int = 0


class Core:
    """vLLM's engine, with its scheduler in this process."""

    def __init__(self, config: VllmConfig) -> None:
        self.config = config
        # The most that a request gets in a step.
        self.n_drafts: int = config.num_speculative_tokens
        self._executor: Any = None
        self._engine: LLMEngine = None
        self._reply_queues: list[Any] = []

    def start(self, begin: Callable[[Stage], None]) -> None:
        core = self

        class Remembered(Executor.get_class(self.config)):  # type: ignore[misc]
            """Known to us from its first moment, so that a failed boot can end its workers."""

            def __init__(self, *args: Any, **kwargs: Any) -> None:
                core._executor = self
                begin(Stage.WEIGHTS)
                super().__init__(*args, **kwargs)
                begin(Stage.CACHE)

            def initialize_from_config(self, *args: Any, **kwargs: Any) -> Any:
                begin(Stage.WARM_UP)
                return super().initialize_from_config(*args, **kwargs)

        with sparing_numba():
            self._engine = LLMEngine(self.config, Remembered, log_stats=False, usage_context=UsageContext.LLM_CLASS)
        self._client: InprocClient = self._engine.engine_core
        self._core = self._client.engine_core
        self._scheduler: Scheduler = self._core.scheduler
        self._limit_prefix_hits()
        if self.n_drafts:
            choose_drafts(self._scheduler)
        self._caches_states = self._scheduler.need_mamba_block_aligned_split
        if self._caches_states:
            wrap(self._scheduler, "_mamba_block_aligned_split", _split_only_for_reuse)
        has_runner_v2 = getattr(self.config, "use_v2_model_runner", True)  # vllm<0.35
        if current_platform.is_cpu() and not has_runner_v2:
            self._clear_new_blocks()
        if self.config.parallel_config.pipeline_parallel_size > 1 and has_runner_v2:
            self._stagger_decoding()
        self._pipeline_cap = getattr(self._scheduler, "pp_microbatch_cap", None)
        if self.config.parallel_config.distributed_executor_backend != "uni":
            wrap(self._executor, "collective_rpc", _without_timeout)
            queues = getattr(self._executor, "response_mqs", ())
            self._reply_queues = [each.buffer.shared_memory for each in queues if each.buffer is not None]

    def _limit_prefix_hits(self) -> None:
        """Let each request reuse cached blocks only up to the first position that it needs."""
        manager = self._scheduler.kv_cache_manager

        def get_computed_blocks(original: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
            needed = request.sampling_params.extra_args[KEY][2]
            find = manager.coordinator.find_longest_cache_hit

            def find_shorter(hashes: Any, longest: int, *args: Any, **kwargs: Any) -> Any:
                return find(hashes, min(longest, needed), *args, **kwargs)

            with replaced(manager.coordinator, "find_longest_cache_hit", find_shorter):
                return original(request, *args, **kwargs)

        wrap(manager, "get_computed_blocks", get_computed_blocks)

    def _clear_new_blocks(self) -> None:
        """The CPU's kernel multiplies a block's unused places by zero, so one request's NaN would reach the next."""
        if not self._scheduler.needs_kv_cache_zeroing:
            self._scheduler.needs_kv_cache_zeroing = True
            for manager in self._scheduler.kv_cache_manager.coordinator.single_type_managers:
                manager._record_new_block_ids = True

    def _stagger_decoding(self) -> None:
        """On runner V2 a token reaches the first stage as many steps later as there are stages.

        Only the async scheduler waits for that. The other relies on a full pipeline, which we may hold empty.
        """
        scheduler = self._scheduler
        n_stages = self.config.parallel_config.pipeline_parallel_size

        def update(original: Callable[..., None], output: Any) -> None:
            original(output)
            for request in map(scheduler.requests.get, output.num_scheduled_tokens):
                if not request.is_prefill_chunk:
                    request.next_decode_eligible_step = scheduler.current_step + n_stages

        if not self.config.scheduler_config.async_scheduling:
            wrap(scheduler, "_update_after_schedule", update)

    def ask_workers(self, method: str, *args: Any) -> list[Any]:
        return self._executor.collective_rpc(method, args=args)

    def add(
        self, name: str, request: Request, job: int, prompt: int, first_needed: int, salt: Salt, lockstep: bool
    ) -> None:
        if self._caches_states and not first_needed:
            # Its prompt is not cut where vLLM takes a recurrent state to lie, so nobody may reuse its blocks.
            salt = Salt(secrets.token_hex(16), {})
        prompt_input = {"type": "token", "prompt_token_ids": request.prompt.tokens, "cache_salt": salt.first}
        try:
            params = sampling_params(request, first_needed, {KEY: (job, prompt, first_needed)})
            checked = self._engine.input_processor.process_inputs(
                name, prompt_input, params, supported_tasks=("generate",), lora_request=request.lora
            )
        except VLLMValidationError as error:
            raise ValueError(str(error)) from None
        grammar = request.generation.sampler.structured_outputs
        if grammar:
            checked.reasoning_ended = grammar.reasoning_ended
            checked.reasoning_parser_kwargs = grammar.reasoning_parser_kwargs
            # A request that waited for its grammar would fall behind its batch.
            self._core.structured_output_manager._use_async_grammar_compilation = not lockstep
        # Straight to the core. vLLM's output processor makes text and result objects, which would slow every step.
        scheduled, wave = self._core.preprocess_add_request(checked)
        if salt.later and self._core.request_block_hasher is not None:
            salt_later_blocks(scheduled, salt.later, self._scheduler.hash_block_size)
        scheduled.lens_drafts = request.drafts
        self._core.add_request(scheduled, wave)

    def load_lora(self, lora: LoRARequest) -> None:
        self._engine.add_lora(lora)

    def unload_lora(self, number: int) -> None:
        self._engine.remove_lora(number)

    def most_loras(self) -> int:
        """The user's `max_cpu_loras`."""
        return self._engine.vllm_config.lora_config.max_cpu_loras - _ROOM_FOR_LORAS

    def abort(self, request_ids: list[str]) -> None:
        self._client.abort_requests(request_ids)

    def step(self, one_at_a_time: bool) -> list[RequestStep]:
        """With `one_at_a_time`, no step is scheduled before the last one's tokens are known, and none is split."""
        scheduler = self._scheduler
        if hasattr(scheduler, "pp_microbatch_cap"):
            scheduler.pp_microbatch_cap = None if one_at_a_time else self._pipeline_cap
        question = "should_schedule" if hasattr(scheduler, "should_schedule") else "has_requests"
        with replaced(scheduler, question, lambda: False) if one_at_a_time and self.is_busy() else nullcontext():
            return request_steps(self._client.get_output())

    def is_busy(self) -> bool:
        """Whether a step has been sent to the workers and has not come back."""
        return bool(self._core.batch_queue)

    def has_lost_a_worker(self) -> bool:
        return getattr(self._executor, "is_failed", False)

    def is_in_flight(self, request_ids: set[str]) -> bool:
        steps = self._core.batch_queue or ()
        return any(not request_ids.isdisjoint(step[1].num_scheduled_tokens) for step in steps)

    def has_scheduled_all_tokens(self) -> bool:
        return all(each.num_computed_tokens >= each.num_tokens for each in self._scheduler.requests.values())

    def backlog(self) -> int:
        """The tokens that the next step would hold if its budget had no limit."""
        requests = self._scheduler.requests.values()
        drafts = self.n_drafts * len(requests)
        return drafts + sum(max(each.num_tokens - each.num_computed_tokens, 1) for each in requests)

    def usage(self) -> Usage:
        scheduler = self._scheduler
        if scheduler is None:
            return Usage(0, 0, 0.0)
        running = len(scheduler.running)
        return Usage(running, max(len(scheduler.requests) - running, 0), scheduler.kv_cache_manager.usage)

    def capacity(self) -> Load:
        scheduler = self._scheduler
        requests = min(scheduler.max_num_running_reqs, scheduler.max_num_active_reqs)
        # One block is vLLM's null block.
        return Load(requests, scheduler.max_num_scheduled_tokens, scheduler.kv_cache_config.num_blocks - 1)

    def block_sizes(self) -> list[int]:
        groups = self._scheduler.kv_cache_config.kv_cache_groups
        return [getattr(group, "kv_cache_spec", group).block_size for group in groups]

    def shut_down(self, keep_default_group: bool) -> None:
        with _sparing_default_group(keep_default_group), _sparing_cublas_workspaces(), _without_collections():
            try:
                if self._engine is not None:
                    self._engine.engine_core.shutdown()
                elif self._executor is not None:
                    # A half-built executor may fail to shut down, and the error that matters is the boot's.
                    with suppress(Exception):
                        self._executor.shutdown()
            finally:
                if self._executor is not None:
                    _reap_workers(self._executor)
                    _empty(self._executor)
                for memory in self._reply_queues:
                    # A worker that was killed could not remove its own.
                    with suppress(FileNotFoundError):
                        memory.unlink()
                self._reply_queues = []
                self.config.compilation_config.static_forward_context.clear()
                self._engine = self._executor = self._client = self._core = self._scheduler = None
                parallel_state.cleanup_dist_env_and_memory()


def _split_only_for_reuse(split: Callable[..., int], request: Any, n_tokens: int, *args: Any, **kwargs: Any) -> int:
    """To cache a recurrent state vLLM ends a step at the end of a block, and a Python hook must see its batch whole."""
    runs_whole = not request.sampling_params.extra_args[KEY][2] and n_tokens == request.num_tokens
    return n_tokens if runs_whole else split(request, n_tokens, *args, **kwargs)


def _sparing_cublas_workspaces() -> AbstractContextManager[None]:
    """vLLM frees those of the whole process, and the CUDA graphs of other bridges still write to theirs."""
    name = "_cuda_clearCublasWorkspaces"
    return replaced(torch._C, name, lambda: None) if hasattr(torch._C, name) else nullcontext()


def _without_collections() -> AbstractContextManager[None]:
    """vLLM collects garbage three times as it shuts down, for up to a second each. The engine does so once, after."""
    collect = gc.collect
    thread = threading.current_thread()

    def collect_on_other_threads(generation: int = 2) -> int:
        return 0 if threading.current_thread() is thread else collect(generation)

    return replaced(gc, "collect", collect_on_other_threads)


def _reap_workers(executor: Any) -> None:
    """vLLM kills a worker that is stuck waiting for a dead one, but does not wait for it to end."""
    for worker in getattr(executor, "workers", ()):
        process = getattr(worker, "proc", None)
        if isinstance(process, BaseProcess):
            process.join(_KILL_SECONDS)


def _empty(executor: Any) -> None:
    """Its own finaliser keeps an executor alive, and with it the model, semaphores and shared memory."""
    finaliser = getattr(executor, "_finalizer", None)
    if finaliser:
        finaliser.detach()
    vars(executor).clear()
    # What its own shutdown, and the thread that watches for dead workers, may still read.
    vars(executor).update(shutting_down=True, driver_worker=None, failure_callback=None)


def _without_timeout(original: Callable[..., Any], method: Any, timeout: Any = None, *args: Any, **kwargs: Any) -> Any:
    # A step waits for Python hooks, which may take any time. A dead worker is noticed by vLLM's monitor.
    return original(method, None, *args, **kwargs)


@contextmanager
def _sparing_default_group(keep: bool) -> Iterator[None]:
    """torch has one default process group, and ending it ends every engine's groups."""
    destroy = torch.distributed.destroy_process_group

    def destroy_carefully(group: Any = None) -> None:
        if group is not None or not keep:
            # Another program's engine may have ended it already.
            with suppress(ValueError, AssertionError, KeyError):
                destroy(group)

    with replaced(torch.distributed, "destroy_process_group", destroy_carefully):
        yield
