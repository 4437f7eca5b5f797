"""Our CUDA graphs on two ranks, with vLLM's own all-reduce on."""

import pytest

from transformer_lens_vllm import VLLMBridge, edits

from ..support import assert_close, random_tokens
from ..support.generation import GREEDY, assert_rows_equal_one_pass
from ..support.gpu_engines import ENGINES, PRE, Steps, V, in_graphs
from ..support.ranks import FULL_WHILE_RECORDING, ask_workers, workers_of

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.fixture(scope="module", params=["default", "piecewise-prompts"])
def bridge(request, tiny, ranks):
    with pytest.MonkeyPatch.context() as patch:
        # Where it runs, FlashInfer's comes first. The other tests of ranks leave it on.
        patch.setenv("VLLM_ALLREDUCE_USE_FLASHINFER", "0")
        with VLLMBridge.from_pretrained(tiny("llama"), tensor_parallel_size=2, **ENGINES[request.param]) as booted:
            yield booted


def square(x, hook):
    return x + 0.3 * x.square()


def test_graphs_from_the_boot_and_later_ones_use_vllms_all_reduce(bridge, llama_oracle):
    prompts = random_tokens(3, 7)
    for hooks, n_piecewise in [([(PRE, edits.Add(V))], 0), ([("blocks.2.attn.hook_z", square)], 5)]:
        options = {"fwd_hooks": hooks, "return_cache": True, "names_filter": in_graphs, **GREEDY}
        with Steps(bridge) as steps:
            tokens, cache = bridge.generate(prompts, 6, **options)
        assert (steps.piecewise, steps.replays) == (n_piecewise, 0 if n_piecewise else 7)
        assert_rows_equal_one_pass(llama_oracle, tokens, cache, lambda row, hooks=hooks: hooks)
        if not n_piecewise:
            before = ask_workers(bridge, "tests_all_reduces")
    for earlier, now in zip(before, ask_workers(bridge, "tests_all_reduces"), strict=True):
        # The embedding's, and two in each layer.
        assert now["recorded"] - earlier["recorded"] == 1 + 2 * bridge.cfg.n_layers
        assert earlier["recorded"] > 0 and now["unfilled_slots"] == 0
        # FlashInfer's all-reduce takes no others.
        assert now["dimensions"] == [2]


def test_more_recorded_all_reduces_than_there_are_slots(bridge, llama_oracle):
    assert ask_workers(bridge, "tests_record_many") == [True, True]
    tokens = random_tokens(2, 5)
    assert_close(bridge(tokens), llama_oracle(tokens))


@pytest.mark.timeout(120, func_only=True)
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_runs_out_of_memory_while_recording_costs_only_the_graph(bridge, llama_oracle, rank):
    tokens, hooks = random_tokens(2, 9 + 11 * rank), [("blocks.1.mlp.hook_post", square)]
    expected = llama_oracle.run_with_hooks(tokens, fwd_hooks=hooks)
    for n_piecewise in (0, 3):
        workers_of(bridge)[rank].send_signal(FULL_WHILE_RECORDING)
        with Steps(bridge) as steps:
            for _ in range(3):
                assert_close(bridge.run_with_hooks(tokens, fwd_hooks=hooks), expected)
        assert steps.piecewise == n_piecewise
