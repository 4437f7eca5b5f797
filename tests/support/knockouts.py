"""Attention knockout by Hugging Face's own mask, and checks of `MaskAttention` for any engine."""

from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from transformer_lens_vllm import edits

from . import assert_close, random_tokens, random_vector, relative_error
from .generation import GREEDY


def scores_of(layer):
    return f"blocks.{layer}.attn.hook_attn_scores"


# Layer, keys, queries, heads. Every query keeps itself, and a window of 8 holds only some of the keys.
KNOCKOUTS = [
    (0, slice(1, 4), slice(4, None), None),
    (1, [0, 6], slice(7, None), [1, 2]),
    (1, slice(5, 9), [9, 11], None),
    (3, slice(8, 30), slice(30, None), [-1]),
]
HOOKS = [(scores_of(layer), edits.MaskAttention(*chosen)) for layer, *chosen in KNOCKOUTS]


@contextmanager
def knocked_out(model, knockouts=KNOCKOUTS):
    """A model of Hugging Face's with eager attention, whose layers get these added to their masks."""

    def extend(keys, queries, heads, module, args, kwargs):
        mask = kwargs["attention_mask"]
        n_heads, length = model.config.num_attention_heads, mask.shape[-1]
        is_head, is_query, is_key = torch.zeros(3, max(n_heads, length), dtype=torch.bool)
        is_head[:n_heads][slice(None) if heads is None else heads] = True
        is_query[queries] = is_key[keys] = True
        masked = is_head[:n_heads, None, None] & is_query[:length, None] & is_key[:length]
        return args, kwargs | {"attention_mask": torch.where(masked, -torch.inf, mask)}

    layers = [each for name, each in model.named_modules() if name.endswith((".self_attn", ".self_attention"))]
    with ExitStack() as hooks:
        for layer, *chosen in knockouts:
            hooks.enter_context(layers[layer].register_forward_pre_hook(partial(extend, *chosen), with_kwargs=True))
        yield model


def assert_knockouts_match(bridge, model, tolerance=1e-4, lengths=(12, 70, 33)):
    """In a ragged batch and in generation, against each prompt alone on Hugging Face's model."""
    prompts = [random_tokens(length, seed=length).tolist() for length in lengths]
    plain = bridge(prompts, padding_side="left")
    logits = bridge(prompts, padding_side="left", fwd_hooks=HOOKS)
    replies = bridge.generate(prompts, 6, fwd_hooks=HOOKS, output_logits=True, **GREEDY)
    for row, prompt in enumerate(prompts):
        with torch.no_grad(), knocked_out(model):
            expected = model(replies.sequences[row, -len(prompt) - 6 :][None].cpu()).logits[0]
        own = slice(-len(prompt), None)
        assert_close(logits[row, own], expected[: len(prompt)], tolerance, f"prompt {row}")
        assert_close(torch.stack(replies.logits)[:, row], expected[len(prompt) - 1 : -1], tolerance, f"reply {row}")
        assert relative_error(plain[row, own], expected[: len(prompt)]) > 3 * tolerance


def assert_knockout_gradients_match(bridge, model, tolerance=1e-4):
    tokens, direction = random_tokens(2, 40), random_vector(bridge.cfg.d_vocab)
    offset = torch.zeros(2, 40, bridge.cfg.d_model, requires_grad=True)
    logits = bridge(tokens, fwd_hooks=[("blocks.0.hook_resid_pre", edits.Add(offset)), *HOOKS])
    (ours,) = torch.autograd.grad((logits.cpu() @ direction).sum(), offset)
    first = next(each for name, each in model.named_modules() if name.endswith((".layers.0", ".h.0")))
    with knocked_out(model), first.register_forward_pre_hook(lambda _, args: (args[0] + offset, *args[1:])):
        (expected,) = torch.autograd.grad((model(tokens).logits @ direction).sum(), offset)
    assert_close(ours, expected, tolerance, "the gradient")
