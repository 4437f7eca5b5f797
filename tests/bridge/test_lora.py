"""LoRA per request, against PEFT."""

import asyncio
import os
import shutil
import threading

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM
from vllm import SamplingParams

from transformer_lens_vllm import VLLMBridge

from ..support import HAS_GPU, TINY_CONFIGS, assert_close, edit_json, random_tokens
from ..support.adapters import DTYPE, TOLERANCE, make_adapter
from ..support.families import assert_own_gradients, boot, save_family
from ..support.hub import private_hub

TOKENS = random_tokens(1, 40)
MID = "blocks.2.hook_resid_pre"


def other_llama(**changes):
    config = TINY_CONFIGS["llama"]()
    config.update(changes)
    return AutoModelForCausalLM.from_config(config)


def assert_matches_peft(bridge, base, folder):
    expected = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)(TOKENS).logits
    assert_close(bridge(TOKENS, lora=folder), expected, TOLERANCE)


@pytest.fixture(scope="module")
def bridge(tiny):
    with VLLMBridge.from_pretrained(tiny("llama"), dtype=DTYPE, enable_lora=True, max_loras=2, block_size=32) as bridge:
        yield bridge


def test_base_and_adapters_in_one_batch(bridge, tiny, tmp_path):
    folders = [None, tmp_path / "a", None, tmp_path / "b", tmp_path / "c"]
    base = AutoModelForCausalLM.from_pretrained(tiny("llama"))
    models = [make_adapter(tiny("llama"), folder, seed) if folder else base for seed, folder in enumerate(folders)]
    tokens, replays = random_tokens(1, 70), bridge.step_counts.graph_replays
    logits, cache = bridge.run_with_cache(tokens.repeat(5, 1), names_filter=MID, lora=folders)
    grown, grown_cache = bridge.generate(
        tokens.repeat(5, 1), 4, stop_at_eos=False, lora=folders, return_cache=True, names_filter=MID
    )
    last = bridge(tokens.repeat(5, 1), positions=[-1] * 5, lora=folders)
    scores = bridge.score(grown[:, :70], grown[:, 70:], lora=folders)
    for row, model in enumerate(models):
        expected = model(grown[row, None].cpu(), output_hidden_states=True)
        assert_close(logits[row], expected.logits[0, :70], TOLERANCE)
        assert_close(last[row], expected.logits[0, 69:70], TOLERANCE)
        assert_close(scores[row], expected.logits[0, 69:73].log_softmax(-1)[range(4), grown[row, 70:].cpu()], TOLERANCE)
        assert_close(cache[MID][row], expected.hidden_states[2][0, :70], TOLERANCE)
        assert_close(grown_cache[MID][row], expected.hidden_states[2][0], TOLERANCE)
    assert (logits[0] - logits[1]).norm() > 0.1 * logits[0].norm()
    assert (bridge.step_counts.graph_replays > replays) == HAS_GPU


@pytest.mark.parametrize("adapted", [(False, False), (True, False, True)])
def test_log_probabilities_of_prompts(bridge, tiny, tmp_path, adapted):
    models = {
        False: AutoModelForCausalLM.from_pretrained(tiny("llama")),
        True: make_adapter(tiny("llama"), tmp_path, 0),
    }
    prompts = [random_tokens(9 - 3 * row, seed=row).tolist() for row in range(len(adapted))]
    params = SamplingParams(max_tokens=2, prompt_logprobs=1)
    _, found = bridge.generate(prompts, sampling_params=params, lora=[tmp_path if each else None for each in adapted])
    for row, prompt in enumerate(prompts):
        expected = models[adapted[row]](torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
        assert_close(found.values[row, 1 - len(prompt) :], expected[range(len(expected)), prompt[1:]], TOLERANCE)


def test_a_hub_name_is_fetched_once_and_keeps_its_revision(tiny, tmp_path, monkeypatch):
    first = make_adapter(tiny("llama"), tmp_path / "first", 0)
    make_adapter(tiny("llama"), tmp_path / "second", 1)
    (tmp_path / "first/optimizer.pt").write_bytes(bytes(100))
    options = {"dtype": DTYPE, "enable_lora": True, "enforce_eager": True, "hf_token": "secret"}
    with boot(tiny("llama"), **options) as bridge, private_hub("secret", tmp_path / "cache", monkeypatch) as hub:
        hub.push(tmp_path / "first")
        assert_close(bridge(TOKENS, lora="owner/name"), first(TOKENS).logits, TOLERANCE)
        assert sorted(hub.downloaded) == ["adapter_config.json", "adapter_model.safetensors"]
        hub.push(tmp_path / "second")
        n_requests = hub.n_requests
        assert_close(bridge(TOKENS, lora="owner/name"), first(TOKENS).logits, TOLERANCE)
        assert hub.n_requests == n_requests


@pytest.mark.parametrize("recompute", [False, True])
def test_each_prompt_has_the_gradients_of_its_own_adapter(bridge, tiny, tmp_path, monkeypatch, recompute):
    monkeypatch.setattr(bridge, "recompute", recompute)
    # More adapters than the engine has slots for, or keeps in memory.
    folders = [tmp_path / "a", None, *(tmp_path / name for name in "bcd")]
    base = AutoModelForCausalLM.from_pretrained(tiny("llama"))
    models = [make_adapter(tiny("llama"), folder, seed) if folder else base for seed, folder in enumerate(folders)]
    prompts = [random_tokens(length, seed=length).tolist() for length in (9, 30, 2, 17, 5)]

    def give_the_slots_away():
        bridge(TOKENS.repeat(2, 1), lora=folders[2:4])

    assert_own_gradients(bridge, models, prompts, TOLERANCE * 2, give_the_slots_away, lora=folders)


def test_an_adapter_acts_on_top_of_edited_weights(bridge, tiny, tmp_path):
    model = make_adapter(tiny("llama"), tmp_path, 0)
    model.get_base_model().model.layers[1].mlp.down_proj.base_layer.weight.data.neg_()
    try:
        bridge.blocks[1].mlp.W_out.neg_()
        assert_close(bridge(TOKENS, lora=tmp_path), model(TOKENS).logits, TOLERANCE)
    finally:
        bridge.reset_weights()


def test_what_an_adapter_would_make_wrong_is_refused(bridge, tiny, tmp_path):
    make_adapter(tiny("llama"), tmp_path / "fine", 0)
    make_adapter(tiny("llama"), tmp_path / "head", 0, targets=["lm_head"])
    make_adapter(tiny("llama"), tmp_path / "wide", 0, rank=64)
    expected = bridge("w5")
    bridge.set_use_attn_result(True)
    for folder, error, message in [
        ("fine", NotImplementedError, "hook_result.*base weights"),
        ("head", NotImplementedError, "lm_head"),
        ("wide", ValueError, "max_lora_rank=64"),
        ("missing", FileNotFoundError, "adapter_config.json"),
    ]:
        with pytest.raises(error, match=message):
            bridge.run_with_cache("w5", lora=tmp_path / folder)
        bridge.set_use_attn_result(False)
    assert_close(bridge("w5"), expected, TOLERANCE)


@pytest.mark.parametrize(
    ("trained_on", "message"),
    [
        (lambda: other_llama(num_hidden_layers=5), "no module.*layers.4"),
        (lambda: other_llama(intermediate_size=96), "another width"),
        (lambda: other_llama(intermediate_size=256), "another width"),
        (lambda: other_llama(num_key_value_heads=1), "v_proj.*another width"),
    ],
    ids=["deeper", "narrower", "wider", "fewer KV heads"],
)
def test_an_adapter_of_another_model_is_refused_each_time(bridge, tiny, tmp_path, trained_on, message):
    make_adapter(trained_on(), tmp_path, 0)
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            bridge(TOKENS, lora=tmp_path)
    make_adapter(tiny("llama"), tmp_path, 0)
    assert_matches_peft(bridge, tiny("llama"), tmp_path)


def test_an_adapter_trained_without_the_head_is_applied_or_refused(bridge, tiny, tmp_path):
    """Which of the two depends on whether this vLLM's code for the model maps its names."""
    model = make_adapter(AutoModel.from_pretrained(tiny("llama")), tmp_path, 0)
    try:
        final = bridge.run_with_cache(TOKENS, names_filter="unembed.hook_in", lora=tmp_path)[1]["unembed.hook_in"]
    except ValueError as error:
        assert "no module" in str(error) and "layers.0" in str(error)
    else:
        assert_close(final, model(TOKENS).last_hidden_state, TOLERANCE)


@pytest.mark.parametrize(
    "changes",
    [
        {"init_lora_weights": "pissa_niter_4"},
        {"init_lora_weights": "olora"},
        {"alora_invocation_tokens": [5]},
        {"lora_bias": True},
        {"bias": "all"},
        {"layer_replication": [[0, 2], [1, 4]]},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"trainable_token_indices": [0]},
        {"peft_type": "ADALORA"},
        {"an_option_to_come": True},
    ],
    ids=str,
)
def test_options_that_vllm_does_not_apply_are_named(bridge, tiny, tmp_path, changes):
    make_adapter(tiny("llama"), tmp_path, 0)
    edit_json(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(NotImplementedError, match=next(iter(changes))):
        bridge(TOKENS, lora=tmp_path)


@pytest.mark.parametrize(
    "changes",
    [{"r": 4}, {"target_modules": ["q_proj"]}, {"layers_to_transform": 0}, {"exclude_modules": ".*o_proj"}],
    ids=str,
)
def test_a_config_that_disagrees_with_the_tensors_is_refused(bridge, tiny, tmp_path, changes):
    make_adapter(tiny("llama"), tmp_path, 0)
    edit_json(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(ValueError, match=r"rank 4|out of its targets"):
        bridge(TOKENS, lora=tmp_path)


def test_half_a_pair_is_refused(bridge, tiny, tmp_path):
    make_adapter(tiny("llama"), tmp_path, 0)
    path = tmp_path / "adapter_model.safetensors"
    save_file({key: x.clone() for key, x in load_file(path).items() if "2.self_attn.v_proj.lora_B" not in key}, path)
    with pytest.raises(ValueError, match=r"2.self_attn.v_proj.*pair"):
        bridge(TOKENS, lora=tmp_path)


def test_an_adapter_that_changed_is_loaded_again(bridge, tiny, tmp_path):
    a, b = (tmp_path / name / "adapter_model.safetensors" for name in "ab")
    for seed, weights in enumerate((a, b)):
        make_adapter(tiny("llama"), weights.parent, seed, layers_to_transform=[0, 2])
        os.utime(weights, (1, 1))
    assert_matches_peft(bridge, tiny("llama"), a.parent)
    edit_json(a.parent / "adapter_config.json", lora_alpha=6, use_rslora=True)
    assert_matches_peft(bridge, tiny("llama"), a.parent)
    shutil.copy2(b, a)
    assert_matches_peft(bridge, tiny("llama"), a.parent)


def test_a_call_keeps_its_adapters_when_their_files_are_overwritten(tiny, tmp_path):
    folders = [tmp_path / name for name in "abc"]
    models = [make_adapter(tiny("llama"), folder, seed) for seed, folder in enumerate(folders)]
    make_adapter(tiny("llama"), tmp_path / "other", 9)

    def overwrite(tokens, logits):
        for folder in folders[1:]:
            shutil.copyfile(tmp_path / "other" / "adapter_model.safetensors", folder / "adapter_model.safetensors")
        return logits

    async def overwritten_while_it_waits(bridge):
        def hold(x, hook):
            begun.set()
            release.wait(30)

        begun, release = threading.Event(), threading.Event()
        first = asyncio.create_task(bridge.arun_with_cache(TOKENS, names_filter=MID, fwd_hooks=[(MID, hold)]))
        await asyncio.to_thread(begun.wait, 30)
        second = asyncio.create_task(bridge.arun_with_cache(TOKENS, names_filter=MID, lora=folders[1]))
        await asyncio.sleep(0.5)
        overwrite(None, None)
        release.set()
        await first
        await second

    with VLLMBridge.from_pretrained(tiny("llama"), dtype=DTYPE, enable_lora=True, max_loras=1) as bridge:
        options = {"stop_at_eos": False, "return_cache": True, "names_filter": MID, "logits_processors": [overwrite]}
        grown, cache = bridge.generate(TOKENS.repeat(3, 1), 2, lora=folders, **options)
        for row, model in enumerate(models):
            expected = model(grown[row, None].cpu(), output_hidden_states=True).hidden_states[2][0]
            assert_close(cache[MID][row], expected, TOLERANCE)
        with pytest.raises(RuntimeError, match="was changed after this call"):
            asyncio.run(overwritten_while_it_waits(bridge))
        assert_matches_peft(bridge, tiny("llama"), folders[1])


def test_an_adapter_may_reach_into_a_vision_tower(tmp_path):
    base = save_family("gemma3_wrapped", tmp_path / "base")
    make_adapter(base, tmp_path / "whole", 0, targets=["q_proj", "v_proj"])
    assert any("vision" in key for key in load_file(tmp_path / "whole/adapter_model.safetensors"))
    text = AutoModelForCausalLM.from_config(AutoModelForCausalLM.from_pretrained(base).config.text_config)
    make_adapter(text, tmp_path / "text", 0)
    # vLLM refuses float16 for Gemma 3.
    dtype, tolerance = ("bfloat16", 5e-2) if HAS_GPU else (DTYPE, TOLERANCE)
    with boot(base, dtype=dtype, enable_lora=True, enforce_eager=True) as bridge:
        model = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "whole")
        assert_close(bridge(TOKENS, lora=tmp_path / "whole"), model(TOKENS).logits, tolerance)
        with pytest.raises(ValueError, match="no module"):
            bridge(TOKENS, lora=tmp_path / "text")


@pytest.mark.slow
@pytest.mark.usefixtures("ranks")
def test_a_failed_load_leaves_nothing_on_any_rank(tiny, tmp_path):
    base = tiny("llama_one_kv_head")
    model = make_adapter(base, tmp_path / "fine", 0)
    make_adapter(tiny("llama"), tmp_path / "wide", 0)
    with boot(base, dtype=DTYPE, enable_lora=True, tensor_parallel_size=2, enforce_eager=True) as bridge:
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"v_proj.*another width"):
                bridge(TOKENS, lora=tmp_path / "wide")
        assert_matches_peft(bridge, base, tmp_path / "fine")
        assert_own_gradients(bridge, [model], TOKENS.tolist(), TOLERANCE * 2, lora=tmp_path / "fine")
