"""Our Triton kernels against torch's and vLLM's arithmetic, and that the graphs do record them."""

import pytest
import torch
from torch.nn import functional

from transformer_lens_vllm import VLLMBridge

from .families import boot, save_family
from .support import assert_close, random_tokens, random_vector

pytestmark = pytest.mark.gpu
DEVICE = "cuda"
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


@dtypes
@pytest.mark.parametrize("width", [6144, 280])
def test_activations(dtype, width):
    from transformer_lens_vllm.worker.graph import elementwise

    x, bound = 3 * random_vector(7, 2 * width).to(DEVICE, dtype), 2 * torch.finfo(dtype).eps
    kinds = {
        "silu": functional.silu,
        "gelu": functional.gelu,
        "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    }
    gate, linear = (leaf := x.detach().double().requires_grad_()).chunk(2, dim=1)
    for kind, function in kinds.items():
        assert_close(elementwise.activate(x, kind, gated=True), function(gate) * linear, bound)
        assert_close(elementwise.activate(x, kind, gated=False), function(leaf), bound)
    given = random_vector(7, width, seed=1).to(x)
    (gradient,) = torch.autograd.grad(functional.silu(gate) * linear, leaf, given.double())
    assert_close(elementwise.silu_and_mul_backward(x, given), gradient, 4 * bound)


@dtypes
@pytest.mark.parametrize(("n_queries", "n_keys", "d_head", "d_rotary"), [(32, 8, 128, 128), (5, 1, 80, 24)])
def test_rotation(dtype, n_queries, n_keys, d_head, d_rotary):
    from vllm import _custom_ops

    from transformer_lens_vllm.worker.graph import elementwise

    ours = 3 * random_vector(7, (n_queries + 2 * n_keys) * d_head).to(DEVICE, dtype)
    theirs, positions, table = ours.clone(), random_tokens(7).to(DEVICE), random_vector(320, d_rotary, seed=1).to(ours)
    widths = [n_queries * d_head, n_keys * d_head, n_keys * d_head]
    elementwise.rotate(positions, *ours.split(widths, dim=1)[:2], d_head, table)
    _custom_ops.rotary_embedding(positions, *theirs.split(widths, dim=1)[:2], d_head, table, True)
    assert_close(ours, theirs, 2 * torch.finfo(dtype).eps)


@dtypes
@pytest.mark.parametrize("is_offset", [False, True])
def test_norms(dtype, is_offset):
    from transformer_lens_vllm.worker.graph.norms import Gain, rms_norm

    def expected(x):
        return functional.rms_norm(x.double(), (2304,), gain.weight.double() + is_offset, gain.eps)

    # Views, as queries are of a fused projection.
    heads, bound = random_vector(7, 5, 2304).to(DEVICE, dtype)[:, :3], 2 * torch.finfo(dtype).eps
    gain, (x, residual) = Gain(random_vector(2304, seed=1).to(heads), 0.1, is_offset), heads.unbind(1)[:2]
    assert_close(rms_norm(gain, heads), expected(heads), bound)
    output, total = rms_norm(gain, x, residual)
    assert_close(output, expected(x.double() + residual), bound)
    assert torch.equal(total, x + residual)


def test_graphs_record_our_kernels_with_the_taps_inside_the_norms(tmp_path, monkeypatch):
    from transformer_lens_vllm.worker.graph import elementwise, kernels

    calls = []

    def count(module, name):
        def counted(*args):
            calls.extend([name] * torch.cuda.is_current_stream_capturing())
            return original(*args)

        original = getattr(module, name)
        monkeypatch.setattr(module, name, counted)

    for module, names in [(elementwise, ["activate", "rotate"]), (kernels, ["tap", "tap_and_norm"])]:
        for name in names:
            count(module, name)
    # A family for which every vLLM that we support has code of its own.
    with boot(save_family("gemma2", tmp_path), compilation_config={"cudagraph_capture_sizes": [1]}) as bridge:
        first_graph = ["tap", *["rotate", "tap_and_norm", "activate", "tap_and_norm"] * bridge.cfg.n_layers, "tap"]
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
