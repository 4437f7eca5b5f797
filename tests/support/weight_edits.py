"""Edits of weights and their checks, for any engine."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from . import assert_close, random_tokens, random_vector, relative_error

TOKENS = random_tokens(2, 7)
GREEDY = {"do_sample": False, "stop_at_eos": False, "return_type": "tokens"}
# Hugging Face's modules that write to the stream.
WRITERS = ("embed_tokens", "wte", "wpe", "o_proj", "down_proj", "c_proj")


def writers_of(model):
    weights = [model.W_E, *([model.W_pos] if model.cfg.positional_embedding_type == "standard" else [])]
    for block in model.blocks:
        weights += [block.attn.W_O, block.attn.b_O, block.mlp.W_out, block.mlp.b_out]
    return [weight for weight in weights if weight is not None]


def edit_writers(model, which=slice(None)):
    """With a mean, which compatibility mode must not remove."""
    for seed, weight in enumerate(writers_of(model)[which]):
        weight.data += 0.03 * (random_vector(*weight.shape, seed=seed).to(weight.device) + 0.3)


def assert_direction_is_removed(bridge, name, tokens):
    """As on Hugging Face, after the prefix cache has had the same prompt."""

    def run():
        last = bridge.run_with_cache(tokens, names_filter="unembed.hook_out", pos_slice=-1, return_type=None)[1]
        return bridge.generate(tokens, 8, **GREEDY).cpu(), last["unembed.hook_out"], bridge(tokens)

    def n_run():
        before = bridge.step_counts.tokens
        bridge.generate(tokens, 1, **GREEDY)
        return bridge.step_counts.tokens - before

    before, reference = run(), AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    hits_before = n_run() < tokens.shape[1]
    direction = torch.nn.functional.normalize(
        reference.get_input_embeddings().weight.detach()[tokens[0]].mean(0), dim=0
    )
    for path, module in reference.named_modules():
        if path.endswith(WRITERS):
            for weight in module.parameters():
                matrix = weight.data.t() if isinstance(module, torch.nn.Linear) else weight.data
                matrix -= (matrix @ direction)[..., None] * direction
    direction = direction.to(bridge.cfg.device)
    for weight in writers_of(bridge):
        weight.data -= (weight @ direction)[..., None] * direction
    generated, last, logits = run()
    with torch.no_grad():
        expected = reference(generated[:, :-1]).logits
    n_prompt = tokens.shape[1]
    assert relative_error(before[2], expected[:, :n_prompt]) > 0.01
    assert_close(logits, expected[:, :n_prompt])
    assert_close(last, expected[:, n_prompt - 1 : n_prompt])
    assert torch.equal(generated[:, n_prompt:], expected[:, n_prompt - 1 :].argmax(dim=-1))
    assert (n_run() < n_prompt) == hits_before
    bridge.reset_weights()
    generated, last, logits = run()
    assert torch.equal(generated, before[0])
    assert_close(last, before[1])
    assert_close(logits, before[2])
    return hits_before


def assert_gradients_follow_an_edit(bridge, oracle):
    def loss_and_vector(model):
        vector = torch.zeros(128, device=model.cfg.device, requires_grad=True)
        hooks = [("blocks.0.hook_resid_pre", lambda x, hook: x + vector)]
        return model.run_with_hooks(TOKENS, fwd_hooks=hooks, return_type="loss"), vector

    try:
        for bridge.recompute in (False, True):
            kept = loss_and_vector(bridge)
            for model in (bridge, oracle):
                model.blocks[1].mlp.W_out.data.mul_(-1.5)
            assert_close(*(torch.autograd.grad(*loss_and_vector(model))[0] for model in (bridge, oracle)))
            with pytest.raises(RuntimeError, match="modified"):
                torch.autograd.grad(*kept)
    finally:
        bridge.recompute = None
