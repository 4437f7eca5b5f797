"""The scheduler's side of speculation: which requests get drafts."""

from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from ..._utils.wrapping import wrap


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
