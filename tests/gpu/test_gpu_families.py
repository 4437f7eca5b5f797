"""The families on a GPU, with CUDA graphs. Each test makes its own checkpoint, so that they can run side by side."""

import pytest
import transformers

from transformer_lens_vllm.authoring.judge import boot_uncompared
from transformer_lens_vllm.authoring.tiny import save_tiny

from ..support import random_tokens, relative_error
from ..support.families import CONFIGS, NO_FLOAT32_ROUTER, assert_matches_hugging_face, boot

pytestmark = pytest.mark.gpu

SHORT_BOOT = {"cudagraph_capture_sizes": [1, 64], "max_num_batched_tokens": 256, "kv_cache_memory_bytes": 2**29}


@pytest.mark.parametrize(
    "family", ["llama", "qwen3", "gemma3", "gemma3_wrapped", "qwen3_moe", "qwen3_5", "qwen3_5_wrapped"]
)
def test_family_matches_hugging_face(family, tmp_path):
    folder = save_tiny(CONFIGS[family](), tmp_path)
    with boot(folder, dtype="bfloat16", max_num_seqs=8, **SHORT_BOOT) as bridge:
        assert_matches_hugging_face(bridge, folder)
        assert bridge.step_counts.graph_replays > 0


@pytest.mark.parametrize(
    "family",
    """falcon cohere2 olmo apertus exaone4 glm4 granite_hybrid_moe lfm2 falcon_h1 minimax_m2 deepseek_v32
    glm_moe_dsa""".split(),
)
def test_family_that_is_compared_as_it_boots(family, tmp_path):
    if family == "minimax_m2" and NO_FLOAT32_ROUTER:
        pytest.skip("a router in float32 needs the `cutlass` package")
    folder = save_tiny(CONFIGS[family](), tmp_path)
    with boot(folder, boot_uncompared, dtype="bfloat16", max_num_seqs=8, **SHORT_BOOT) as bridge:
        assert_matches_hugging_face(bridge, folder)
        assert bridge.step_counts.graph_replays > 0


def test_a_family_with_no_overlay(tmp_path):
    folder = save_tiny(transformers.NemotronConfig(num_key_value_heads=8), tmp_path)
    with boot(folder, dtype="bfloat16", max_num_seqs=8, **SHORT_BOOT) as bridge:
        assert {"blocks.1.attn.hook_pattern", "blocks.1.mlp.hook_post"} <= bridge.coverage.keys()
        assert_matches_hugging_face(bridge, folder)
        assert bridge.step_counts.graph_replays > 0


def test_fp8_llama_is_near_bfloat16(tmp_path):
    folder, tokens = save_tiny(CONFIGS["llama"](), tmp_path), random_tokens(1, 24)
    with boot(folder, dtype="bfloat16", quantization="fp8", max_num_seqs=8, **SHORT_BOOT) as bridge:
        logits, cache = bridge.run_with_cache(tokens, device="cpu")
        queries = bridge.W_Q.clone()
    with boot(folder, dtype="bfloat16", max_num_seqs=8, **SHORT_BOOT) as bridge:
        exact_logits, exact = bridge.run_with_cache(tokens, device="cpu")
        assert 0.005 < relative_error(queries, bridge.W_Q) < 0.04
    errors = {name: relative_error(cache[name], exact[name]) for name in cache}
    assert {"blocks.3.hook_resid_post", "blocks.3.attn.hook_pattern", "blocks.3.mlp.hook_pre"} <= errors.keys()
    # FP8 keeps three bits of each number: about 4% in one projection, which grows through random layers.
    assert 0.005 < errors["blocks.0.attn.hook_q"] < 0.06
    assert max(errors.values()) < 0.35, errors
    assert relative_error(logits, exact_logits) < 0.25
