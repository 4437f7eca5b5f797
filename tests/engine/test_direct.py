"""The direct lane's forward passes: large hooked batches, pieces, other inputs, and agreement with the scheduler."""

import asyncio

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from transformer_lens_vllm import VLLMBridge, edits
from transformer_lens_vllm.engine.scheduling.lanes import Lanes

from ..support import (
    assert_caches_close,
    assert_close,
    boot_oracle,
    random_prompts,
    random_tokens,
    random_vector,
    relative_error,
)

TOKENS = random_tokens(3, 9)
GAPS = torch.tensor([[1, 1, 0, 1, 1, 0, 0, 1, 1], [0, 0, 1, 1, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 1, 0, 0]])
PRE, Z, PATTERN = "blocks.2.hook_resid_pre", "blocks.1.attn.hook_z", "blocks.2.attn.hook_pattern"


@pytest.fixture(scope="module")
def small_steps(tiny):
    with VLLMBridge.from_pretrained(tiny("llama"), max_num_batched_tokens=32, max_num_seqs=4) as bridge:
        yield bridge


@pytest.fixture(params=["llama", "gpt2", "gpt2 processed"])
def pair(request, llama, llama_oracle, tiny):
    if request.param == "llama":
        return llama, llama_oracle
    models = request.getfixturevalue("gpt2"), boot_oracle(tiny("gpt2"))
    if request.param == "gpt2 processed":
        for model in models:
            model.enable_compatibility_mode(disable_warnings=True)
    return models


def test_a_python_hook_takes_a_batch_of_many_steps_at_once_and_padding_never_runs(small_steps, llama_oracle):
    prompts, shapes = [random_tokens(3 + 7 * n % 50, seed=n).tolist() for n in range(20)], []

    def halve(z, hook):
        shapes.append(tuple(z.shape[:2]))
        z[:, :, 1] /= 2

    before = small_steps.step_counts
    logits = small_steps.run_with_hooks(prompts, fwd_hooks=[(Z, halve)])
    assert shapes == [(20, max(map(len, prompts)))]
    assert small_steps.step_counts.tokens - before.tokens == sum(map(len, prompts))
    for row in (0, 7, 19):
        expected = llama_oracle.run_with_hooks(torch.tensor([prompts[row]]), fwd_hooks=[(Z, halve)])
        assert_close(logits[row, : len(prompts[row])], expected[0])


def test_a_call_runs_in_pieces_and_a_generation_goes_on_between_them(small_steps, llama_oracle):
    tokens, passes = random_tokens(160, 8), []

    async def both():
        before = small_steps.step_counts.direct
        reply = small_steps.astream([5, 6], max_new_tokens=30, stop_at_eos=False)
        await anext(reply)
        call = asyncio.ensure_future(small_steps.arun_with_cache(tokens, names_filter=PATTERN))
        async for _ in reply:
            passes.append(small_steps.step_counts.direct - before)
        return await call, small_steps.step_counts.direct - before

    (logits, cache), n_passes = asyncio.run(both())
    assert n_passes == 40 and any(0 < count < 40 for count in passes)
    expected, expected_cache = llama_oracle.run_with_cache(tokens, names_filter=PATTERN)
    assert_close(logits, expected)
    assert_caches_close(cache, expected_cache)


def test_hooked_generation_takes_32_prompts_and_256_new_tokens_by_default(tiny):
    shapes = []
    with VLLMBridge.from_pretrained(tiny("llama")) as bridge:
        hooks = [(PRE, lambda x, hook: shapes.append(x.shape[:2]))]
        output = bridge.generate(random_tokens(32, 100), 256, stop_at_eos=False, fwd_hooks=hooks, verbose=False)
    assert output.shape == (32, 356) and shapes == [(32, 100)] + [(32, 1)] * 255


def test_start_at_layer_and_embeddings(pair):
    bridge, oracle = pair
    x = random_vector(3, 9, 128)
    for options in ({"start_at_layer": 2}, {"start_at_layer": -3, "stop_at_layer": 3}, {"start_at_layer": 0}, {}):
        assert_close(bridge(x, **options), oracle(x, **options), what=str(options))
    logits, cache = bridge.run_with_cache(x, start_at_layer=2)
    assert next(iter(cache)) == PRE and torch.equal(cache[PRE].cpu(), x) and cache.input_ids is None
    assert_close(cache[PATTERN], oracle.run_with_cache(x, start_at_layer=2)[1][PATTERN])
    assert_close(bridge(bridge.embed(TOKENS)), bridge(TOKENS))
    assert_close(bridge(x[1:2, :4], start_at_layer=2), logits[1:2, :4])


def test_position_ids(pair):
    bridge, oracle = pair
    ids = torch.arange(9) * 3 + torch.tensor([[0], [5], [40]])
    logits = bridge(TOKENS, position_ids=ids)
    assert_close(logits, oracle(TOKENS, position_ids=ids, attention_mask=torch.ones_like(ids)))
    assert relative_error(logits, bridge(TOKENS)) > 0.01


def test_masks_with_gaps(pair):
    bridge, oracle = pair
    real, values = GAPS.bool(), random_vector(3, 9, 128)
    hooks = [(PATTERN, lambda x, hook: x * torch.arange(9, device=x.device)), (PRE, edits.Add(values))]
    with bridge.hooks(hooks), oracle.hooks(hooks):
        (logits, loss), cache = bridge.run_with_cache(TOKENS, attention_mask=GAPS, return_type="both")
        (expected, expected_loss), theirs = oracle.run_with_cache(TOKENS, attention_mask=GAPS, return_type="both")
        assert_close(bridge(TOKENS, attention_mask=GAPS, return_type="loss"), expected_loss)
        per_token = {"attention_mask": GAPS, "return_type": "loss", "loss_per_token": True}
        assert_close(bridge(TOKENS, **per_token), oracle(TOKENS, **per_token))
        _, last = bridge.run_with_cache(TOKENS, attention_mask=GAPS, pos_slice=-1)
    assert_close(loss, expected_loss)
    assert_close(logits[real], expected[real])
    assert_close(cache[Z][real], theirs[Z][real])
    assert_close(cache[PATTERN].transpose(1, 2)[real], theirs[PATTERN].transpose(1, 2)[real])
    assert_close(last[PATTERN][:, :, 0], theirs[PATTERN][[0, 1, 2], :, [8, 8, 6]])
    assert_close(last["unembed.hook_out"][:, 0], expected[[0, 1, 2], [8, 8, 6]])
    assert torch.equal(cache.attention_mask.cpu(), GAPS) and not cache[Z][~real].any()


def test_a_block_an_attention_layer_and_an_mlp_can_be_called(pair):
    bridge, oracle = pair
    block, names = bridge.blocks[1], []
    _, cache = oracle.run_with_cache(TOKENS)
    with bridge.hooks([(lambda name: name.endswith(("hook_z", "hook_post")), lambda x, hook: names.append(hook.name))]):
        assert_close(block(cache["blocks.1.hook_in"])[0], cache["blocks.1.hook_out"])
        output, pattern = block.attn(cache["blocks.1.ln1.hook_out"])
    assert names == [Z, "blocks.1.mlp.hook_post", Z]
    assert_close(output, cache["blocks.1.attn.hook_out"])
    assert_close(pattern, cache["blocks.1.attn.hook_pattern"])
    ours, theirs = (random_vector(5, 128).requires_grad_() for _ in range(2))
    outputs = block.mlp(ours), oracle.blocks[1].mlp(theirs)
    assert_close(*outputs)
    sum(each.square().sum().cpu() for each in outputs).backward()
    assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda b: b(TOKENS, start_at_layer=1), ValueError, "residual stream as input"),
        (lambda b: b(torch.ones(1, 2, 128), start_at_layer=4), ValueError, "at most 3"),
        (lambda b: b(torch.ones(1, 2, 127)), ValueError, r"\[batch, pos, 128\]"),
        (lambda b: b(torch.ones(1, 2, 128), return_type="loss"), ValueError, "needs token ids"),
        (lambda b: b(torch.ones(1, 2, 128), start_at_layer=2, stop_at_layer=1), ValueError, "comes before"),
        (lambda b: b.run_with_cache(torch.ones(1, 2, 128), names_filter=Z, start_at_layer=2), ValueError, "before"),
        (lambda b: b(TOKENS, position_ids=torch.arange(8)), ValueError, r"shape \(3, 9\)"),
        (lambda b: b(TOKENS, position_ids=torch.arange(9) + 510), ValueError, "from 0 to 511"),
        (lambda b: b.generate(TOKENS, attention_mask=GAPS), ValueError, "gap"),
        (lambda b: b.generate(TOKENS, position_ids=torch.arange(9)), NotImplementedError, "in generation"),
        (lambda b: b.blocks[0].attn(TOKENS), ValueError, "float tensor"),
    ],
)
def test_bad_input_is_refused_and_the_next_call_works(llama, llama_oracle, call, error, cause):
    with pytest.raises(error, match=cause):
        call(llama)
    assert_close(llama(TOKENS), llama_oracle(TOKENS))


def test_running_out_of_memory_says_what_to_do_and_the_next_call_works(llama, llama_oracle, monkeypatch):
    def full(*args, **kwargs):
        raise torch.OutOfMemoryError("this rank is full")

    with monkeypatch.context() as patch, pytest.raises(MemoryError, match=r"this rank is full.*recompute = True"):
        patch.setattr(torch, "einsum", full)
        llama.run_with_cache(TOKENS, names_filter=PATTERN, return_type="loss", incl_bwd=True)
    with pytest.raises(MemoryError, match="whole batch at once"):
        llama.run_with_hooks(random_tokens(6000, 512), fwd_hooks=[(PATTERN, lambda x, hook: None)], return_type=None)
    assert_close(llama(TOKENS), llama_oracle(TOKENS))


@pytest.mark.parametrize("kernel", ["unrecorded", "custom"])
def test_a_kernel_with_no_backward_is_found_on_the_first_call(tiny, monkeypatch, kernel):
    gelu = torch.nn.functional.gelu
    custom = torch.library.custom_op(
        f"tests::{kernel}", lambda x: gelu(x), mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    opaque = custom if kernel == "custom" else torch.no_grad()(gelu)
    # Half of the neurons' gradient would still get through.
    monkeypatch.setattr(torch.nn.functional, "gelu", lambda x, approximate="none": (gelu(x) + opaque(x)) / 2)
    with VLLMBridge.from_pretrained(tiny("gpt_neox"), enforce_eager=True) as bridge:
        with pytest.raises(NotImplementedError, match=r"blocks\.0.*has no backward"):
            bridge.run_with_cache(TOKENS, return_type="loss", incl_bwd=True)
        assert bridge(TOKENS).isfinite().all()


SITES = [PRE, Z, PATTERN, "blocks.0.attn.hook_attn_scores", "blocks.1.ln2.hook_scale", "blocks.3.mlp.hook_post"]
some_positions = st.sampled_from([None, -1, [0, -1], slice(1, None), slice(0, None, 2)])
some_hooks = st.tuples(
    st.sampled_from(SITES),
    st.builds(edits.Scale, st.sampled_from([0.5, 1.5]), some_positions)
    | st.just(lambda x, hook: x.roll(1, -1) / 9 + x),
).filter(lambda hook: isinstance(hook[1], edits.Scale) or "attn.hook_" not in hook[0] or hook[0] == Z)


@settings(max_examples=30)
@given(
    lengths=st.lists(st.sampled_from([2, 3, 17, 70]), min_size=1, max_size=5),
    side=st.sampled_from(["left", "right"]),
    names=st.lists(st.sampled_from(SITES), min_size=1, unique=True),
    pos_slice=st.sampled_from([None, -1, [1, 0]]),
    hooks=st.lists(some_hooks.filter(lambda hook: "scores" not in hook[0]), max_size=3),
)
def test_all_lanes_agree(_llama, lengths, side, names, pos_slice, hooks):
    prompts = random_prompts(*lengths)
    options = {"names_filter": names, "pos_slice": pos_slice, "padding_side": side, "fwd_hooks": hooks}
    results, passes = [], []
    for direct, gradients in ((False, False), (True, False), (True, True)):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Lanes, "takes_direct", lambda *_, direct=direct: direct)
            before = _llama.step_counts.direct
            try:
                results.append(_llama.requires_grad_(gradients).run_with_cache(prompts, **options))
            finally:
                _llama.requires_grad_(False)
            passes.append(_llama.step_counts.direct > before)
    assert passes == [False, True, True] and results[2][0].requires_grad
    for logits, cache in results[1:]:
        assert_close(logits, results[0][0])
        assert_caches_close(cache, results[0][1])
