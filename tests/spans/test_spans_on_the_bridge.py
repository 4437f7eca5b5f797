"""Spans wherever positions go. The oracle is given the indices of `span_mask`, which `test_templates.py` checks."""

import pytest
import torch

from transformer_lens_vllm import edits, readouts
from transformer_lens_vllm.harvest import Harvest
from transformer_lens_vllm.spans import between, role, special, text

from ..support import assert_close, random_vector
from ..support.generation import GREEDY
from ..support.pooling import POOLS, POST, PRE
from ..support.replies import saying
from ..support.templates import chat, tokenizer_of, use_tokenizer

SCORES, PATTERN = "blocks.1.attn.hook_attn_scores", "blocks.2.attn.hook_pattern"
V = random_vector(128)
CHATS = [chat("Paris?", "<think>a b</think>Yes Paris"), chat("a", "b", "Is Paris big?", "Yes")]
QUESTIONS = [chat("Paris?"), chat("a", "b", "Is Paris big?")]
REPLY = role("assistant", turn=-1)
ANSWER = REPLY - between("<think>", "</think>")
REPLIES = ["<think>a</think>Yes 🗼<|im_end|>", "Paris is Paris<|im_end|>"]


@pytest.fixture
def bridge(llama, monkeypatch):
    return use_tokenizer(monkeypatch, llama, tokenizer_of("qwen3"))


def indices(bridge, prompt, span):
    return bridge.span_mask(prompt, span)[0].nonzero()[:, 0].tolist()


def cache_of(oracle, tokens, hooks=()):
    with torch.no_grad(), oracle.hooks(list(hooks)):
        return oracle.run_with_cache(tokens.cpu().view(1, -1))


def generate(bridge, prompts=QUESTIONS, replies=REPLIES, **options):
    """With these replies. Returns the cache, and each row's tokens."""
    forced = [bridge.tokenizer.encode(each) for each in replies]
    options = {"names_filter": POST, "do_sample": False, "verbose": False, "return_cache": True} | options
    processors = [saying(ids)["logits_processors"] for ids in forced]
    cache = bridge.generate(prompts, 20, logits_processors=processors, **options)[1]
    opened = {"chat_template_kwargs": {"continue_final_message": True}}
    heads = [bridge.to_tokens(each, **opened if each[-1]["role"] == "assistant" else {})[0] for each in prompts]
    return cache, [(head.cpu(), torch.tensor(ids)) for head, ids in zip(heads, forced, strict=True)]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("as_mask", [False, True])
def test_caches_logits_readouts_and_recorders(bridge, llama_oracle, side, as_mask):
    span = ANSWER | text("Paris", occurrence=0)
    where = bridge.span_mask(CHATS, span, padding_side=side) if as_mask else span
    probe = {"probe": readouts.Linear(POST, V)}
    with bridge.record(POST, positions=span) as recorder:
        logits, cache = bridge.run_with_cache(
            CHATS, names_filter=[POST, PATTERN], positions=where, padding_side=side, readouts=probe
        )
    for row, messages in enumerate(CHATS):
        expected_logits, expected = cache_of(llama_oracle, bridge.to_tokens(messages))
        own, real = indices(bridge, messages, span), cache.attention_mask[row].bool()
        assert_close(logits[row, real], expected_logits[0, own])
        assert_close(cache[POST][row, real], expected[POST][0, own])
        assert_close(cache["probe"][row, real].flatten(), expected[POST][0, own] @ V)
        assert_close(recorder.collect()[row].activations[POST], expected[POST][0, own])


def test_edits_and_knockouts_in_a_pass_with_gradients_and_from_a_file(bridge, llama_oracle, tmp_path):
    learned, city = V.clone().requires_grad_(), text("Paris") & role("user")
    hooks = [(PRE, edits.Add(learned, positions=ANSWER[:2])), (SCORES, edits.MaskAttention(city, role("assistant")))]
    edits.save(tmp_path / "edits.safetensors", hooks)
    logits = bridge(CHATS, fwd_hooks=hooks, padding_side="left")
    assert_close(bridge(CHATS, fwd_hooks=edits.load(tmp_path / "edits.safetensors"), padding_side="left"), logits)
    for row, messages in enumerate(CHATS):
        tokens = bridge.to_tokens(messages).cpu()
        first, keys, queries = (indices(bridge, messages, each) for each in (ANSWER[:2], city, role("assistant")))
        plain = [(PRE, edits.Add(learned, positions=first)), (SCORES, edits.MaskAttention(keys, queries))]
        ours, expected = logits[row, -tokens.shape[1] :], llama_oracle.run_with_hooks(tokens, fwd_hooks=plain)[0]
        assert_close(ours, expected)
        assert_close(*(torch.autograd.grad(x[-1, 7], learned, retain_graph=True)[0] for x in (ours, expected)))


def test_an_edit_has_a_value_for_each_position_of_a_mask_or_span(bridge):
    tokens, values = bridge.to_tokens(["Paris a Paris b", "a Paris b Paris"]), random_vector(2, 2, 128)
    mask = bridge.span_mask(tokens, text("Paris"))
    for where in (mask, text("Paris"), mask & ~special()):
        x = bridge.run_with_cache(tokens, names_filter=PRE, fwd_hooks=[(PRE, edits.Set(values, where))])[1][PRE]
        assert torch.equal(x[mask].cpu(), values.flatten(0, 1))


def test_a_completion_is_the_assistants_reply(bridge):
    def scores(where):
        return bridge.score(QUESTIONS, ["Yes Paris", "No no"], fwd_hooks=[(PRE, edits.Add(V, positions=where))])

    assert_close(scores(REPLY), scores("generated"))
    assert_close(scores(text("Yes", 0) | text("N", 0)), scores("generated" & REPLY[0]))


@pytest.mark.parametrize(
    ("span", "said"),
    [
        (REPLY, ["<think>a</think>Yes 🗼", "Paris is Paris"]),
        (ANSWER, ["Yes 🗼", "Paris is Paris"]),
        (role("assistant")[:2], ["<think>a", "bParis"]),
        (ANSWER[-2:] - text("🗼") | text("🗼"), ["🗼", " is Paris"]),
        (text("Paris", occurrence=-1), ["Paris", " Paris"]),
        (~role("assistant") & "generated", ["<|im_end|>"] * 2),
        ("generated", REPLIES),
    ],
    ids=repr,
)
def test_in_generation_a_span_covers_the_new_tokens_that_fall_in_it(bridge, llama_oracle, span, said):
    with bridge.record("embed.hook_in", positions=span) as recorder:
        cache, rows = generate(bridge, positions=span, names_filter=[POST, PATTERN, "embed.hook_in", "hook_embed"])
    pooled = {pool: generate(bridge, positions=span, pool=pool)[0][POST] for pool in POOLS}
    for row, (head, reply) in enumerate(rows):
        real = cache.attention_mask[row].bool()
        assert bridge.to_string(cache["embed.hook_in"][row, real]) == said[row]
        assert bridge.to_string(recorder.collect()[row].activations["embed.hook_in"]) == said[row]
        expected = cache_of(llama_oracle, torch.cat([head, reply]))[1][POST][0]
        # Each kept row is that of one position of the whole sequence.
        kept = cache[POST][row, real].cpu()
        assert_close(kept, expected[torch.cdist(kept, expected).argmin(dim=1)])
        for pool, x in pooled.items():
            assert_close(x[row], POOLS[pool](kept))


def test_an_edit_of_the_reply_reaches_the_new_tokens_and_an_open_message(bridge, llama_oracle):
    prompts = [QUESTIONS[1], chat("a", "Paris is")]
    cache, rows = generate(bridge, prompts, fwd_hooks=[(PRE, edits.Add(V, positions=REPLY))])
    for row, n_open in enumerate([0, 2]):
        head, reply = rows[row]
        plain = [(PRE, edits.Add(V, positions=slice(len(head) - n_open, None)))]
        expected = cache_of(llama_oracle, torch.cat([head, reply]), plain)[1][POST][0]
        assert_close(cache[POST][row, cache.attention_mask[row].bool()], expected)


def test_an_edit_is_refused_where_the_reply_decides_its_tokens(bridge):
    def steered(span):
        return bridge.generate(QUESTIONS, 3, n=2, fwd_hooks=[(PRE, edits.Add(V, 5.0, span))], **GREEDY)

    for span in (text("Paris"), ANSWER, REPLY[-1], special(), text("Paris", occurrence=-1) & "prompt"):
        with pytest.raises(ValueError, match="depends on what is generated"):
            steered(span)
    assert steered(text("Paris") & "prompt") == steered(text("Paris", 0)) == steered(text("Paris") & role("user"))


@pytest.mark.parametrize("span", [REPLY, ANSWER])
def test_a_reply_with_no_token_is_nan_and_spares_the_others(bridge, span):
    with pytest.warns(UserWarning, match=r"Rows \[0\] ended with no token"):
        x = generate(bridge, replies=["<|im_end|>", REPLIES[1]], positions=span, pool="mean")[0][POST]
    assert x[0].isnan().all() and x[1].isfinite().all()


def test_mistakes_are_named(bridge, llama_oracle, tmp_path):
    mask, absent = bridge.span_mask(CHATS, REPLY), text("big")
    for call, message in [
        (lambda: bridge.run_with_cache(CHATS, positions=absent), "Prompt 0 has no token in text"),
        (lambda: bridge(CHATS, fwd_hooks=[(PRE, edits.Add(V, positions=absent))]), "Prompt 0 has no token in text"),
        (lambda: generate(bridge, positions=role("system")), "Prompt 0 has no token in role"),
        (lambda: bridge(CHATS, positions=mask[:, 1:]), "has shape"),
        (lambda: bridge(CHATS, positions=bridge.span_mask(CHATS, special()), padding_side="left"), "True at padding"),
        (lambda: bridge.generate(QUESTIONS, fwd_hooks=[(PRE, edits.Add(V, positions=mask))]), "pads otherwise"),
        (lambda: bridge(torch.zeros(1, 3, 128), positions=special()), "this input is vectors"),
        (lambda: cache_of(llama_oracle, mask[0].long(), [(PRE, edits.Add(V, positions=REPLY))]), "Give indices"),
        (lambda: bridge.iter_activations(CHATS, POST, positions=mask), "needs a batch that you chose"),
        (lambda: bridge.iter_activations(CHATS, POST, missing="skip"), "Pass those too"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="belongs to one batch"):
        edits.save(tmp_path / "edits.safetensors", [(PRE, edits.Add(V, positions=mask | REPLY))])


@pytest.mark.parametrize("pool", [None, *POOLS])
def test_a_harvest_keeps_the_chosen_tokens_and_skips_rows_without_them(bridge, llama_oracle, tmp_path, pool):
    rows = [CHATS[0], QUESTIONS[0], CHATS[1]]
    options = {"positions": ANSWER, "pool": pool, "verbose": False, "shard_tokens": 50}
    with pytest.raises(ValueError, match=r"Row 1 .* has no token in role.*`missing`"):
        bridge.harvest(rows, tmp_path, POST, **options)
    bridge.harvest(rows, tmp_path, POST, missing="skip", **options)
    harvest = Harvest(tmp_path)
    assert (harvest.n_prompts, harvest.manifest.format) == (2, 2)
    for number, row in enumerate([0, 2]):
        tokens, own = bridge.to_tokens(rows[row])[0].cpu(), indices(bridge, rows[row], ANSWER)
        expected, found = cache_of(llama_oracle, tokens)[1][POST][0, own], harvest.prompt(number)
        assert_close(found[POST], POOLS[pool](expected)[None] if pool else expected)
        assert (found.positions.tolist(), found.rows.tolist()) == (own, [row])
        assert torch.equal(found.token_ids, tokens[own])
    assert pool or harvest[-1]["position"] == own[-1]
    bridge.harvest(rows, tmp_path, POST, missing="skip", **options)
    with pytest.raises(ValueError, match="positions was"):
        bridge.harvest(rows, tmp_path, POST, missing="skip", **options | {"positions": REPLY})


@pytest.mark.parametrize("cut", [{"pack": 16}, {"max_length": 16, "too_long": "split"}], ids=["pack", "split"])
def test_a_span_is_found_before_its_row_is_cut_and_an_index_afterwards(bridge, cut):
    def kept(positions):
        batches = list(bridge.iter_activations(CHATS, "embed.hook_in", positions=positions, **cut))
        assert all(torch.equal(batch["embed.hook_in"], batch.token_ids) for batch in batches)
        return batches[0]

    assert bridge.to_string(kept(role("user")).token_ids) == "Paris?aIs Paris big?"
    assert kept(0).positions.tolist() == [0] * len(kept(None).rows)


def test_corpus_methods_run_edits_with_spans_and_search_within_one(bridge):
    with bridge.hooks([(PRE, edits.Add(V, positions=role("user", turn=1)))]):
        (batch,) = bridge.iter_activations(CHATS, POST, missing="skip")
        assert batch.rows.tolist() == [1]
        assert_close(batch[POST], bridge.run_with_cache(CHATS[1], names_filter=POST)[1][POST][0])
    top = bridge.top_activations(CHATS, readouts.Linear(POST, V), k=9, context=1, positions=text("Paris"))
    found = sorted((each.row, each.before + each.token + each.after) for each in top.examples(0))
    assert found == [(0, "\nParis?"), (0, "Yes Paris<|im_end|>"), (1, "s Paris b")]
