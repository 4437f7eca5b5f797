"""`bridge.score`, against the log-softmax of TransformerLens' logits."""

import msgspec
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from transformer_lens_vllm import VLLMBridge, edits
from transformer_lens_vllm.lens.text.completions import divided
from transformer_lens_vllm.protocol import logits
from transformer_lens_vllm.protocol.ops import Positions
from transformer_lens_vllm.protocol.sites import LOGITS
from transformer_lens_vllm.protocol.spec import Capture, JobSpec, Prompt, Targets
from transformer_lens_vllm.protocol.tokens import Padding
from transformer_lens_vllm.protocol.validation import validate_job

from ..support import D_VOCAB, assert_close, boot_oracle, random_prompts, random_tokens, random_vector, relative_error
from ..support.scores import MID, V, expected_scores

PROMPTS = [*random_prompts(40) * 3, *random_prompts(5, 1, seed=1)]
COMPLETIONS = random_prompts(0, 6, 1, 3, 2, seed=10)


@settings(max_examples=12)
@given(st.lists(st.tuples(st.sampled_from([1, 7, 32, 33, 70]), st.integers(0, 5)), min_size=1, max_size=5))
def test_any_prompts_and_completions(_llama, llama_oracle, sizes):
    prompts = [random_prompts(length, seed=length)[0] for length, _ in sizes]
    completions = random_prompts(*(length for _, length in sizes), seed=100)
    scores = _llama.score(prompts, completions)
    assert scores.dtype == torch.float32 and not scores.requires_grad
    assert_close(scores, expected_scores(llama_oracle, prompts, completions))


def test_the_logits_are_made_a_few_rows_at_a_time_and_for_completions_alone(llama, llama_oracle, monkeypatch):
    sizes, project = [], logits.project
    monkeypatch.setattr(logits, "_LOSS_LOGITS_AT_ONCE", 5 * D_VOCAB)
    monkeypatch.setattr(logits, "project", lambda x, *weights: sizes.append(len(x)) or project(x, *weights))
    assert_close(llama.score(PROMPTS, COMPLETIONS), expected_scores(llama_oracle, PROMPTS, COMPLETIONS))
    assert sizes == [5, 5, 2]


@pytest.mark.parametrize(("n_prompts", "length"), [(1, 64), (3, 70), (20, 32)])
@pytest.mark.parametrize("steers", [False, True])
def test_a_shared_prompt_runs_once_within_a_call(llama, llama_oracle, n_prompts, length, steers):
    prompts = random_tokens(n_prompts, length, seed=500 + length + steers).repeat_interleave(4, dim=0)
    completions = random_tokens(4 * n_prompts, 3)
    hooks = [(MID, edits.Add(V))] * steers
    before = llama.step_counts.tokens
    scores = llama.score(prompts, completions, fwd_hooks=hooks)
    assert llama.step_counts.tokens - before <= n_prompts * (length + 3 * (length % 32) + 4 * 3)
    expected = expected_scores(llama_oracle, prompts[-4:].tolist(), completions[-4:].tolist(), lambda row: hooks)
    assert_close(scores[-4:], expected)


@pytest.mark.parametrize("positions", [None, "prompt", "generated", -1, slice(-1, None)])
def test_an_edits_positions_count_from_the_prompt(llama, llama_oracle, positions):
    def by_hand(row):
        n = len(PROMPTS[row])
        spans = {"None": (0, None), "prompt": (0, n), "generated": (n, None), "-1": (n - 1, n)}
        return [(MID, edits.Add(V, positions=slice(*spans.get(str(positions), (n - 1, None)))))]

    with llama.hooks(fwd_hooks=[(MID, edits.Add(V, positions=positions))]):
        scores = llama.score(PROMPTS, COMPLETIONS)
    assert_close(scores, expected_scores(llama_oracle, PROMPTS, COMPLETIONS, by_hand))
    assert relative_error(scores, llama.score(PROMPTS, COMPLETIONS)) > 1e-2


@pytest.mark.parametrize("form", ["per prompt", "a row for each", "python"])
def test_equal_prompts_with_different_edits_share_nothing(llama, llama_oracle, form):
    prompts, completions, vectors = random_prompts(64) * 3, random_prompts(2, 2, 2), random_vector(3, 1, 128)
    hook = {
        "per prompt": edits.PerPrompt([edits.Add(each) for each in vectors]),
        "a row for each": edits.Add(vectors),
        "python": lambda x, hook: x + vectors.to(x.device),
    }[form]
    expected = expected_scores(llama_oracle, prompts, completions, lambda row: [(MID, edits.Add(vectors[row]))])
    assert_close(llama.score(prompts, completions, fwd_hooks=[(MID, hook)]), expected)


def test_a_learned_vector_gets_its_gradient(llama, llama_oracle):
    ours, theirs = (V.clone().requires_grad_() for _ in range(2))
    llama.score(PROMPTS, COMPLETIONS, fwd_hooks=[(MID, edits.Add(ours))]).sum().backward()
    expected = expected_scores(llama_oracle, PROMPTS, COMPLETIONS, lambda row: [(MID, lambda x, hook: x + theirs)])
    assert_close(ours.grad, torch.autograd.grad(expected.sum(), theirs)[0])


def test_saes_and_recorders_apply(llama, llama_oracle):
    from ..support.saes import random_sae

    sae = random_sae(MID)
    with torch.no_grad(), llama.saes([sae]), llama.record(MID) as recorder:
        scores = llama.score(PROMPTS, COMPLETIONS)
    expected = expected_scores(llama_oracle, PROMPTS, COMPLETIONS, lambda row: [(MID, lambda x, hook: sae.cpu()(x))])
    assert_close(scores, expected)
    assert recorder.collect()[1].tokens == PROMPTS[1] + COMPLETIONS[1]


def test_chunked_prefill_in_compatibility_mode(tiny):
    oracle, hooks = boot_oracle(tiny("gpt2")), [(MID, edits.Scale(V))]
    oracle.enable_compatibility_mode(disable_warnings=True)
    with VLLMBridge.from_pretrained(tiny("gpt2"), max_num_batched_tokens=16, max_num_seqs=4, block_size=32) as bridge:
        bridge.enable_compatibility_mode(disable_warnings=True)
        scores = bridge.score(PROMPTS, COMPLETIONS, fwd_hooks=hooks)
    assert_close(scores, expected_scores(oracle, PROMPTS, COMPLETIONS, lambda row: hooks))


CHAT = [{"role": "user", "content": "w7 w8"}]


@pytest.mark.parametrize(
    ("prompt", "options", "ids"),
    [
        ("w7 w8", {}, [0, 7, 8]),
        ("w7 w8", {"prepend_bos": False}, [7, 8]),
        ("", {}, [0]),
        ([7, 8], {}, [7, 8]),
        (torch.tensor([0, 7, 8, 0]), {"attention_mask": torch.tensor([0, 1, 1, 0])}, [7, 8]),
        (CHAT, {}, [0, 2, 7, 8, 3]),
        ([*CHAT, {"role": "assistant", "content": "w9"}], {}, [0, 2, 7, 8, 2, 9]),
    ],
)
def test_each_form_of_prompt(llama, llama_oracle, prompt, options, ids):
    scores, tokens = llama.score(prompt, " w5 w6", return_tokens=True, **options)
    assert tokens == [[5, 6]]
    assert_close(scores, expected_scores(llama_oracle, [ids], tokens))


def test_empty_completions(llama):
    assert llama.score(["w7", "w8"], ["", ""]).shape == (2, 0)
    assert llama.score(["w7", "w8"], ["", " w5"]).ne(0).tolist() == [[False], [True]]


@pytest.fixture(scope="module", params=["bytes", "dummy prefix"])
def subwords(request):
    """The two kinds of tokenizer: GPT-2's, and Llama 2's, which puts a space before every text."""
    tokenizer = Tokenizer(models.BPE())
    if request.param == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    tokenizer.train_from_iterator(["it is playing in Paris , \n it is Paris"], trainers.BpeTrainer(show_progress=False))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@given(cut=st.integers(1, 24))
def test_wherever_a_text_is_divided_the_tokens_spell_it(subwords, cut):
    text = "it is playing in Paris, i"
    given, whole = subwords.encode(text[:cut]), subwords.encode(text)
    ((prompt, completion),) = divided(subwords, [given], [text[cut:]])
    assert subwords.decode(prompt + completion) == text
    assert prompt == (given if whole[: len(given)] == given else subwords.encode(text[:cut].rstrip()))
    assert prompt + completion == whole or whole[: len(prompt)] != prompt


@pytest.fixture
def speller(llama, subwords, monkeypatch):
    """The tiny Llama with that tokenizer, and a template that trims each message."""
    template = "{% for message in messages %}{{ message.content | trim }} ,\n{% endfor %}"
    monkeypatch.setattr(subwords, "chat_template", template)
    monkeypatch.setattr(llama._context.backend, "tokenizer", subwords)
    return llama


def replying(content):
    return [{"role": "user", "content": "in"}, {"role": "assistant", "content": content}]


@pytest.mark.parametrize(
    ("prompt", "completion", "head", "tail"),
    [
        ("it is ", "Paris", "it is", " Paris"),
        ("it is  ", "Paris", "it is", "  Paris"),
        (replying("it is "), "Paris", "in ,\nit is", " Paris"),
        (replying("it is"), " Paris", "in ,\nit is", " Paris"),
        (replying("it is\n"), " Paris", "in ,\nit is\n", " Paris"),
        (replying([{"type": "text", "text": "it is "}]), "Paris", "in ,\nit is", " Paris"),
        (replying(""), " Paris", "in ,\n", " Paris"),
    ],
)
def test_white_space_at_a_prompts_end_is_kept(speller, llama_oracle, prompt, completion, head, tail):
    start, whole = len(speller.tokenizer.encode(head)), speller.tokenizer.encode(head + tail)
    scores, tokens = speller.score(prompt, completion, prepend_bos=False, return_tokens=True)
    assert tokens == [whole[start:]]
    assert_close(scores, expected_scores(llama_oracle, [whole[:start]], tokens))


@pytest.mark.parametrize(
    ("prompts", "completions", "options", "message"),
    [
        ("w7", [" w5", " w6"], {}, "1 prompts and 2 completions"),
        ("w7", [], {}, "list of completions is empty"),
        ("w7", CHAT, {}, "not a message"),
        (["w7", "w8"], [" w5", None], {}, "Completion 1 is a NoneType"),
        ("w7", [1.5], {}, "Completion 0 must be a flat list"),
        ("w7", [D_VOCAB], {}, "Completion 0 holds an id"),
        ("w7", [-100], {}, "Completion 0 holds an id"),
        ("w7", [5] * 511, {}, "513 tokens"),
        ("w7", "w5", {}, "cannot spell completion 0"),
        ("", " w5", {"prepend_bos": False}, "Prompt 0 has no tokens"),
        (torch.tensor([[5, 6], [5, 0]]), [[7], [7]], {}, "Prompt 1 ends with the pad token"),
        ([5, 6, 7], [7], {"attention_mask": torch.tensor([1, 0, 1])}, "only padding"),
        ("w7", " w5", {"fwd_hooks": [(LOGITS, edits.Scale(2.0))]}, "needs all logits"),
    ],
)
def test_bad_input_is_named(llama, prompts, completions, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        llama.score(prompts, completions, **options)
    assert llama.score("w7", " w5") < 0


@pytest.mark.parametrize(
    "change",
    [
        {"targets": None},
        {"reduction": None},
        {"targets": Targets([2], [5])},
        {"targets": Targets([0], [D_VOCAB])},
        {"targets": Targets([0, 1], [5])},
        {"sites": [MID]},
        {"logit_tokens": [5]},
    ],
)
def test_a_backend_refuses_targets_that_do_not_fit(llama, change):
    def validate(capture):
        validate_job(
            JobSpec(prompts=[Prompt([5, 6, 7])], padding=Padding([3], [0], 3), captures=[capture]), llama._context.info
        )

    sound = Capture([LOGITS], [Positions(0, 2)], None, reduction="log_probs", targets=Targets([1], [5]))
    validate(msgspec.msgpack.decode(msgspec.msgpack.encode(sound), type=Capture))
    with pytest.raises(ValueError, match="log_probs"):
        validate(msgspec.structs.replace(sound, **change))
