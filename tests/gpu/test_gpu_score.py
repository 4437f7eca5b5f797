"""`bridge.score` with CUDA graphs and async scheduling."""

import pytest

from transformer_lens_vllm import edits

from ..support import assert_close, random_tokens
from ..support.scores import MID, V, expected_scores

pytestmark = pytest.mark.gpu


# One step that fits a graph, and several large ones.
@pytest.mark.parametrize(("n_prompts", "length"), [(1, 64), (128, 256)])
def test_shared_prompts_run_once_and_score_as_transformerlens_does(llama, llama_oracle, n_prompts, length):
    prompts = random_tokens(n_prompts, length, seed=900 + length).repeat_interleave(4, dim=0)
    completions, hooks = random_tokens(4 * n_prompts, 5), [(MID, edits.Add(V))]
    before = llama.step_counts.tokens
    scores = llama.score(prompts, completions, fwd_hooks=hooks)
    n_run, some = llama.step_counts.tokens - before, slice(None, None, max(n_prompts // 4 - 1, 1))
    expected = expected_scores(llama_oracle, prompts[some].tolist(), completions[some].tolist(), lambda row: hooks)
    assert_close(scores[some], expected)
    # Prompts or completions that happen to begin alike share those tokens too.
    assert scores.is_cuda and 0.99 <= n_run / (n_prompts * (length + 4 * 5)) <= 1
