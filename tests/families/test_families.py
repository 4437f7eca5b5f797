"""Every family against Hugging Face, on a tiny random checkpoint."""

import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from vllm import ModelRegistry

from transformer_lens_vllm import edits
from transformer_lens_vllm.authoring.judge import boot_uncompared
from transformer_lens_vllm.authoring.table import hooks_of
from transformer_lens_vllm.authoring.tiny import save_tiny
from transformer_lens_vllm.cli import main
from transformer_lens_vllm.engine.boot.config_keys import is_audited
from transformer_lens_vllm.protocol.overlay import known_overlays, load_overlay
from transformer_lens_vllm.protocol.sites import FLAGS, all_sites, is_hook, split_site

from ..support import (
    HAS_GPU,
    assert_caches_close,
    assert_close,
    edit_json,
    random_tokens,
    relative_error,
    word_tokenizer,
)
from ..support.families import CONFIGS, NO_FLOAT32_ROUTER, assert_matches_hugging_face, boot, save_config, save_family
from ..support.images import CONFIGS as WITH_IMAGES
from ..support.sharing import assert_a_sweep_agrees

QUICK = ("gemma3", "qwen3_moe", "qwen3_5")
# vLLM 0.32 has no code of its own for these.
BACKEND_ONLY = ("phi", "olmo2", "olmo3", "gpt_neox", "gpt_neox_sequential", "smollm3", "gpt_bigcode")
# Only the backend reads this config as Hugging Face does, so it is the default.
BACKEND_BY_DEFAULT = ("stablelm_parallel",)
# The Transformers backend cannot run these.
NATIVE_ONLY = ("bloom", "gptj", "gemma4_moe", "qwen3_5", "qwen3_5_moe", "qwen3_5_wrapped", "qwen3_next", "granitemoe")
NATIVE_ONLY += tuple(family for family in CONFIGS if family.startswith(("llama4", "nemotron_h")))
# A boot compares these with Hugging Face, so whichever code runs them is judged then.
COMPARED = tuple(family for family, make in CONFIGS.items() if not is_audited(make().get_text_config().model_type))
# The CPU build has no kernel for experts with no gate.
GPU_ONLY = ("nemotron_h_moe", "nemotron_h_latent")
# On the backend these need a processor, which a tiny checkpoint lacks.
WITHOUT_PROCESSOR = ("gemma4_wrapped", "gemma4_unified", "ministral3_wrapped")
MARKS = dict.fromkeys(QUICK, ()) | dict.fromkeys(GPU_ONLY, pytest.mark.gpu)
CASES = [
    *(pytest.param(family, "auto", marks=MARKS.get(family, pytest.mark.slow)) for family in CONFIGS),
    *(
        pytest.param(family, "transformers", marks=pytest.mark.slow)
        for family in CONFIGS
        if family not in (*BACKEND_ONLY, *BACKEND_BY_DEFAULT, *NATIVE_ONLY, *WITHOUT_PROCESSOR, *COMPARED)
    ),
]
TOKENS = random_tokens(1, 12)
# The CPU build's bfloat16 attention shrinks its output by about half a percent. In these families the check reports
# that, rightly, at some `hook_scale`, where rounding averages out and a bias does not. Every other row must pass.
BIASED_IN_BFLOAT16 = () if HAS_GPU else ("gemma3", "qwen3_moe", "qwen3_5_moe")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda family: save_family(family, tmp_path_factory.mktemp(family)))


@pytest.mark.parametrize(("family", "backend"), CASES)
def test_family(checkpoint, family, backend):
    folder = checkpoint(family)
    backend = None if family in BACKEND_BY_DEFAULT else backend
    # The boot's own comparison would repeat the first of these checks, and take away what fails it.
    with boot(folder, boot_uncompared, model_impl=backend, skip_tokenizer_init=family != "gemma3_wrapped") as bridge:
        biased = bridge.cfg.dtype == torch.bfloat16 and family in BIASED_IN_BFLOAT16
        assert_matches_hugging_face(bridge, folder, but_scales=biased)
        assert_hooks_are_those_of_the_manual(bridge)
        assert_stream_adds_up(bridge, folder)
        assert_edits_act_and_identities_do_not(bridge)
        assert_a_sweep_agrees(bridge, 1e-3 if bridge.cfg.dtype == torch.float32 else 0.06)
        assert_a_branchs_input_is_that_of_its_projections(bridge)
        assert_processed_weights_give_the_processed_activations(bridge)
        assert_a_branchs_input_is_that_of_its_projections(bridge)
        assert_weight_edits_act_as_hooks_would(bridge)


def assert_hooks_are_those_of_the_manual(bridge):
    overlay = load_overlay(bridge.coverage.overlay)
    present = {split_site(hook)[1] for hook in bridge.coverage}
    # One checkpoint of these has either neurons or experts, say, and never all that the family can have.
    has_a_part = overlay.name in ("gemma4", "qwen3_5", "nemotron_h", "falcon", "granitemoehybrid", "lfm2")
    assert present <= hooks_of(overlay) if has_a_part else present == hooks_of(overlay)
    assert [why for why in bridge.coverage.absent.values() if "boot check" in why] == []
    for hook in filter(is_hook, all_sites(bridge.cfg.n_layers)):
        if hook not in bridge.hook_dict:
            with pytest.raises(KeyError, match=f"has no '{hook}': (?!the overlay names)"):
                bridge.run_with_cache(TOKENS, names_filter=hook)


def assert_stream_adds_up(bridge, folder):
    _, cache = bridge.run_with_cache(TOKENS)
    conventions = load_overlay(bridge.coverage.overlay).conventions
    weights = load_file(f"{folder}/model.safetensors")
    tolerance = 1e-5 if bridge.cfg.dtype == torch.float32 else 0.01
    for layer, block in enumerate(bridge.blocks):
        pre, attn, mlp, per_layer, post = (
            cache.cache_dict.get(f"blocks.{layer}.hook_{name}", torch.tensor(0)).float()
            for name in ("resid_pre", "attn_out", "mlp_out", "per_layer_out", "resid_post")
        )
        if layer:
            assert torch.equal(cache["resid_post", layer - 1], cache["resid_pre", layer])
        if conventions.residual == "post_ln":
            total = block.ln2(block.ln1(pre + attn) + mlp)
        else:
            total = pre + attn + mlp + per_layer
        if conventions.scales_stream:
            total = total * next(x.item() for name, x in weights.items() if name.endswith(f".{layer}.layer_scalar"))
        assert_close(total, post, tolerance, f"layer {layer}")


def assert_edits_act_and_identities_do_not(bridge):
    for flag in set(FLAGS.values()):
        setattr(bridge.cfg, flag, True)
    clean = bridge(TOKENS)
    copies = [(hook, lambda x, hook: x.clone()) for hook in bridge.coverage if bridge.coverage.sites[hook].writable]
    assert torch.equal(bridge.run_with_hooks(TOKENS, fwd_hooks=copies), clean)
    # Each kind of hook once, in the last layer that has it.
    for hook in {split_site(hook)[1]: hook for hook, _ in copies}.values():
        assert relative_error(bridge.run_with_hooks(TOKENS, fwd_hooks=[(hook, disturb)]), clean) > 1e-4, hook


def assert_processed_weights_give_the_processed_activations(bridge):
    raw = bridge(TOKENS).log_softmax(dim=-1)
    bridge.enable_compatibility_mode(disable_warnings=True)
    logits, cache = bridge.run_with_cache(TOKENS, names_filter=[*bridge.coverage, "unembed.hook_out"])
    tolerance = 1e-4 if bridge.cfg.dtype == torch.float32 else 0.03
    assert_close(logits.log_softmax(dim=-1), raw, tolerance)
    post_ln = load_overlay(bridge.coverage.overlay).conventions.residual == "post_ln"
    # Input, the weights' module and letter, output.
    layers = [("unembed.hook_in", bridge.unembed, "U", "unembed.hook_out")]
    for number, block in enumerate(bridge.blocks):
        at = f"blocks.{number}."
        mlp_norm = "ln1" if bridge.cfg.parallel_attn_mlp and not hasattr(block, "ln2") else "ln2"
        attn_in, mlp_in = ("hook_resid_pre", "hook_resid_mid") if post_ln else ("ln1.hook_out", f"{mlp_norm}.hook_out")
        gated = at + "mlp.hook_pre_linear" in bridge.coverage
        attn, mlp = getattr(block, "attn", None), getattr(block, "mlp", None)
        layers += [(at + attn_in, attn, letter, f"{at}attn.hook_{letter.lower()}") for letter in "QKV"]
        layers.append((at + "attn.hook_z", attn, "O", at + "attn.o.hook_out"))
        layers.append((at + mlp_in, mlp, "gate" if gated else "in", at + "mlp.hook_pre"))
    for source, module, letter, target in layers:
        if source in cache.cache_dict and target in cache.cache_dict:
            x, weight, bias = cache[source].float(), *(getattr(module, f"{kind}_{letter}").float() for kind in "Wb")
            product = "bphd,hdm->bpm" if letter == "O" else "bpm,hmd->bphd" if letter in "QKV" else "bpm,md->bpd"
            assert_close(cache[target], torch.einsum(product, x, weight) + bias, tolerance, target)


def assert_weight_edits_act_as_hooks_would(bridge):
    exact = bridge.cfg.dtype == torch.float32
    inputs = {"W_O": "hook_z", "W_out": "hook_post"}
    parts = [(*name.rpartition(".")[::2], weight) for name, weight in bridge.named_parameters()]
    writers = {f"{module}.{inputs[leaf]}": weight for module, leaf, weight in parts if leaf in inputs}
    clean = bridge(TOKENS)
    expected = bridge.run_with_hooks(TOKENS, fwd_hooks=[(hook, edits.Scale(-1.0)) for hook in writers])
    for weight in writers.values():
        weight.neg_()
    assert_close(bridge(TOKENS), expected, 1e-4 if exact else 0.05)
    # Processed embeddings are untied, for the sampler too.
    bridge.W_E.neg_()
    token = bridge.generate(TOKENS, 1, do_sample=False, stop_at_eos=False, return_type="tokens")[0, -1]
    assert token in bridge(TOKENS)[0, -1].topk(1 if exact else 5).indices
    bridge.reset_weights()
    assert torch.equal(bridge(TOKENS), clean)


def assert_a_branchs_input_is_that_of_its_projections(bridge):
    assert torch.equal(bridge.run_with_cache(TOKENS, names_filter="embed.hook_in")[1]["embed.hook_in"].cpu(), TOKENS)
    for branch, roles in (("blocks.1.attn", "qkv"), ("blocks.1.mlp", ("gate", "in"))):
        if parts := [name for role in roles if (name := f"{branch}.{role}.hook_in") in bridge.hook_dict]:
            hooks = ([(name, disturb) for name in names] for names in ([f"{branch}.hook_in"], parts, []))
            whole, by_parts, clean = (bridge.run_with_hooks(TOKENS, each) for each in hooks)
            assert relative_error(by_parts, whole) < 1e-5 < relative_error(clean, whole), branch


def disturb(x, hook):
    if hook.name.endswith("hook_scale"):
        # Any modest factor would be undone by Gemma 4's norms on queries, keys and values.
        return x * 1e4
    if hook.name.endswith("indices"):
        return (x + 1) % 8
    return x.roll(1, dims=2 if hook.name.endswith(("scores", "pattern")) else 1)


@pytest.mark.slow
def test_our_own_gptj_for_a_vllm_that_has_none(checkpoint, monkeypatch):
    ours = {"GPTJForCausalLM": "transformer_lens_vllm.vllm_compat.loading.gptj:GPTJForCausalLM"}
    monkeypatch.setitem(ModelRegistry.models, "GPTJForCausalLM", ModelRegistry.models["GPTJForCausalLM"])
    monkeypatch.setattr("vllm.config.model._REGISTERED_MODEL_CLASS_OVERRIDES", set())
    with boot(checkpoint("gptj"), model_class_overrides=ours) as bridge:
        assert_matches_hugging_face(bridge, checkpoint("gptj"))


@pytest.mark.slow
def test_kimi_k2_runs_with_none_of_its_own_code(checkpoint, tmp_path, capsys):
    config = Path(shutil.copytree(checkpoint("deepseek_v3"), tmp_path / "kimi")) / "config.json"
    own_code = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    edit_json(config, model_type="kimi_k2", auto_map=own_code)
    assert main(["check-overlay", str(config.parent)]) == 0
    assert "Overlay 'deepseek_v2'" in capsys.readouterr().out
    assert transformers.DeepseekV3Config.model_type == "deepseek_v3"


def test_every_shipped_overlay_has_a_checkpoint_here():
    configs = [make().get_text_config() for make in CONFIGS.values()]
    configs += [config for make in WITH_IMAGES.values() for config in (make(), make().get_text_config())]
    for overlay in known_overlays():
        for kind in overlay.model_types:
            # These are DeepSeek-V3's and Mistral's checkpoints under other names.
            assert kind in ("kimi_k2", "transformer") or any(
                config.model_type == kind and overlay.applies_to(config) for config in configs
            ), kind


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_wrapper_has_the_bare_models_hooks(checkpoint, family):
    with boot(checkpoint(family)) as bare, boot(checkpoint(f"{family}_wrapped")) as wrapped:
        assert "language_model" in wrapped.coverage.sites["blocks.0.hook_resid_pre"].path
        assert list(wrapped.hook_dict) == list(bare.hook_dict)
        shapes = [(each.cfg.n_layers, each.cfg.n_heads, each.cfg.d_head, each.W_U.shape) for each in (bare, wrapped)]
        assert shapes[0] == shapes[1]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_moe"])
def test_half_precision(checkpoint, family):
    with boot(checkpoint(family), dtype="bfloat16") as bridge:
        assert_matches_hugging_face(bridge, checkpoint(family), but_scales=family in BIASED_IN_BFLOAT16)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4", "gpt_oss", "llama4", "nemotron_h"])
def test_chunked_prefill_gives_the_same_values(checkpoint, family):
    prompts = [random_tokens(length, seed=length).tolist() for length in (37, 5, 21)]
    with boot(checkpoint(family)) as whole, boot(checkpoint(family), max_num_batched_tokens=16, max_num_seqs=4) as cut:
        before = cut.step_counts.eager
        assert_caches_close(cut.run_with_cache(prompts)[1], whole.run_with_cache(prompts)[1])
        assert cut.step_counts.eager - before >= 4


@pytest.mark.slow
@pytest.mark.usefixtures("ranks")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma4_moe", {"tensor_parallel_size": 2}),
        # vLLM sums these families' branches over the ranks in the block.
        ("falcon_grouped", {"tensor_parallel_size": 2}),
        ("cohere2", {"tensor_parallel_size": 2}),
        # Its queries and keys are normalised across the ranks.
        ("minimax_m2", {"tensor_parallel_size": 2}),
        ("gpt2", {"pipeline_parallel_size": 2, "model_impl": "transformers"}),
    ],
)
def test_two_ranks(checkpoint, family, options):
    with boot(checkpoint(family), boot_uncompared, **options) as bridge:
        assert_matches_hugging_face(bridge, checkpoint(family))


@pytest.mark.slow
@pytest.mark.skipif(NO_FLOAT32_ROUTER, reason="a router in float32 needs the `cutlass` package")
def test_routing_edits_mean_what_they_do_in_transformer_lens(checkpoint):
    from transformer_lens.model_bridge import TransformerBridge

    def boost(weights, hook):
        return weights + 0.7 * (torch.arange(8, device=weights.device) == 3)

    def halve_first(weights, hook):
        return torch.where(weights == weights.max(dim=-1, keepdim=True).values, weights / 2, weights)

    def redirect(indices, hook):
        return torch.where(indices == 2, 5, indices)

    folder = checkpoint("mixtral")
    weights, indices = (f"blocks.1.mlp.hook_expert_{leaf}" for leaf in ("weights", "indices"))
    oracle = TransformerBridge.boot_transformers(folder, device="cpu", tokenizer=word_tokenizer())
    with boot(folder) as bridge:
        clean, cache = bridge.run_with_cache(TOKENS)
        _, expected = oracle.run_with_cache(TOKENS)
        for name in (weights, indices, "blocks.1.mlp.gate.hook_out"):
            assert_close(cache[name][0], expected[name].reshape(12, -1), what=name)
        for hooks in ([(weights, boost)], [(weights, halve_first)], [(indices, redirect)]):
            edited = bridge.run_with_hooks(TOKENS, fwd_hooks=hooks)
            assert relative_error(edited, clean) > 0.01
            assert_close(edited, oracle.run_with_hooks(TOKENS, fwd_hooks=hooks))

        with bridge.hooks(fwd_hooks=[("blocks.1.mlp.hook_router_logits", edits.Add(50 * torch.eye(8)[6]))]):
            assert (bridge.run_with_cache(TOKENS)[1][indices][..., 0] == 6).all()
        with pytest.raises(RuntimeError, match="expert outside 0 to 7"):
            bridge.run_with_hooks(TOKENS, fwd_hooks=[(indices, lambda x, hook: x + 8)])
        assert torch.equal(bridge(TOKENS), clean)


def test_linear_attention_has_no_pattern_and_its_long_prompts_are_hooked_whole(checkpoint):
    with boot(checkpoint("qwen3_5"), n_ctx=1024) as bridge:
        tokens, site = random_tokens(2, 300), "blocks.0.hook_attn_out"
        by_hand = bridge.run_with_hooks(tokens, fwd_hooks=[(site, lambda x, hook: x * 0.5)])
        assert_close(by_hand, bridge.run_with_hooks(tokens, fwd_hooks=[(site, edits.Scale(0.5))]))
        assert [hook for hook in bridge.coverage if "pattern" in hook] == [
            f"blocks.{n}.attn.hook_pattern" for n in (1, 3)
        ]
        with pytest.raises(KeyError, match="linear attention"):
            bridge.run_with_cache(TOKENS, names_filter="blocks.0.attn.hook_pattern")


@pytest.mark.slow
def test_blocks_of_one_branch_have_transformer_lens_names_and_decomposition(checkpoint):
    from transformer_lens.model_bridge import TransformerBridge

    folder = checkpoint("nemotron_h")
    oracle = TransformerBridge.boot_transformers(folder, device="cpu", tokenizer=word_tokenizer())
    leaves = ("hook_in", "norm.hook_scale", "norm.hook_normalized", "norm.hook_out", "mixer.hook_in", "hook_mixer_out")
    names = [f"blocks.{layer}.{leaf}" for layer in range(4) for leaf in leaves]
    _, expected = oracle.run_with_cache(TOKENS)
    with boot(folder) as bridge:
        _, cache = bridge.run_with_cache(TOKENS, names_filter=names)
        for name in names:
            assert_close(cache[name], expected[name], what=name)
        hooks = [(f"blocks.{layer}.mixer.hook_out", disturb) for layer in range(3)]
        assert_close(bridge.run_with_hooks(TOKENS, fwd_hooks=hooks), oracle.run_with_hooks(TOKENS, fwd_hooks=hooks))
        _, cache = bridge.run_with_cache(TOKENS)
        assert_close(cache.decompose_resid(apply_ln=True), expected.decompose_resid(apply_ln=True))
        assert_close(bridge.blocks[1].mlp(expected["blocks.1.norm.hook_out"]), cache["mlp_out", 1])
        assert not bridge.accumulated_bias(4).any()
        # A prompt of one token looks like a decoding step, and must not start from an earlier request's state.
        assert_close(bridge(TOKENS[:, :1]), oracle(TOKENS[:, :1]))
        with pytest.raises(KeyError, match="has an MLP alone"):
            bridge.run_with_cache(TOKENS, names_filter="blocks.1.hook_attn_out")


@pytest.mark.slow
def test_linear_attention_runs_256_prompts_at_once(checkpoint):
    seen, tokens, site = [], random_tokens(256, 4), "blocks.3.hook_resid_post"
    with boot(checkpoint("qwen3_5")) as bridge:
        options = {"return_cache": True, "names_filter": site, "do_sample": False, "stop_at_eos": False}
        grown, cache = bridge.generate(tokens, 2, fwd_hooks=[(site, lambda x, hook: seen.append(len(x)))], **options)
        assert seen == [256] * 3
        assert_close(cache[site][-3:], bridge.run_with_cache(grown[-3:], names_filter=site)[1][site], 0.03)


@pytest.mark.slow
def test_linear_attention_reuses_prefixes_and_only_right_ones(checkpoint):
    site, steer = "blocks.3.hook_resid_post", [("blocks.0.hook_attn_out", edits.Scale(0.5))]
    with boot(checkpoint("qwen3_5"), n_ctx=2048, max_num_batched_tokens=2048) as bridge:
        block = bridge._context.backend.engine.runtime.lanes.block_size
        tokens = random_tokens(1, block + 90)
        for hooks in ([], steer):
            seen = []
            note = [(site, lambda x, hook, seen=seen: seen.append(x.shape[1]))]
            _, whole = bridge.run_with_cache(tokens, names_filter=site, fwd_hooks=hooks)
            bridge.generate(tokens, 1, stop_at_eos=False, fwd_hooks=hooks + note)
            assert seen == [block + 90]
            # Just past the block, the cached state still weighs heavily.
            for length, reuses in ((block + 40, False), (block + 1, True), (block + 3, True)):
                before = bridge.step_counts.tokens
                options = {"names_filter": site, "fwd_hooks": hooks, "pos_slice": -1, "return_type": None}
                _, last = bridge.run_with_cache(tokens[:, :length], **options)
                assert (bridge.step_counts.tokens - before < length) == reuses
                assert_close(last[site][:, 0], whole[site][:, length - 1], 0.03)


DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("qwen3_5", {"dtype": "float32"}, "do not run in float32"),
        ("deepseek_v3", {"dtype": "float16"}, "routed_scaling_factor"),
        ("phi3_longrope", {"n_ctx": 8192}, "LongRoPE.*n_ctx=4096"),
        ("llama", {"hf_overrides": DYNAMIC_ROPE}, "dynamic RoPE"),
        ("gemma4", {"pipeline_parallel_size": 2}, "per-layer embeddings"),
        ("opt", {"pipeline_parallel_size": 2, "model_impl": "transformers"}, "first pipeline stage"),
        ("granitemoe", {"hf_overrides": {"attention_bias": True}}, "attention_bias"),
        ("olmoe", {"hf_overrides": {"clip_qkv": 8.0}, "model_impl": "vllm"}, "clip_qkv"),
        ("llama4", {"model_impl": "transformers"}, "keep attention to chunks"),
        ("llama4", {"hf_overrides": {"moe_layers": [0, 1]}}, "moe_layers"),
        ("llama4", {"hf_overrides": {"layer_types": ["full_attention"] * 48}}, "layer_types"),
        ("mixtral", {"enable_eplb": True}, "numbers experts"),
    ],
)
def test_settings_that_would_give_wrong_values_are_refused(tmp_path, family, options, cause):
    save_config(CONFIGS[family](), tmp_path)
    with pytest.raises(NotImplementedError, match=cause):
        boot(tmp_path, **options)


@pytest.mark.skipif(HAS_GPU, reason="a GPU runs them")
def test_what_the_cpus_kernels_lack_for_nemotron_is_refused(checkpoint):
    with pytest.raises(NotImplementedError, match="cannot cache prefixes"):
        boot(checkpoint("nemotron_h"), enable_prefix_caching=True)
    with pytest.raises(NotImplementedError, match="experts need a GPU"):
        boot(checkpoint("nemotron_h_moe"))


@pytest.mark.slow
def test_sparse_attention_has_every_hook_while_it_keeps_every_key(tmp_path):
    folder = save_tiny(transformers.DeepseekV32Config(index_topk=64), tmp_path)
    with boot(folder, n_ctx=None) as bridge:
        assert bridge.cfg.n_ctx == 64
        assert "blocks.2.attn.hook_pattern" in bridge.coverage
        tokens = random_tokens(1, 64)
        reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert_close(bridge(tokens), reference(tokens).logits, 1e-3 if bridge.cfg.dtype == torch.float32 else 0.1)
        with pytest.raises(ValueError, match="64"):
            bridge(random_tokens(1, 65))


@pytest.mark.slow
def test_longrope_keeps_its_short_factors_by_default(checkpoint):
    with boot(checkpoint("phi3_longrope"), n_ctx=None) as bridge:
        assert bridge.cfg.n_ctx == 4096
        assert_matches_hugging_face(bridge, checkpoint("phi3_longrope"))
