"""What is particular to `Clamp` and `When`. test_edits.py compares them with hand-written hooks."""

import copy
import math

import pytest
import torch

from transformer_lens_vllm import edits

from ..support import assert_close, random_tokens, random_vector
from ..support.generation import GREEDY

PRE, POST, Z = "blocks.1.hook_resid_pre", "blocks.3.hook_resid_post", "blocks.1.attn.hook_z"
V, READ = random_vector(128), random_vector(128, seed=1) / 11


def test_an_edit_that_never_fires_changes_no_bit(llama):
    tokens = random_tokens(2, 6)
    for edit in (edits.When(READ, 1e6, edits.Add(V)), edits.Clamp(V, -1e6, 1e6)):
        assert torch.equal(llama(tokens, fwd_hooks=[(PRE, edit)]), llama(tokens))


def test_each_request_has_its_own_condition_while_it_generates(llama, llama_oracle):
    prompts = random_tokens(3, 5, seed=3)
    own = [edits.When(READ, 0.0, edits.Add(V)), edits.When(-READ, 0.0, edits.Clamp(V, min=9.0)), None]
    hooks = [(PRE, edits.PerPrompt(own))]
    tokens, cache = llama.generate(prompts, 8, fwd_hooks=hooks, return_cache=True, names_filter=POST, **GREEDY)
    fires = llama_oracle.run_with_cache(tokens.cpu(), names_filter=PRE)[1][PRE][:2, 5:] @ READ > 0
    assert 0 < fires.sum() < fires.numel()
    with llama_oracle.hooks(fwd_hooks=hooks):
        assert_close(cache[POST], llama_oracle.run_with_cache(tokens.cpu(), names_filter=POST)[1][POST])


@pytest.mark.parametrize("hook", [PRE, Z])
def test_requests_whose_edits_differ_only_in_a_vector_each_get_their_own(llama, llama_oracle, hook):
    prompts, width = random_tokens(7, 5, seed=4), 32 if hook == Z else 128
    vectors = random_vector(7, width, seed=2)
    own = [edits.When(READ[:width].clone(), 0.0, edits.Add(vector)) for vector in vectors[:3]]
    own += [None, edits.When(-READ[:width], 0.0, edits.Add(vectors[4]))]
    own += [edits.Clamp(vector, min=3.0, positions=[1, 6]) for vector in vectors[5:]]
    options = {"return_cache": True, "names_filter": POST, "n": 2, "stop_at_eos": False, "seed": 0}
    tokens, cache = llama.generate(prompts, 4, fwd_hooks=[(hook, edits.PerPrompt(own))], **options)
    with llama_oracle.hooks(fwd_hooks=[(hook, edits.PerPrompt([edit for edit in own for _ in range(2)]))]):
        assert_close(cache[POST], llama_oracle.run_with_cache(tokens.cpu(), names_filter=POST)[1][POST])


def test_each_head_is_judged_by_itself(llama, llama_oracle):
    tokens, directions = random_tokens(2, 6), random_vector(4, 32)

    def by_hand(z, hook):
        return z * ((z * directions).sum(-1, keepdim=True) <= 0.2)

    logits = llama(tokens, fwd_hooks=[(Z, edits.When(directions, 0.2, edits.Scale(0.0)))])
    assert_close(logits, llama_oracle.run_with_hooks(tokens, fwd_hooks=[(Z, by_hand)]))


def test_only_equal_levels_and_directions_share_kv_blocks(llama, llama_oracle):
    tokens = random_tokens(1, 70, seed=41)
    variants = [
        edits.Add(V),
        edits.When(READ, 0.0, edits.Add(V)),
        edits.When(READ, 0.5, edits.Add(V)),
        edits.When(-READ, 0.5, edits.Add(V)),
        edits.Clamp(V, min=5.0),
        edits.Clamp(V, min=5.0, bias=3.0),
        edits.Clamp(V, min=0.5, read=READ),
        edits.Clamp(V, min=0.5, read=-READ),
    ]
    for edit in variants:
        expected, counts = llama_oracle.run_with_hooks(tokens, fwd_hooks=[(PRE, edit)])[:, -1:], []
        for each in (edit, copy.deepcopy(edit)):
            before = llama.step_counts.tokens
            assert_close(llama(tokens, fwd_hooks=[(PRE, each)], positions=[-1]), expected)
            counts.append(llama.step_counts.tokens - before)
        assert counts == [70, 6]


def test_gradients_reach_a_clamps_vectors_and_a_gated_value(llama, llama_oracle):
    def gradients(model):
        direction, read, value = (x.clone().requires_grad_() for x in (V / 9, READ, V.flip(0)))
        hooks = [
            (PRE, edits.Clamp(V / 9, max=0.1, read=read)),
            (PRE, edits.When(READ, -0.2, edits.Add(value))),
            (POST, edits.Clamp(direction, min=1.0)),
        ]
        loss = model.run_with_hooks(random_tokens(2, 6), fwd_hooks=hooks, return_type="loss")
        return torch.autograd.grad(loss, (direction, read, value))

    for ours, theirs in zip(gradients(llama), gradients(llama_oracle), strict=True):
        assert theirs.any()
        assert_close(ours, theirs, 1e-3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: edits.Clamp(V), "`min`, `max` or both"),
        (lambda: edits.Clamp(V, 2.0, 1.0), "above its `max`"),
        (lambda: edits.Clamp(V, min=math.nan), "`min` must be finite"),
        (lambda: edits.Clamp(0 * V, min=1.0), "needs a direction"),
        (lambda: edits.When(V, math.nan, edits.Add(V)), "`above` must be finite"),
        (lambda: edits.When(V / 0, 1.0, edits.Add(V)), "finite numbers"),
        (lambda: edits.When(V, 1.0, edits.PerPrompt([None])), "inside PerPrompt"),
        (lambda: edits.When(V[:64], 1.0, edits.Add(V)), r"hook_resid_pre: When.*\(64,\)"),
        (lambda: edits.Clamp(V, min=1.0, read=V.expand(2, 128)), r"hook_resid_pre: Clamp.*\(2, 128\)"),
    ],
)
def test_a_bad_edit_is_named_and_the_next_call_works(llama, make, message):
    tokens = random_tokens(2, 6)
    with pytest.raises((ValueError, TypeError), match=message):
        llama(tokens, fwd_hooks=[(PRE, make())])
    assert llama(tokens).isfinite().all()
