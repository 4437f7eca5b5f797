"""Knockouts, and hooks on scores and patterns, where our kernels of attention serve them."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from transformer_lens_vllm import edits

from ..support import assert_close, random_tokens
from ..support.generation import GREEDY
from ..support.knockouts import assert_knockout_gradients_match, assert_knockouts_match, scores_of

pytestmark = pytest.mark.gpu


def test_knockouts_match_hugging_face_also_in_piecewise_graphs(bridge, tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny("llama"), attn_implementation="eager")
    before = bridge.step_counts.piecewise
    for _ in range(3):
        assert_knockouts_match(bridge, model)
    assert bridge.step_counts.piecewise > before
    assert_knockouts_match(bridge, model, lengths=(500, 40, 300))
    assert_knockout_gradients_match(bridge, model)


@pytest.mark.parametrize("lengths", [[500] * 5, [500, 300, 450, 480, 490, 17]], ids=["even", "ragged"])
@pytest.mark.parametrize("leaves", [["attn_scores"], ["pattern"], ["attn_scores", "pattern"]], ids="+".join)
def test_python_hooks_on_many_scores_match_transformer_lens(bridge, llama_oracle, leaves, lengths):
    def damp(x, hook):
        x[:, 1:, 10:, 2:9] *= 0.25

    hooks = [(f"blocks.1.attn.hook_{leaf}", damp) for leaf in leaves]
    prompts = [random_tokens(length, seed=seed).tolist() for seed, length in enumerate(lengths)]
    z, read = "blocks.1.attn.hook_z", "blocks.2.attn.hook_pattern"
    plain = bridge.run_with_cache(prompts, names_filter=z)[1]
    logits, cache = bridge.run_with_cache(prompts, names_filter=[z, read], fwd_hooks=hooks)
    assert torch.equal(cache[z][:, :, 0], plain[z][:, :, 0]) and torch.equal(cache[z][:, :10], plain[z][:, :10])
    for row, prompt in enumerate(prompts):
        own = slice(len(prompt))
        with llama_oracle.hooks(hooks):
            expected_logits, expected = llama_oracle.run_with_cache(torch.tensor([prompt]), names_filter=[z, read])
        assert_close(logits[row, own], expected_logits[0])
        assert_close(cache[z][row, own], expected[z][0])
        assert_close(cache[read][row, :, own, own], expected[read][0])


@pytest.mark.parametrize("leaf", ["attn_scores", "pattern"])
def test_python_hooks_while_decoding_match_transformer_lens(bridge, llama_oracle, leaf):
    def damp(x, hook):
        x[:, 1:, :, :1] *= 0.25

    hooks = [(f"blocks.1.attn.hook_{leaf}", damp)]
    # Room for a long reply widens the scores, so that a decode step has many.
    stop = {"stopping_criteria": lambda ids, scores: ids.shape[1] >= 24}
    reply = bridge.generate(random_tokens(34, 20), 480, fwd_hooks=hooks, output_logits=True, **stop, **GREEDY)
    expected = llama_oracle.run_with_hooks(reply.sequences.cpu(), fwd_hooks=hooks)
    assert_close(torch.stack(reply.logits, dim=1), expected[:, 19:-1])


def test_a_knockout_takes_less_memory_than_one_layers_scores(bridge):
    tokens, hooks = random_tokens(30, 500), [(scores_of(1), edits.MaskAttention(slice(3, 40), heads=[0, 1]))]
    peaks = []
    for own in ([], hooks):
        torch.cuda.reset_peak_memory_stats()
        bridge(tokens, return_type="loss", fwd_hooks=own)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] - peaks[0] < 30 * 500 * 500 * bridge.cfg.n_heads
