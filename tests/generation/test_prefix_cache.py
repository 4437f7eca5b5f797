"""The prefix cache serves the blocks before an edit's first position, and none that an edit has touched."""

from itertools import count

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from transformer_lens_vllm import edits

from ..support import assert_close, random_tokens, random_vector
from ..support.generation import GREEDY
from ..support.steps import tokens_run

BLOCK = 32
SITE = "blocks.1.hook_resid_pre"
# No two tests have a prompt in common, so each starts with a cold cache.
_seeds = count(7000)


def fresh_prompt(length):
    return random_tokens(1, length, seed=next(_seeds))


def last_logits(bridge, tokens, hooks=()):
    return tokens_run(bridge, lambda: bridge.run_with_hooks(tokens, fwd_hooks=hooks, positions=[-1])[:, 0])


def test_vectors_on_the_generated_tokens_run_their_prompt_once_from_a_cold_cache(llama, llama_oracle):
    prompt, vectors, n_new = fresh_prompt(3 * BLOCK + 4), 3 * random_vector(8, 128), 5
    hooks = [(SITE, edits.PerPrompt([edits.Add(vector, positions="generated") for vector in vectors]))]
    output, n_run = tokens_run(llama, lambda: llama.generate(prompt.expand(8, -1), n_new, fwd_hooks=hooks, **GREEDY))
    assert n_run <= 3 * BLOCK + 8 * (4 + n_new)
    steered = [(SITE, edits.Add(vectors[:, None], positions=slice(prompt.shape[1], None)))]
    expected = llama_oracle.run_with_hooks(output.cpu(), fwd_hooks=steered)[:, -n_new - 1 : -1].argmax(dim=-1)
    assert torch.equal(output[:, -n_new:].cpu(), expected) and len(expected.unique(dim=0)) > 1


def test_generated_blocks_serve_only_requests_with_the_same_edit(llama, llama_oracle):
    prompt = fresh_prompt(BLOCK + 4)
    hooks = [(SITE, edits.Add(3 * random_vector(128), positions=slice(BLOCK + 8, None)))]
    chat = llama.generate(prompt, 2 * BLOCK + 4, fwd_hooks=hooks, **GREEDY).cpu()
    for own, n_served in ((hooks, 3 * BLOCK), ([], BLOCK)):
        logits, n_run = last_logits(llama, chat, own)
        assert n_run == chat.shape[1] - n_served
        assert_close(logits, llama_oracle.run_with_hooks(chat, fwd_hooks=own)[:, -1])


an_edit = st.tuples(
    st.sampled_from([SITE, "blocks.0.attn.hook_v", "blocks.2.hook_mlp_out"]),
    st.sampled_from([0.5, -1.0]),
    st.sampled_from([0, BLOCK - 1, BLOCK, 2 * BLOCK - 1, 2 * BLOCK, 2 * BLOCK + 1]),
)


@settings(max_examples=20)
@given(st.lists(st.lists(an_edit, max_size=2), min_size=2, max_size=3))
def test_calls_share_the_blocks_in_which_their_edits_are_the_same(_llama, llama_oracle, calls):
    tokens, earlier = fresh_prompt(2 * BLOCK + 6), []
    for described in calls:
        described = sorted(described, key=lambda edit: edit[0])
        hooks = [(site, edits.Scale(factor, positions=[position])) for site, factor, position in described]
        logits, n_run = last_logits(_llama, tokens, hooks)
        assert_close(logits, llama_oracle.run_with_hooks(tokens, fwd_hooks=hooks)[:, -1])
        blocks = [(end, [edit for edit in described if edit[2] < end]) for end in (BLOCK, 2 * BLOCK)]
        assert n_run == tokens.shape[1] - BLOCK * sum(block in earlier for block in blocks)
        earlier += blocks


@pytest.mark.parametrize("generates", [False, True])
def test_an_edit_that_overflows_spoils_no_later_call(llama, llama_oracle, generates):
    tokens = fresh_prompt(2 * BLOCK + 6)
    hooks = [(SITE, edits.Scale(3e38, positions=-3))] * 2
    if generates:
        with pytest.raises(ValueError, match="NaN"):
            llama.generate(tokens, 2, fwd_hooks=hooks, **GREEDY)
    else:
        assert last_logits(llama, tokens, hooks)[0].isnan().all()
    assert_close(last_logits(llama, tokens)[0], llama_oracle(tokens)[:, -1])
