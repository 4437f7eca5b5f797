"""That the graphs record our kernels, and what only a GPU's own kernels show."""

import pytest
import torch

from transformer_lens_vllm import VLLMBridge

from ..support import assert_close, random_tokens
from ..support.families import boot, save_family

pytestmark = pytest.mark.gpu


# vLLM has code of its own for Gemma 2, and the others run through the Transformers backend.
@pytest.mark.parametrize("family", ["gemma2", "llama", "qwen2", "phi3"])
def test_graphs_record_our_kernels_with_the_taps_inside_the_norms(tmp_path, monkeypatch, family):
    from transformer_lens_vllm.worker.kernels import elementwise
    from transformer_lens_vllm.worker.kernels import taps as kernels

    calls = []

    def count(module, name):
        def counted(*args):
            # A norm with nothing to add is counted apart.
            label = "norm" if name == "tap_and_norm" and args[1] is None else name
            calls.extend([label] * torch.cuda.is_current_stream_capturing())
            return original(*args)

        original = getattr(module, name)
        monkeypatch.setattr(module, name, counted)

    for module, names in [(elementwise, ["activate", "rotate"]), (kernels, ["tap", "tap_and_add", "tap_and_norm"])]:
        for name in names:
            count(module, name)
    with boot(save_family(family, tmp_path), compilation_config={"cudagraph_capture_sizes": [1]}) as bridge:
        after_branch = ["norm"] * (family == "gemma2")
        # vLLM leaves Phi-3's activation to Hugging Face's code.
        activation = ["activate"] * (family != "phi3")
        layer = ["rotate", *after_branch, "tap_and_norm", *activation, *after_branch, "tap_and_norm"]
        first_graph = ["tap", "norm", *layer * bridge.cfg.n_layers, "tap"]
        assert calls[: len(first_graph)] == first_graph


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_scores_of_half_precision_heads_are_good_to_float32(tiny, dtype):
    prompts = [random_tokens(length, seed=length).tolist() for length in (70, 3, 64, 9)]
    names = [f"blocks.2.attn.hook_{leaf}" for leaf in ("rot_q", "rot_k", "attn_scores")]
    with VLLMBridge.from_pretrained(tiny("llama"), dtype=dtype, enforce_eager=True) as bridge:
        cache = bridge.run_with_cache(prompts, names_filter=names, padding_side="right")[1]
    for row, prompt in enumerate(prompts):
        q, k = (cache[name][row, : len(prompt)].double() for name in names[:2])
        expected = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, dim=1)) / q.shape[-1] ** 0.5
        assert_close(cache[names[2]][row, :, : len(prompt), : len(prompt)].tril(), expected.tril(), 1e-5)
