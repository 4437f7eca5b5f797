"""A bridge as a `TransformerBridge` and an `nn.Module`."""

import ast
import asyncio
import copy
import inspect
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformer_lens.model_bridge import TransformerBridge

from transformer_lens_vllm import VLLMBridge, edits
from transformer_lens_vllm.authoring.refusals import renewed
from transformer_lens_vllm.lens.context import context_of, with_frozen_hooks
from transformer_lens_vllm.lens.interface.refusals import INHERITED, MEMBERS, Refusals

from ..support import ROOT, assert_caches_close, assert_close, random_tokens, random_vector
from ..support.parity import perturb

PRE = "blocks.1.hook_resid_pre"
TOKENS = random_tokens(2, 5)
TEXTS = ["w5 w6 w7 w8", "w9"]
GREEDY = {"do_sample": False, "verbose": False}
REFUSED = {name: reason for names, reason in MEMBERS.items() for name in names.split()}


def test_every_public_member_is_ours_or_inherited_or_refused_with_its_reason(llama):
    assert isinstance(llama, TransformerBridge)
    # transformers puts `smart_apply` on every nn.Module.
    members = {name for name in dir(TransformerBridge) if not name.startswith("_")} - {"smart_apply"}
    owners = {name: next(base for base in VLLMBridge.__mro__ if name in vars(base)) for name in members}
    assert {name for name, base in owners.items() if not base.__module__.startswith("transformer_lens_vllm")} == set(
        INHERITED
    )
    # `state_dict` serves a module that holds the bridge.
    assert {name for name, base in owners.items() if base is Refusals} | {"state_dict"} == REFUSED.keys() & members
    for name in REFUSED.keys() & members:
        with pytest.raises(NotImplementedError, match=re.escape(REFUSED[name])):
            getattr(llama, name)()
    assert getattr(llama, "original_model", None) is None
    with pytest.raises(AttributeError, match="no weight pos_embed"):
        _ = llama.W_pos


def test_each_method_hands_on_every_argument_under_its_own_name():
    (bridge,) = ast.parse(inspect.getsource(VLLMBridge)).body
    methods = [node for node in bridge.body if isinstance(node, ast.FunctionDef) and node.name[0] != "_"]
    assert len(methods) > 50
    for method in methods:
        parameters = {node.arg for node in ast.walk(method.args) if isinstance(node, ast.arg)}
        nodes = [node for statement in method.body for node in ast.walk(statement)]
        used = {node.id for node in nodes if isinstance(node, ast.Name)}
        assert parameters - {"self"} <= used, method.name

        passed = [(node.arg, node.value) for node in nodes if isinstance(node, ast.keyword)]
        for node in nodes:
            if isinstance(node, ast.Dict):
                passed += [(key.value, value) for key, value in zip(node.keys, node.values, strict=True) if key]
        for name, value in passed:
            if name in parameters and isinstance(value, ast.Name):
                assert value.id == name, method.name


def test_a_subclass_is_a_bridge_and_its_forward_serves_other_methods(llama):
    calls = []

    class Counting(VLLMBridge):
        def forward(self, *args, **kwargs):
            calls.append(args)
            return super().forward(*args, **kwargs)

    llama.__class__ = Counting
    try:
        logits = llama.run_with_hooks(TOKENS)
        assert context_of(with_frozen_hooks(llama)).backend is llama._context.backend
    finally:
        llama.__class__ = VLLMBridge
    assert len(calls) == 1
    assert_close(logits, llama(TOKENS))


def test_the_manual_lists_the_refusals():
    page = (ROOT / "docs" / "transformerlens.md").read_text()
    assert renewed(page) == page and "`hf_generate`" in page


@pytest.mark.parametrize(
    "expression",
    [
        "model.attn_head_labels",
        "model.composition_layer_indices()",
        "model.layer_types()",
        "sorted(model.block_submodules(-1))",
        "[layer for layer, _ in model.blocks_with('mlp')], model.blocks_with('mamba')",
        "model.n_params_total",
        "model.config.intermediate_size, model.dtype, model.training",
        "model.hook_aliases",
        "model.get_hook_point('blocks.9.hook_in'), model.get_hook_point('blocks.1.hook_in') is model.blocks[1].hook_in",
        "model.get_submodule('blocks.1.attn.q') is model.blocks[1].attn.q",
        "{'embed', 'blocks', 'ln_final', 'unembed'} <= dict(model.named_children()).keys()",
        "any(module.training for module in model.modules())",
        "model.QK_for_attn_layers()[1].AB",
        "model.OV_for_attn_layers()[1].AB",
        "model.stack_params_for('mlp', 'mlp.W_out')[1]",
        "model.get_params()['blocks.1.attn.W_O']",
        "model.input_to_embed('w5 w6')[0]",
        "model.input_to_embed(['w5 w6', 'w7'])[3].tolist()",
    ],
)
def test_a_member_gives_what_transformer_lens_gives(llama, llama_oracle, expression):
    ours, expected = (eval(expression, {"model": model}) for model in (llama, llama_oracle))
    if isinstance(expected, torch.Tensor):
        assert_close(ours, expected)
    else:
        assert ours == expected


def test_the_deprecated_caching_methods_fill_their_dict(llama, llama_oracle):
    everything, some = {}, {}
    with pytest.warns(DeprecationWarning):
        llama.cache_all(everything)
        llama.cache_some(some, lambda name: name == PRE)
    llama(TOKENS)
    assert list(some) == [PRE]
    assert_caches_close(everything, llama_oracle.run_with_cache(TOKENS)[1])


@pytest.mark.parametrize("where", ["output", "input"])
@pytest.mark.parametrize("path", ["blocks.1", "blocks.1.attn", "blocks.1.mlp", "blocks.1.attn.v", "ln_final"])
def test_a_module_takes_a_hook(llama, llama_oracle, path, where):
    modules = [model.get_submodule(path) for model in (llama, llama_oracle)]
    try:
        for module in modules:
            module.add_hook(perturb, where)
        assert_close(llama(TOKENS), llama_oracle(TOKENS))
    finally:
        for module in modules:
            module.remove_hooks()
    assert not llama.list_hooks()


def test_a_move_is_accepted_only_if_it_changes_nothing(llama):
    assert llama.to(llama.device, torch.float32).to(llama.W_U).to(dtype=llama.dtype).float().eval() is llama
    llama.zero_grad()
    for move in (llama.half, llama.double, llama.bfloat16, lambda: llama.to("meta"), lambda: llama.type(torch.half)):
        with pytest.raises(NotImplementedError, match="Boot another"):
            move()


def test_a_module_that_holds_a_bridge_moves_trains_and_saves_its_own_parts(llama, llama_oracle):
    holder = torch.nn.ModuleDict({"model": llama, "probe": torch.nn.Linear(2, 2)})
    try:
        assert holder.half().cpu().train().model.training
    finally:
        holder.eval()
    holder.load_state_dict(holder.state_dict())
    assert list(holder.state_dict()) == list(dict(holder.named_parameters())) == ["probe.weight", "probe.bias"]
    assert copy.deepcopy(holder).model is llama and "VLLMBridge(" in str(holder) and str(llama) == repr(llama)
    assert_close(llama(TOKENS), llama_oracle(TOKENS))


@pytest.mark.parametrize("prompts", [TEXTS[0], TEXTS, TOKENS], ids=["text", "texts", "tokens"])
@pytest.mark.parametrize("size", [1, 3, 25])
def test_generate_stream_yields_the_same_chunks(llama, llama_oracle, prompts, size):
    async def inside_a_notebooks_loop():
        return list(llama.generate_stream(prompts, 7, size, **GREEDY))

    ours, expected = (
        asyncio.run(inside_a_notebooks_loop()),
        list(llama_oracle.generate_stream(prompts, 7, size, **GREEDY)),
    )
    assert [x.tolist() if torch.is_tensor(x) else x for x in ours] == [
        x.tolist() if torch.is_tensor(x) else x for x in expected
    ]


@settings(max_examples=10)
@given(size=st.integers(1, 9), seed=st.integers(0, 99), reply_only=st.booleans())
def test_the_chunks_of_rows_that_end_apart_join_up(_llama, size, seed, reply_only):
    options = {"seed": seed, "eos_token_id": list(range(60)), "reply_only": reply_only, "n": 2}
    chunks = _llama.generate_stream(TEXTS, 8, size, return_type="tokens", **options)
    assert torch.equal(torch.cat(list(chunks), dim=1), _llama.generate(TEXTS, 8, return_type="tokens", **options))
    texts = zip(*_llama.generate_stream(TEXTS, 8, size, **options), strict=True)
    assert list(map("".join, texts)) == _llama.generate(TEXTS, 8, **options)


def test_a_stream_that_is_left_stops_its_generation(llama):
    before = llama.step_counts.tokens
    stream = llama.generate_stream("w5", 500, 1, stop_at_eos=False)
    assert next(stream).startswith("w5")
    stream.close()
    assert llama("w5").shape == (1, 2, 320) and llama.step_counts.tokens - before < 500


def test_without_the_kv_cache_the_tokens_are_the_same(llama):
    options = {"seed": 3, "return_type": "tokens", "fwd_hooks": [(PRE, edits.Add(random_vector(128)))]}
    assert torch.equal(llama.generate(TEXTS, use_past_kv_cache=False, **options), llama.generate(TEXTS, **options))


def test_without_the_kv_cache_a_python_hook_sees_the_whole_sequence(llama, llama_oracle):
    widths = []

    def steer_the_last(x, hook):
        widths.append(x.shape[1])
        return torch.cat([x[:, :-1], x[:, -1:] + 3 * random_vector(128).to(x.device)], dim=1)

    options = {"use_past_kv_cache": False, "return_type": "tokens", **GREEDY}
    with llama.hooks([(PRE, steer_the_last)]), llama_oracle.hooks([(PRE, steer_the_last)]):
        ours = llama.generate(TEXTS, 6, **options)
        assert widths == list(range(5, 11))
        assert ours.tolist() == llama_oracle.generate(TEXTS, 6, **options).tolist()
        ends = {"eos_token_id": int(ours[1, 6]), **options}
        assert llama.generate(TEXTS, 6, **ends).tolist() == llama_oracle.generate(TEXTS, 6, **ends).tolist()
        with pytest.raises(NotImplementedError, match="return_cache"):
            llama.generate(TEXTS, return_cache=True, **options)
        with pytest.raises(NotImplementedError, match="Only `generate`"):
            llama.generate_stream(TEXTS, **options)
