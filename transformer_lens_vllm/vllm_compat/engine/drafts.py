"""The scheduler's side of speculation: which requests get drafts."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

from vllm.triton_utils import dispatcher
from vllm.v1.core.sched.scheduler import Scheduler

from ..._utils.wrapping import replaced, wrap


def choose_drafts(scheduler: Scheduler) -> None:
    """vLLM drafts for every request. One with `lens_drafts` takes its drafts from that iterator instead."""

    def schedule(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for request in scheduler.running:
            if request.lens_drafts is not None and not request.is_prefill_chunk:
                request.spec_token_ids = next(request.lens_drafts)
        return original(*args, **kwargs)

    wrap(scheduler, "schedule", schedule)
    # With this table, vLLM does not pad a new request's only token with drafts.
    scheduler.dynamic_sd_lookup = [scheduler.num_spec_tokens] * (scheduler.max_num_running_reqs + 1)


def sparing_numba() -> AbstractContextManager[None]:  # vllm<0.35
    """A CPU worker searches every module for vLLM's kernels, and fails on one that n-gram drafts import."""
    rebind = getattr(dispatcher, "_rebind_kernels", None)
    if rebind is None:
        return nullcontext()

    def rebind_in_vllm(overrides: Any) -> None:
        own = {name: module for name, module in sys.modules.copy().items() if name.startswith("vllm")}
        with replaced(dispatcher, "sys", SimpleNamespace(modules=own)):
            rebind(overrides)

    return replaced(dispatcher, "_rebind_kernels", rebind_in_vllm)
