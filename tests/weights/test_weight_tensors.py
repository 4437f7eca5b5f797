"""Weights as tensors: each form of an edit, what is refused, and `parameters()`."""

import copy
import io
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save
from transformers import AutoModelForCausalLM

from transformer_lens_vllm import edits

from ..support import assert_close, random_tokens, random_vector
from ..support.encoding import through_the_wire

TOKENS = random_tokens(1, 5)
# Each of these subtracts `x` from head 3 of layer 1.
FORMS = [
    "W -= whole",
    "W.data -= whole",
    "W.data = W - whole",
    "W.data = torch.nn.Parameter(W - whole)",
    "W.copy_(W - whole)",
    "W[3] = W[3] - x",
    "W[3] -= x",
    "W.data[3] -= x",
    "W[3].data -= x",
    "W[3].data = W[3] - x",
    "W.detach().flatten(0, 1).T[:, 96:].sub_(x.T)",
    "list(W)[3].sub_(x)",
    "W.chunk(4)[3].sub_(x)",
    "W[torch.tensor([3])] -= x",
    "torch.sub(W, whole, out=W)",
    "torch._foreach_sub_([W], [whole])",
    "early -= x",
    "early_data[3] -= x",
    "attn.W_O -= whole",
    "attn.W_O = W - whole",
    "attn.W_O = torch.nn.Parameter(W - whole)",
    "bridge.W_O[1, 3] -= x",
    "bridge.W_O[1] -= whole",
    "bridge.W_O[1].data -= whole",
    "bridge.W_O.data[:, 3][1] -= x",
    "bridge.W_O; early -= x",
    "bridge.W_O = torch.stack([w - whole * (n == 1) for n, w in enumerate(bridge.W_O)])",
    "dict(bridge.named_parameters())['blocks.1.attn.W_O'].sub_(whole)",
    "bridge.tl_parameters()['blocks.1.attn.W_O'].sub_(whole)",
    "W.data -= whole.clone().requires_grad_()",
]


@pytest.fixture
def fresh(llama):
    """Makes a bridge that holds no copies yet."""
    yield lambda: through_the_wire(llama)
    llama._context.backend.reset_weights()


@pytest.fixture
def reference(tiny):
    return AutoModelForCausalLM.from_pretrained(tiny("llama"), dtype=torch.float32).requires_grad_(False)


def heads_of(reference, layer):
    return reference.model.layers[layer].self_attn.o_proj.weight.T.unflatten(0, (4, 32))


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
def test_every_form_of_an_edit_acts(fresh, reference, mode):
    x, before = random_vector(32, 128), heads_of(reference, 1).clone()
    heads_of(reference, 1)[3] -= x
    expected = reference(TOKENS).logits
    for form in FORMS:
        bridge = fresh()
        with mode():
            attn, x = bridge.blocks[1].attn, x.to(bridge.cfg.device)
            names = {"W": attn.W_O, "early": attn.W_O[3], "early_data": attn.W_O.data, "attn": attn, "x": x}
            exec(form, {"torch": torch, "bridge": bridge, "whole": torch.stack([0 * x] * 3 + [x]), **names})
            assert_close(bridge(TOKENS), expected, what=form)
        for seen in (attn.W_O, bridge.W_O[1]):
            assert_close(seen, heads_of(reference, 1), what=form)
            assert not seen.requires_grad
        bridge.reset_weights()
        assert torch.equal(attn.W_O.cpu(), before), form


def test_any_series_of_edits_calls_and_resets_matches_hugging_face(fresh, reference):
    original = copy.deepcopy(reference.state_dict())
    step = st.tuples(st.sampled_from(["block", "stack", "held", "call", "reset"]), st.integers(0, 3), st.integers(0, 3))

    @settings(max_examples=20)
    @given(st.lists(step, max_size=8))
    def check(steps):
        bridge = fresh()
        held = [weight for name, weight in bridge.named_parameters() if name.endswith("W_O")]
        for action, layer, head in [*steps, ("call", 0, 0), ("reset", 0, 0)]:
            if action == "call":
                assert_close(bridge(TOKENS), reference(TOKENS).logits)
                assert_close(held[layer], heads_of(reference, layer))
            elif action == "reset":
                bridge.reset_weights()
                reference.load_state_dict(original)
            else:
                weight = bridge.W_O[layer] if action == "stack" else held[layer]
                (bridge.blocks[layer].attn.W_O if action == "block" else weight)[head] *= -1.5
                heads_of(reference, layer)[head] *= -1.5

    check()


@pytest.mark.parametrize("target", ["mlp.W_out.data", "mlp.W_out"])
def test_a_weight_that_was_set_aside_can_be_put_back(fresh, target):
    bridge = fresh()
    expected, names = bridge(TOKENS), {"mlp": bridge.blocks[1].mlp}
    exec(f"old = {target}; {target} = old * 0", names)
    assert not torch.allclose(bridge(TOKENS), expected) and names["old"].any()
    exec(f"{target} = old", names)
    assert torch.equal(bridge(TOKENS), expected)


REFUSED = [
    ("W.requires_grad_(True)", NotImplementedError, "frozen"),
    ("W.requires_grad = True", NotImplementedError, "frozen"),
    ("W[3].requires_grad_()", NotImplementedError, "frozen"),
    ("next(bridge.parameters()).requires_grad_()", NotImplementedError, "frozen"),
    ("bridge.blocks[1].mlp.requires_grad_()", NotImplementedError, "frozen"),
    ("bridge.blocks.requires_grad_()", NotImplementedError, "frozen"),
    ("W -= torch.ones_like(W, requires_grad=True)", NotImplementedError, "frozen"),
    ("W.data = W.T", ValueError, r"shape \(192, 128\)"),
    ("W.data = W[0]", ValueError, r"shape \(192, 128\)"),
    ("W.data = W.long()", ValueError, "floating-point"),
    ("bridge.blocks[1].mlp.W_out = W[:5]", ValueError, "shape"),
    ("bridge.W_out = W", ValueError, "shape"),
    ("W.t_()", NotImplementedError, "keeps its shape"),
    ("W[3] /= 0; bridge(tokens)", ValueError, "W_out held NaN"),
    ("bridge.W_E[3, 5] = torch.nan; bridge(tokens)", ValueError, "W_E held NaN"),
    ("bridge.blocks[1].attn.b_Q += 1", NotImplementedError, "does not have it"),
    ("bridge.b_U[3] = 1", NotImplementedError, "does not have it"),
    ("bridge.run_with_hooks(tokens, [('hook_embed', lambda x, hook: W.zero_()[0, :0])])", NotImplementedError, "hook"),
    ("bridge.run_with_hooks(tokens, [('hook_embed', lambda x, hook: bridge.reset_weights())])", RuntimeError, "hook"),
]


def test_a_refused_edit_changes_nothing_and_loses_no_other(fresh, reference):
    bridge = fresh()
    weight = bridge.blocks[1].mlp.W_out
    before = weight.clone()
    for statement, kind, message in REFUSED:
        bridge.blocks[2].attn.W_O[0] *= -1
        heads_of(reference, 2)[0] *= -1
        with pytest.raises(kind, match=message):
            exec(statement, {"bridge": bridge, "torch": torch, "W": weight, "tokens": TOKENS})
        assert_close(bridge(TOKENS), reference(TOKENS).logits, what=statement)
        assert bridge.blocks[1].mlp.W_out is weight and torch.equal(weight, before) and not weight.requires_grad
    assert not bridge.b_U.any() and not bridge.b_Q.any()


def test_what_is_made_of_a_weight_is_the_users_own(fresh):
    bridge, file = fresh(), io.BytesIO()
    weight, expected = bridge.blocks[1].mlp.W_out, bridge(TOKENS)
    torch.save(weight, file)
    file.seek(0)
    for own in (weight.clone(), weight * 1, weight[[1, 2]], copy.deepcopy(weight), torch.load(file)):
        assert type(own) is torch.Tensor
        own.zero_()
    leaf = torch.nn.Parameter(weight[3])
    (leaf * leaf).sum().backward()
    assert_close(leaf.grad, 2 * weight[3])
    x = random_vector(192).to(weight.device).requires_grad_()
    assert_close(torch.autograd.grad((x @ weight).sum(), x)[0], weight.sum(dim=1))
    if weight.is_cpu:
        with pytest.raises(ValueError, match="read-only"):
            weight[2:].numpy()[0] = 0
    assert len(save(bridge.tl_parameters())) > 10**6
    assert torch.equal(bridge(TOKENS), expected)


def test_a_view_of_a_weight_serves_in_hooks_and_edits(llama):
    rows = llama.W_E[None, 10:15]
    expected = llama(torch.arange(10, 15)[None])
    for hook in (lambda x, hook: rows, edits.Set(rows[0])):
        assert_close(llama.run_with_hooks(TOKENS, [("hook_embed", hook)]), expected)
    assert_close(llama(rows, start_at_layer=0), expected)
    assert_close(llama(torch.arange(10, 15)[None]), expected)


@pytest.mark.local
def test_only_what_is_used_is_fetched_and_only_what_changed_is_sent(fresh, reference, monkeypatch):
    bridge, fetched, sent = fresh(), [], []
    backend = bridge._context.backend
    weight, set_weights = backend.weight, backend.set_weights
    monkeypatch.setattr(backend, "weight", lambda name: fetched.append(name) or weight(name))
    monkeypatch.setattr(backend, "set_weights", lambda update: sent.extend(update.values) or set_weights(update))
    for each in bridge.parameters():
        assert each.requires_grad_(False) is each and not each.requires_grad and each.grad is None
        assert each.device == torch.device(bridge.cfg.device) and each.dtype == torch.float32
    assert sum(each.numel() for each in bridge.parameters()) == reference.num_parameters()
    block = dict(bridge.blocks[1].named_parameters())
    assert sum(each.numel() for each in block.values()) * 4 == sum(x.numel() for x in bridge.blocks.parameters())
    assert [name for name, _ in bridge.blocks[1].mlp.named_parameters("p")] == ["p.W_gate", "p.W_in", "p.W_out"]
    assert list(bridge.blocks[1].parameters(recurse=False)) == fetched == []
    assert_close(block["attn.W_O"], heads_of(reference, 1))
    assert block["attn.W_O"] is bridge.blocks[1].attn.W_O and fetched == ["blocks.1.attn.W_O"]

    stack, _ = bridge.W_O, bridge.tl_parameters()
    fetched.clear()
    bridge(TOKENS)
    stack[2] = stack[2] * 2
    bridge.blocks[0].mlp.W_out.mul_(1)
    for _ in range(2):
        bridge(TOKENS)
    assert fetched == ["blocks.0.mlp.W_out", "blocks.2.attn.W_O"] and sent == ["blocks.2.attn.W_O"]
