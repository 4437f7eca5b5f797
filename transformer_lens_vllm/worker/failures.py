"""Failures that vLLM would keep quiet: a step on one rank, for which the others would wait, and unusable logits."""

from collections.abc import Callable
from typing import Any

from ..vllm_compat.worker.sampler import flag_unusable_logits
from .rank import Rank


class ReportsFailures:
    """A worker mixin that tells the client why a step failed."""

    model_runner: Any
    _lens: Rank | None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)  # type: ignore[misc]
        flag_unusable_logits(self.model_runner)

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        return self._reporting(super().execute_model, *args, **kwargs)  # type: ignore[misc]

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        return self._reporting(super().sample_tokens, *args, **kwargs)  # type: ignore[misc]

    def lens_run_direct(self, *args: int) -> tuple[str, str] | None:
        assert self._lens is not None
        return self._reporting(self._lens.run_direct, *args)

    def _reporting(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            if self._lens is not None:
                self._lens.on_failure(error)
            raise
