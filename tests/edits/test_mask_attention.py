"""`MaskAttention`, against Hugging Face's own mask and against hooks on TransformerLens."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from transformer_lens_vllm import edits
from transformer_lens_vllm.edits import MaskAttention
from transformer_lens_vllm.worker import attention, knockout

from ..support import assert_close, random_tokens
from ..support.encoding import through_the_wire
from ..support.families import boot, save_family
from ..support.generation import GREEDY
from ..support.knockouts import HOOKS, assert_knockout_gradients_match, assert_knockouts_match, scores_of

SCORES, PATTERN, Z = scores_of(1), "blocks.1.attn.hook_pattern", "blocks.1.attn.hook_z"


def eager_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


@pytest.fixture(scope="module")
def model(tiny):
    return eager_model(tiny("llama"))


def test_passes_and_generation_match_hugging_face(llama, model):
    assert_knockouts_match(llama, model)
    assert_knockouts_match(through_the_wire(llama), model)


@pytest.mark.parametrize("recompute", [False, True])
def test_gradients_match_hugging_face(llama, model, monkeypatch, recompute):
    monkeypatch.setattr(llama, "recompute", recompute)
    assert_knockout_gradients_match(llama, model)


def test_queries_take_turns_so_that_the_scores_are_never_whole(llama, model, monkeypatch):
    sizes, scores = [], attention.QueryLayout.scores
    monkeypatch.setattr(knockout, "_SCORES_AT_ONCE", 2000)
    monkeypatch.setattr(attention.QueryLayout, "scores", lambda *args: sizes.append((x := scores(*args)).numel()) or x)
    assert_knockouts_match(llama, model)
    assert_knockout_gradients_match(llama, model)
    assert max(sizes) <= 2000


where = st.one_of(
    st.none(),
    st.integers(-5, 4),
    st.builds(slice, st.integers(-5, 4), st.none(), st.integers(1, 2)),
    st.lists(st.integers(0, 4), min_size=1, unique=True),
)
masks = st.builds(MaskAttention, where, where, st.none() | st.lists(st.integers(0, 3), min_size=1))


@settings(max_examples=20)
@given(
    st.lists(masks | st.lists(masks | st.none(), min_size=3, max_size=3).map(edits.PerPrompt), min_size=1, max_size=3)
)
def test_any_masks_give_the_pattern_with_those_entries_removed(_llama, llama_oracle, chosen):
    hooks = [(SCORES, each) for each in chosen]
    prompts = [random_tokens(length, seed=length).tolist() for length in (5, 12, 8)]
    options = {"fwd_hooks": hooks, "padding_side": "left"}
    alone = _llama.run_with_cache(prompts, names_filter=Z, **options)[1]
    with_scores = _llama.run_with_cache(prompts, names_filter=[PATTERN, Z], **options)[1]
    for row, prompt in enumerate(prompts):
        plain = llama_oracle.run_with_cache(torch.tensor([prompt]))[1]
        pattern, every = plain[PATTERN][0].clone(), torch.arange(len(prompt))
        for mask in filter(None, (each.edits[row] if hasattr(each, "edits") else each for each in chosen)):
            queries, keys = (every[slice(None) if x is None else x].reshape(-1) for x in (mask.positions, mask.keys))
            pattern[torch.tensor(mask.heads or range(4))[:, None, None], queries[:, None], keys] = 0
        pattern = (pattern / pattern.sum(dim=-1, keepdim=True)).nan_to_num(0.0)
        z = torch.einsum("hqk,khd->qhd", pattern, plain["v", 1][0].repeat_interleave(2, dim=1))
        own = slice(-len(prompt), None)
        assert_close(with_scores[PATTERN][row, :, own, own], pattern)
        assert_close(with_scores[Z][row, own], z)
        assert_close(alone[Z][row, own], z)


def test_it_is_an_ordinary_hook_on_transformer_lens_and_composes_with_others(llama, llama_oracle):
    tokens = random_tokens(2, 35)
    for hooks in (HOOKS, [*HOOKS, (SCORES, lambda x, hook: x * 2)], [(PATTERN, edits.Scale(0.5)), *HOOKS]):
        assert_close(llama(tokens, fwd_hooks=hooks), llama_oracle.run_with_hooks(tokens, fwd_hooks=hooks))


def test_heads_and_queries_that_lose_no_key_keep_their_bits(llama):
    tokens, hooks = random_tokens(2, 20), [(SCORES, MaskAttention(slice(10, 12), heads=2))]
    plain, edited = (llama.run_with_cache(tokens, names_filter=Z, fwd_hooks=each)[1][Z] for each in ([], hooks))
    differs = (plain != edited).any(dim=-1).cpu()
    assert differs[:, 10:, 2].all() and differs.sum() == 2 * 10


def test_a_reply_can_be_kept_from_its_prompt_and_shares_no_cached_prefix(llama, llama_oracle):
    prompt = random_tokens(1, 70)
    hidden = [(scores_of(layer), MaskAttention("prompt", "generated")) for layer in range(4)]
    early = [(scores_of(0), MaskAttention(slice(0, 9), slice(9, None)))]
    by_index = [(name, MaskAttention(slice(70), slice(70, None))) for name, _ in hidden]
    for hooks, same in ((early, early), ([], []), (hidden, by_index)):
        reply = llama.generate(prompt, 4, fwd_hooks=hooks, output_logits=True, n=2, **GREEDY)
        expected = llama_oracle.run_with_hooks(reply.sequences.cpu(), fwd_hooks=same)
        assert_close(torch.stack(reply.logits, dim=1), expected[:, 69:-1])


def test_saved_masks_do_the_same(llama, tmp_path):
    hooks = [*HOOKS, (scores_of(2), edits.PerPrompt([None, MaskAttention("prompt", -1, 0)]))]
    edits.save(tmp_path / "masks.safetensors", hooks)
    loaded = edits.load(tmp_path / "masks.safetensors")
    tokens = random_tokens(2, 35)
    assert repr(loaded) == repr(hooks)
    assert torch.equal(llama(tokens, fwd_hooks=loaded), llama(tokens, fwd_hooks=hooks))


def test_a_harvest_resumes_only_with_the_same_mask(llama, tmp_path):
    def harvest(keys):
        with llama.hooks([(SCORES, MaskAttention(keys, -1))]):
            return llama.harvest(["w5 w6 w7"], tmp_path / "out", Z, verbose=False)

    harvest(1)
    with pytest.raises(ValueError, match="other settings"):
        harvest(2)


def test_mistakes_are_named(llama):
    tokens = random_tokens(2, 6)
    for site, mask, error, message in [
        (PATTERN, MaskAttention(0), ValueError, "Attach it at a block's attn.hook_attn_scores"),
        ("blocks.1.hook_resid_pre", MaskAttention(0), ValueError, "Attach it at"),
        (SCORES, MaskAttention(6), IndexError, "Prompt 0.* names position 6"),
        (SCORES, MaskAttention(0, heads=4), IndexError, "names head 4, and the layer has 4"),
    ]:
        with pytest.raises(error, match=message):
            llama(tokens, fwd_hooks=[(site, mask)])
    with pytest.warns(UserWarning, match="selects no key"):
        llama(tokens, fwd_hooks=[(SCORES, MaskAttention(slice(9, 12)))])
    with pytest.raises(TypeError, match="`keys` takes indices"):
        MaskAttention(0.5)
    with pytest.raises(ValueError, match="`heads` is empty"):
        MaskAttention(0, heads=[])
    with pytest.raises(TypeError, match="attention scores have none"):
        edits.When(torch.ones(4), 0.0, MaskAttention(0))


# Windows with soft caps, and with sinks. On a GPU, where a kernel computes them, also ALiBi and plain windows.
@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["gemma2", "gpt_oss", *(pytest.param(each, marks=pytest.mark.gpu) for each in ("bloom", "gemma3"))]
)
def test_families_with_prompts_cut_into_chunks(tmp_path, family):
    folder = save_family(family, tmp_path)
    with boot(folder, n_ctx=128, max_num_batched_tokens=48, max_num_seqs=4) as bridge:
        tolerance = 1e-3 if bridge.cfg.dtype == torch.float32 else 0.03
        assert_knockouts_match(bridge, eager_model(folder), tolerance)
        assert_knockout_gradients_match(bridge, eager_model(folder), 2 * tolerance)
