"""Gradients against float64 on models with large values. They may be off by three times what Hugging Face's are."""

import pytest
import torch

from transformer_lens_vllm import VLLMBridge
from transformer_lens_vllm.protocol.sites import has_key_axis

from ..support import PYTHIA, assert_close, random_tokens, relative_error
from ..support.families import boot
from ..support.outliers import CONFIGS, FIRST_TOKEN, hugging_face_gradients, save_with_outliers

MOST_TIMES_HUGGING_FACE = 3
TEXT = (
    "When Mary and John went to the store, John gave a drink to Mary. The shop was closing, so they paid quickly and "
    "walked home along the river.\n\nIn 1905, Einstein published four papers that changed physics."
)


def judge_gradients(bridge, checkpoint, tokens):
    """Returns our error at `hook_embed`, and Hugging Face's."""
    exact = hugging_face_gradients(checkpoint, torch.float64, tokens)
    rounded = hugging_face_gradients(checkpoint, bridge.cfg.dtype, tokens)
    every = [name for name in exact if name in bridge.coverage and bridge.coverage.sites[name].writable]
    assert {"hook_embed", "blocks.1.attn.hook_q", "blocks.1.attn.hook_pattern"} <= set(every)
    failed = []
    # With a hook on its pattern, a layer computes attention in another way.
    for names in (every, [name for name in every if not has_key_axis(name)], ["hook_embed"]):
        _, cache = bridge.run_with_cache(tokens, names_filter=names, return_type="loss", incl_bwd=True)
        for name in names:
            ours = relative_error(cache[f"{name}_grad"][0], exact[name])
            theirs = relative_error(rounded[name], exact[name])
            if not ours <= MOST_TIMES_HUGGING_FACE * theirs:
                failed.append(f"{name} among {len(names)} hooks: {ours:.2g} against {theirs:.2g}")
    assert not failed, "\n".join(failed)
    print(f"{checkpoint}, {bridge.cfg.dtype}: {ours:.2g} at hook_embed, and Hugging Face {theirs:.2g}")
    return ours, theirs


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.download(name)) for name in ("EleutherAI/pythia-14m", PYTHIA)],
    ids=["pythia_14m", "pythia_70m"],
)
def test_trained_weights_have_exact_gradients(name):
    with VLLMBridge.from_pretrained(name) as bridge:
        assert bridge.cfg.dtype == torch.float32
        judge_gradients(bridge, name, bridge.to_tokens(TEXT).cpu())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", [pytest.param(k, marks=() if k == "gpt_neox" else pytest.mark.slow) for k in CONFIGS])
def test_large_values_leave_gradients_exact(kind, dtype, tmp_path):
    # Larger keys would leave nothing of bfloat16's scores, and would switch a soft cap or a sink fully on or off.
    is_mild = dtype == "bfloat16" or kind in ("soft_cap", "sinks")
    folder = save_with_outliers(CONFIGS[kind](), tmp_path, common_key=30.0 if is_mild else 3000.0)
    tokens = random_tokens(1, 40)
    tokens[0, 0] = FIRST_TOKEN
    with boot(folder, dtype=dtype) as bridge:
        _, theirs = judge_gradients(bridge, folder, tokens)
    assert theirs < 0.15


@pytest.mark.parametrize("kind", ["llama", "window"])
def test_long_prompts_have_their_gradients_and_no_rounding_depends_on_later_tokens(kind, tmp_path):
    folder = save_with_outliers(CONFIGS[kind](), tmp_path, common_key=30.0)
    tokens = random_tokens(1, 530)
    changed = torch.cat([tokens[:, :2], random_tokens(1, 528, seed=1)], dim=1)
    with boot(folder, n_ctx=530) as bridge:
        _, cache = bridge.run_with_cache(tokens, names_filter="hook_embed", return_type="loss", incl_bwd=True)
        logits = [bridge.requires_grad_(True)(each)[0, :2] for each in (tokens, changed)]
    assert_close(cache["hook_embed_grad"][0], hugging_face_gradients(folder, torch.float64, tokens)["hook_embed"])
    assert torch.equal(*logits)
