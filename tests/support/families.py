"""A config for each family, at full size unless said otherwise. `save_tiny` shrinks it as `--tiny` does."""

import re
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers as hf

from transformer_lens_vllm import VLLMBridge
from transformer_lens_vllm.authoring.check import CONTEXT, GRADIENT, compare
from transformer_lens_vllm.authoring.tiny import save_tiny

from . import HAS_GPU, assert_close, random_vector, word_tokenizer

# On a GPU, vLLM needs that package for a router in float32.
NO_FLOAT32_ROUTER = HAS_GPU and find_spec("cutlass") is None

_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 48, "long_factor": [8.0] * 48}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 1024,
    "mscale": 0.707,
    "mscale_all_dim": 0.707,
}
_DEEPSEEK_V2 = {
    "first_k_dense_replace": 1,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 2.0,
    "n_group": 1,
    "topk_group": 1,
}
_GRANITE = {
    "hidden_size": 2048,
    "num_key_value_heads": 8,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.05,
    "logits_scaling": 8.0,
}
# Queries grow from position 16 on, and not from 16,384.
_MINISTRAL3_ROPE = {
    **_YARN,
    "factor": 16384.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
_SMALL_VISION = {"hidden_size": 64, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
_GEMMA4_VISION = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
_LLAMA4_VISION = {
    **_SMALL_VISION,
    **dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 64),
}
# Most of the random model's time steps are under this floor.
_NEMOTRON_H = {"head_dim": 64, "routed_scaling_factor": 2.5, "time_step_min": 0.5}
_GRANITE_HYBRID = {**_GRANITE, "mamba_n_heads": 64, "layer_types": ["linear_attention", "full_attention"] * 16}
_CONVOLUTIONS = ["conv", "full_attention"] * 16
_FALCON_H1 = {
    "hidden_size": 2048,
    "mamba_d_ssm": 2048,
    "mamba_n_heads": 32,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
    "mamba_rms_norm": True,
    "mamba_norm_before_gate": False,
    "embedding_multiplier": 5.6,
    "lm_head_multiplier": 0.04,
    "key_multiplier": 0.4,
    "attention_out_multiplier": 0.9,
    "ssm_in_multiplier": 1.25,
    "ssm_out_multiplier": 0.24,
    "ssm_multipliers": [0.35, 0.25, 0.35, 0.5, 0.35],
    "mlp_multipliers": [0.88, 0.58],
}
_QWEN3_5_VISION = {"hidden_size": 64, "num_heads": 2, "out_hidden_size": 256}


def _llama4():
    return hf.Llama4TextConfig(head_dim=64, interleave_moe_layer_step=2, rope_parameters=dict(_LLAMA3_ROPE))


def _gemma3():
    return hf.Gemma3TextConfig(head_dim=64, query_pre_attn_scalar=48)


def _qwen3_5(kind=hf.Qwen3_5TextConfig):
    rope = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10], "mrope_interleaved": True}
    return kind(rope_parameters={**rope, "partial_rotary_factor": 0.25})


CONFIGS = {
    "llama": lambda: hf.LlamaConfig(num_key_value_heads=8, head_dim=64, rope_parameters=dict(_LLAMA3_ROPE)),
    "mistral": lambda: hf.MistralConfig(head_dim=64),
    "qwen2": lambda: hf.Qwen2Config(hidden_size=2048, num_key_value_heads=4),
    "qwen3": lambda: hf.Qwen3Config(num_key_value_heads=8),
    "gemma": lambda: hf.GemmaConfig(num_key_value_heads=1, head_dim=64),
    "gemma2": lambda: hf.Gemma2Config(head_dim=64, query_pre_attn_scalar=48),
    "gemma3": _gemma3,
    "gemma3_wrapped": lambda: hf.Gemma3Config(
        text_config=_gemma3().to_dict(), vision_config=dict(_SMALL_VISION), mm_tokens_per_image=4
    ),
    "gemma4": lambda: hf.Gemma4TextConfig(
        head_dim=64,
        global_head_dim=128,
        num_kv_shared_layers=18,
        use_double_wide_mlp=True,
        final_logit_softcapping=30.0,
    ),
    "gemma4_wrapped": lambda: hf.Gemma4Config(
        text_config=CONFIGS["gemma4"]().to_dict(), vision_config=dict(_GEMMA4_VISION), audio_config=None
    ),
    "gemma4_moe": lambda: hf.Gemma4TextConfig(
        head_dim=64,
        global_head_dim=128,
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
    ),
    "phi": lambda: hf.PhiConfig(hidden_size=2560, partial_rotary_factor=0.4),
    "phi3": lambda: hf.Phi3Config(sliding_window=2047),
    "phi3_longrope": lambda: hf.Phi3Config(max_position_embeddings=131072, rope_parameters=dict(_LONG_ROPE)),
    "gpt2": lambda: hf.GPT2Config(),
    "gptj": lambda: hf.GPTJConfig(n_embd=1024, rotary_dim=16),
    "gpt_neox": lambda: hf.GPTNeoXConfig(hidden_size=4096),
    "gpt_neox_sequential": lambda: hf.GPTNeoXConfig(hidden_size=4096, use_parallel_residual=False),
    "opt": lambda: hf.OPTConfig(),
    "opt_post_ln": lambda: hf.OPTConfig(do_layer_norm_before=False, word_embed_proj_dim=384),
    "bloom": lambda: hf.BloomConfig(hidden_size=1024, n_head=16, n_layer=24),
    "olmo2": lambda: hf.Olmo2Config(hidden_size=2048),
    "olmo3": lambda: hf.Olmo3Config(hidden_size=2048),
    "granite": lambda: hf.GraniteConfig(**_GRANITE),
    "mixtral": lambda: hf.MixtralConfig(head_dim=64),
    "qwen2_moe": lambda: hf.Qwen2MoeConfig(hidden_size=1024, mlp_only_layers=[1]),
    "qwen3_moe": lambda: hf.Qwen3MoeConfig(norm_topk_prob=True, mlp_only_layers=[1]),
    "gpt_oss": lambda: hf.GptOssConfig(),
    "deepseek_v2": lambda: hf.DeepseekV2Config(**_DEEPSEEK_V2, q_lora_rank=None),
    "deepseek_v2_yarn": lambda: hf.DeepseekV2Config(
        **_DEEPSEEK_V2, max_position_embeddings=4096, rope_parameters=dict(_YARN)
    ),
    "deepseek_v3": lambda: hf.DeepseekV3Config(topk_method="noaux_tc", scoring_func="sigmoid"),
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": lambda: _qwen3_5(hf.Qwen3_5MoeTextConfig),
    "qwen3_5_wrapped": lambda: hf.Qwen3_5Config(text_config=_qwen3_5().to_dict(), vision_config=dict(_QWEN3_5_VISION)),
    "qwen3_next": lambda: hf.Qwen3NextConfig(mlp_only_layers=[1]),
    "smollm3": lambda: hf.SmolLM3Config(hidden_size=1024),
    "olmoe": lambda: hf.OlmoeConfig(hidden_size=1024),
    "granitemoe": lambda: hf.GraniteMoeConfig(**_GRANITE),
    "glm4_moe": lambda: hf.Glm4MoeConfig(head_dim=64, attention_bias=True, use_qk_norm=True, routed_scaling_factor=2.5),
    "stablelm": lambda: hf.StableLmConfig(hidden_size=2048, use_qkv_bias=True),
    "stablelm_parallel": lambda: hf.StableLmConfig(hidden_size=2048, use_parallel_residual=True, qk_layernorm=True),
    "gpt_bigcode": lambda: hf.GPTBigCodeConfig(),
    "ministral3_wrapped": lambda: hf.Mistral3Config(
        text_config=hf.Ministral3Config(head_dim=64, rope_parameters=dict(_MINISTRAL3_ROPE)).to_dict(),
        vision_config={"model_type": "pixtral", **_SMALL_VISION, "head_dim": 32},
    ),
    "llama4": _llama4,
    "llama4_wrapped": lambda: hf.Llama4Config(text_config=_llama4().to_dict(), vision_config=dict(_LLAMA4_VISION)),
    "nemotron_h": lambda: hf.NemotronHConfig(**_NEMOTRON_H, hybrid_override_pattern="M-*M"),
    "nemotron_h_moe": lambda: hf.NemotronHConfig(**_NEMOTRON_H),
    "nemotron_h_latent": lambda: hf.NemotronHConfig(**_NEMOTRON_H, moe_latent_size=1024),
    "gemma4_unified": lambda: hf.Gemma4UnifiedConfig(
        text_config={"head_dim": 64, "global_head_dim": 128, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
        vision_config={},
    ),
    "falcon": hf.FalconConfig,
    "falcon_grouped": lambda: hf.FalconConfig(
        hidden_size=8192, num_attention_heads=128, num_kv_heads=8, new_decoder_architecture=True, bias=True
    ),
    "cohere": lambda: hf.CohereConfig(hidden_size=4096, num_key_value_heads=8, use_qk_norm=True),
    "cohere2": lambda: hf.Cohere2Config(hidden_size=4096, num_key_value_heads=8, logit_scale=0.25),
    "starcoder2": lambda: hf.Starcoder2Config(hidden_size=1536, sliding_window=4096),
    "olmo": lambda: hf.OlmoConfig(hidden_size=2048, clip_qkv=2.0),
    "apertus": lambda: hf.ApertusConfig(hidden_size=2048, num_key_value_heads=8),
    "exaone4": lambda: hf.Exaone4Config(hidden_size=2048, num_key_value_heads=8),
    "glm4": lambda: hf.Glm4Config(head_dim=64),
    "seed_oss": lambda: hf.SeedOssConfig(head_dim=64),
    "granite_hybrid": lambda: hf.GraniteMoeHybridConfig(**_GRANITE_HYBRID, num_local_experts=0, num_experts_per_tok=0),
    "granite_hybrid_moe": lambda: hf.GraniteMoeHybridConfig(**_GRANITE_HYBRID, position_embedding_type="rope"),
    "lfm2": lambda: hf.Lfm2Config(hidden_size=2048, layer_types=_CONVOLUTIONS),
    "lfm2_moe": lambda: hf.Lfm2MoeConfig(layer_types=_CONVOLUTIONS),
    "falcon_h1": lambda: hf.FalconH1Config(**_FALCON_H1),
    "minimax_m2": lambda: hf.MiniMaxM2Config(head_dim=64, rotary_dim=32),
    "deepseek_v32": hf.DeepseekV32Config,
    "glm_moe_dsa": lambda: hf.GlmMoeDsaConfig(indexer_types=["full", "shared"] * 39),
}


def save_family(family, folder):
    if family == "gemma3_wrapped":
        # The Transformers backend reads the processor even for text.
        markers = {"boi_token": "w5", "eoi_token": "w6", "image_token": "w7"}
        tokenizer = hf.PreTrainedTokenizerFast(
            tokenizer_object=word_tokenizer().backend_tokenizer, extra_special_tokens=markers
        )
        images = hf.Gemma3ImageProcessor(size={"height": 28, "width": 28})
        hf.Gemma3Processor(images, tokenizer, image_seq_length=4).save_pretrained(folder)
    return save_tiny(CONFIGS[family](), folder)


def save_config(config, folder):
    config.architectures = [hf.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.save_pretrained(folder)
    return str(folder)


def boot(folder, load=VLLMBridge.from_pretrained, **options):
    config = "".join(file.read_text() for file in Path(folder).glob("config.json"))
    if NO_FLOAT32_ROUTER and re.search(r'_experts": \d', config) and "gpt_oss" not in config:
        # In half precision, Gemma 4's attention would need that package too.
        options = {"dtype": "bfloat16", "attention_backend": "TRITON_ATTN" if "gemma4" in config else None, **options}
    return load(folder, **{"skip_tokenizer_init": True, "n_ctx": CONTEXT, **options})


def assert_matches_hugging_face(bridge, folder, but_scales=False):
    rows = compare(bridge, folder)
    assert {row.name for row in rows} > {*bridge.coverage, "logits", "logits after an edit"}
    assert GRADIENT + "hook_embed" in {row.name for row in rows}, rows[-1].refusal
    biased = [row for row in rows if but_scales and row.name.endswith("hook_scale") and row.error < 0.01]
    failed = [row for row in rows if not row.passed and row not in biased]
    assert not failed, failed


def assert_own_gradients(bridge, models, prompts, tolerance, before_backward=lambda: None, **options):
    """Each prompt of a ragged batch has the logits and the gradient that its model gives it alone."""
    kept = []
    width, direction = max(map(len, prompts)), random_vector(bridge.cfg.d_vocab)
    tokens = torch.tensor([prompt + [1] * (width - len(prompt)) for prompt in prompts])
    mask = torch.arange(width) < torch.tensor([len(prompt) for prompt in prompts])[:, None]
    with bridge.hooks(bwd_hooks=[("blocks.0.hook_resid_pre", lambda gradient, hook: kept.append(gradient.clone()))]):
        logits = bridge(tokens, attention_mask=mask.long(), **options)
        with torch.no_grad():
            before_backward()
        (logits.float().cpu() @ direction)[mask].sum().backward()
    for row, (model, prompt) in enumerate(zip(models, prompts, strict=True)):
        embeddings = model.get_input_embeddings()(torch.tensor([prompt])).detach().requires_grad_()
        expected = model(inputs_embeds=embeddings).logits[0]
        (expected @ direction).sum().backward()
        assert_close(logits[row, : len(prompt)], expected, tolerance, f"logits of prompt {row}")
        assert_close(kept[0][row, : len(prompt)], embeddings.grad[0], tolerance, f"gradient of prompt {row}")
