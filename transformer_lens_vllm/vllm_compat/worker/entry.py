"""The way in: a mixin for vLLM's worker classes. Installing the package changes no other engine."""

import signal
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import msgspec
import torch
from tqdm import tqdm
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.utils.network_utils import get_ip

from ..._utils.version import __version__
from ..._utils.wrapping import ieee_float32, wrap
from ...protocol.overlay import OverlayError
from ...protocol.ranks import KEY, BootSettings
from ...transport.server import Handlers
from ...worker.inference.overlay import infer_overlay
from ...worker.inference.streams import StructureError
from ...worker.layout import resolve_layout
from ...worker.rank import Rank
from ...worker.transfer.handlers import RankServer, handlers_of
from ..loading.branches import make_branches_whole
from ..loading.loader import careful_loading
from ..loading.mends import fix_upstream_bugs
from ..loading.quantised import add_readers
from ..loading.weight_check import CheckpointError
from .communicator import unlink_exchange_memory
from .drafts import follow_verdicts, separate_head
from .kv_cache import default_kv_bytes
from .lora import add_whole_adapter
from .peers import absent_ranks
from .runner import follow_steps
from .sampler import flag_unusable_logits
from .warm_up import plain_sampler_warm_up


class LensWorker:
    """Installs the taps as vLLM's worker loads its model. Its own members start with `lens`, to clash with none."""

    vllm_config: VllmConfig
    model_runner: Any
    device: torch.device
    rank: int
    _lens: Rank | None = None
    _lens_problem = "the worker's `load_model` never ran, so no hook was installed"
    _lens_bad_checkpoint: str | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self._lens_settings().in_process:
            # Around a subclass's `load_model` too, which would go on to use the model.
            wrap(self, "load_model", self._lens_outlive_bad_checkpoint)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        config = self.vllm_config
        settings = self._lens_settings()
        if not settings.in_process:
            # tqdm's own lock is a file in /dev/shm, which a killed worker would leave behind.
            tqdm.set_lock(threading.RLock())
            unlink_exchange_memory()
            absent = absent_ranks()
            if absent:
                raise CheckpointError(f"Rank {absent[0]}: {self._lens_problem}. Install the same version everywhere.")
        with careful_loading(config):
            super().load_model(*args, **kwargs)  # type: ignore[misc]
        if not settings.in_process and threading.current_thread() is threading.main_thread():
            # Ctrl-C reaches the whole process group, and is meant for the user's call alone.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        model = self.model_runner.get_model()
        stage = get_pp_group()
        if config.speculative_config:
            separate_head(self.model_runner)
        fix_upstream_bugs(model)
        make_branches_whole(model)
        add_readers(model, config.model_config.dtype, self.device)
        try:
            overlay = settings.overlay or infer_overlay(model, config, self.device)
            layout = resolve_layout(model, overlay, stage.is_first_rank, stage.is_last_rank)
            self._lens = Rank(config, model, layout, self.rank, self.device)
        except (OverlayError, StructureError) as error:
            if settings.in_process:
                raise type(error)(f"Rank {self.rank}: {error}") from None
            # Raised here, it would reach the user as a dead worker with no cause.
            self._lens_problem = str(error)
        else:
            follow_steps(self.model_runner, self._lens)
        unusable = flag_unusable_logits(self.model_runner)
        if self._lens is not None and config.speculative_config:
            follow_verdicts(self.model_runner, unusable, self._lens.drafts_judged)

    def get_kv_cache_spec(self) -> Any:
        self._lens_require_model()
        return super().get_kv_cache_spec()  # type: ignore[misc]

    def get_kv_cache_layer_configs(self) -> Any:
        """What the CUDA releases call instead."""
        self._lens_require_model()
        return super().get_kv_cache_layer_configs()  # type: ignore[misc]

    def add_lora(self, lora_request: Any) -> bool:
        return add_whole_adapter(self.model_runner, lora_request, super().add_lora)  # type: ignore[misc]

    def determine_available_memory(self) -> int:
        if self._lens_settings().size_kv_cache:
            self.vllm_config.cache_config.kv_cache_memory_bytes = default_kv_bytes(self)
        # Where vLLM sizes the cache, it must see the memory that any sampler takes.
        with self._lens_samplers() if self.vllm_config.cache_config.kv_cache_memory_bytes else nullcontext():
            return super().determine_available_memory()  # type: ignore[misc]

    def compile_or_warm_up_model(self) -> Any:
        with ieee_float32(), self._lens_samplers():
            return super().compile_or_warm_up_model()  # type: ignore[misc]

    def lens_hello(self) -> tuple[int, str, str | None, str]:
        """Plain data, so that any two versions of the package can tell that they differ."""
        return self.rank, __version__, None if self._lens else self._lens_problem, get_ip()

    def lens_rank(self) -> tuple[Rank, Handlers]:
        """For an engine in this process."""
        assert self._lens is not None
        return self._lens, handlers_of(self._lens)

    def lens_connect(self, address: Any, key: bytes) -> None:
        assert self._lens is not None
        RankServer(self._lens, self.rank, address, key)

    def _lens_outlive_bad_checkpoint(self, load_model: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        try:
            load_model(*args, **kwargs)
        except CheckpointError as error:
            # Raised here, it would reach the user as a dead worker with no cause. It answers the engine's first call.
            self._lens_bad_checkpoint = str(error)

    def _lens_require_model(self) -> None:
        if self._lens_bad_checkpoint:
            raise CheckpointError(self._lens_bad_checkpoint)

    def _lens_samplers(self) -> AbstractContextManager[None]:
        return nullcontext() if self._lens_settings().warms_samplers else plain_sampler_warm_up()

    def _lens_settings(self) -> BootSettings:
        return msgspec.convert(self.vllm_config.additional_config[KEY], BootSettings)
