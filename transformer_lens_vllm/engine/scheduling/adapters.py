"""Which LoRA adapters the ranks hold in host memory."""

from collections.abc import Mapping, Set

from ...vllm_compat.engine.core import Core
from ...vllm_compat.names import LoRARequest
from ..lora import require_unchanged


class LoadedAdapters:
    """An open job's adapters stay loaded, since their files may change, and a failure inside a step ends the engine."""

    def __init__(self, core: Core) -> None:
        self._core = core
        # The least recently used comes first.
        self._loaded: dict[int, None] = {}

    def load(self, adapters: Mapping[int, LoRARequest], in_use: Set[int]) -> None:
        """For a job that is opening. `in_use` has the adapters of all open jobs, this one included."""
        idle = [number for number in self._loaded if number not in in_use]
        n_spare = len(idle) + len(in_use) - self._core.most_loras()
        for number in idle[: max(n_spare, 0)]:
            self._unload(number)
        for number, adapter in adapters.items():
            if number not in self._loaded:
                self._read(number, adapter)
            self._loaded[number] = self._loaded.pop(number)

    def _read(self, number: int, adapter: LoRARequest) -> None:
        self._core.load_lora(adapter)
        self._loaded[number] = None
        try:
            require_unchanged(adapter)
        except Exception:
            self._unload(number)
            raise

    def _unload(self, number: int) -> None:
        self._core.unload_lora(number)
        del self._loaded[number]
