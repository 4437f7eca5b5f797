"""Ranks that part ways end in an error, and never in a hang."""

import time

import pytest

from transformer_lens_vllm import VLLMBridge

from ..support import engine_of
from ..support.ranks import FAILING_STEP, SHORT_TIMEOUT, workers, workers_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120, func_only=True)]


@pytest.fixture
def bridge(tiny, ranks):
    with VLLMBridge.from_pretrained(tiny("llama"), tensor_parallel_size=2, enforce_eager=True) as bridge:
        yield bridge
    assert not workers()


def test_a_step_that_fails_on_the_second_rank_gives_its_cause(bridge):
    workers_of(bridge)[1].send_signal(FAILING_STEP)
    with pytest.raises(RuntimeError, match=r"died.*Rank 1.*this rank is full"):
        bridge.generate("w5 w6")


def test_a_hook_that_outlasts_the_collectives_timeout_gives_an_error(bridge):
    assert engine_of(bridge).runtime.configuration.vllm.parallel_config.cpu_distributed_timeout_seconds > 24 * 3600
    workers_of(bridge)[1].send_signal(SHORT_TIMEOUT)
    with pytest.raises(RuntimeError, match=r"died.*Rank 1.*Timed out"):
        bridge.run_with_hooks("w5 w6", fwd_hooks=[("hook_embed", lambda x, hook: time.sleep(6))])
