"""The kernels of attention against float64. With no GPU, Triton interprets them."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from transformer_lens_vllm.protocol.tokens import TokenTable
from transformer_lens_vllm.worker.kernels.attention import AttentionKernels, Queries

from ..support import HAS_GPU, assert_close, random_vector

pytestmark = pytest.mark.triton
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
N_COLUMNS, N_HEADS = 90, 2
# Each prompt's slot, first column, first position and number of tokens: a whole one, a later chunk, and a decode step.
SLOTS, COLUMNS, STARTS, LENGTHS = np.array([(2, 0, 0, 70), (0, 20, 30, 9), (3, 5, 80, 1)]).T
CORES = {
    "plain": (64, 64, {}),
    "capped window": (256, 256, {"soft_cap": 3.0, "window": 8}),
    "sinks": (64, 64, {"sinks": random_vector(N_HEADS).to(DEVICE), "window": 40}),
    "alibi and unequal heads": (48, 24, {"alibi_slopes": torch.tensor([0.5, 0.1], device=DEVICE)}),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16 if HAS_GPU else torch.float16], ids=str)
@pytest.mark.parametrize("name", CORES)
def test_each_kernel(name, dtype):
    d_key, d_value, settings = CORES[name]
    usual = {"scale": d_key**-0.5, "soft_cap": None, "sinks": None, "alibi_slopes": None, "window": N_COLUMNS}
    core = SimpleNamespace(**usual | settings)
    tokens = TokenTable.of_spans(np.arange(3), STARTS, LENGTHS)
    starts, ends = COLUMNS[tokens.prompts], (COLUMNS + STARTS + LENGTHS)[tokens.prompts]
    lasts = starts + tokens.positions
    firsts = np.maximum(lasts + 1 - core.window, starts)
    kernels = AttentionKernels(Queries(tokens.spans, SLOTS, COLUMNS, firsts, lasts, ends), DEVICE)
    shapes = (len(tokens), N_HEADS, d_key), (4, N_COLUMNS, 1, d_key), (4, N_COLUMNS, 1, d_value)
    q, k, v = heads = [random_vector(*shape, seed=seed).to(DEVICE, dtype) for seed, shape in enumerate(shapes)]
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)

    def between(first, stop):
        columns = np.arange(N_COLUMNS)
        return torch.from_numpy((columns >= first[:, None]) & (columns < stop[:, None]))[:, None].to(DEVICE)

    def softmax(scores):
        sinks = torch.full_like(scores[..., :1], -torch.inf)
        if core.sinks is not None:
            sinks[:] = core.sinks[:, None]
        return torch.cat([scores, sinks], dim=-1).double().softmax(dim=-1)[..., :-1].nan_to_num(0.0)

    def mix(pattern):
        return pattern.double() @ v[SLOTS[tokens.prompts], :, 0].double()

    seen, real = between(firsts, lasts + 1), between(starts, ends)
    expected = q.double() @ k[SLOTS[tokens.prompts], :, 0].double().mT * core.scale
    if core.soft_cap:
        expected = core.soft_cap * (expected / core.soft_cap).tanh()
    if core.alibi_slopes is not None:
        expected += core.alibi_slopes[:, None] * torch.tensor(np.arange(N_COLUMNS) - starts[:, None, None]).to(DEVICE)
    expected = expected.masked_fill(~seen, -torch.inf)
    scores = kernels.scores(core, q, k, -torch.inf)
    assert_close(scores, expected, 1e-5, "scores")

    queries = random_vector(2, len(tokens)).to(DEVICE) > 0
    keys = random_vector(2, 3, N_HEADS, N_COLUMNS).to(DEVICE) > 0.5
    # The first queries of one head lose every key.
    queries[0, :3] = keys[0, 0, 1, :3] = True
    masked = (queries[:, :, None, None] & keys[:, tokens.prompts]).any(dim=0)
    changed, z = kernels.attend_masked(core, heads, queries, keys)
    assert_close(z, mix(softmax(expected.masked_fill(masked, -torch.inf))), tolerance, "knockout")
    assert torch.equal(changed, (masked & seen).any(dim=-1, keepdim=True)) and not z[:3, 1].any()

    # It opens later keys and padding too, and has the layout of a hook's answer.
    edited = scores.masked_fill(masked, 1.0).transpose(0, 1).contiguous().transpose(0, 1)
    changed, z = kernels.mix_edited(core, edited, scores, v, are_scores=True)
    assert_close(z, mix(softmax(edited.masked_fill(~real, -torch.inf))), tolerance, "edited scores")
    assert torch.equal(changed, (masked & real).any(dim=-1, keepdim=True))

    pattern = softmax(scores).to(dtype)
    edited = pattern.masked_fill(masked, -0.25)
    changed, z = kernels.mix_edited(core, edited, pattern, v, are_scores=False)
    assert_close(z, mix(edited * real), tolerance, "edited pattern")
    assert torch.equal(changed, (masked & real).any(dim=-1, keepdim=True))
