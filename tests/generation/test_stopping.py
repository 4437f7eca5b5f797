"""Stopping criteria, stop strings, and the text of tokens as they arrive."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import MaxLengthCriteria, StoppingCriteria, StoppingCriteriaList

from transformer_lens_vllm import VLLMBridge

from ..support import assert_close
from ..support.encoding import llama_on_both_backends  # noqa: F401
from ..support.generation import GREEDY, PATTERN, POST, PRE, assert_rows_equal_one_pass, streamed
from ..support.replies import saying

TEXTS = ["w5 w6 w7 w8 w9", "w10", "w11 w12 w13"]
TOKENS = {"return_type": "tokens", **GREEDY}


class AtWidths(StoppingCriteria):
    """Stops each row at its own width of the batch."""

    def __init__(self, widths):
        self.widths, self.seen = widths, []

    def __call__(self, input_ids, scores, **kwargs):
        self.seen.append((input_ids.cpu(), scores.cpu()))
        return torch.tensor(self.widths, device=input_ids.device) == input_ids.shape[1]


@pytest.fixture(scope="module")
def two_at_a_time(tiny):
    with VLLMBridge.from_pretrained(tiny("llama"), max_num_seqs=2, max_num_batched_tokens=16) as bridge:
        yield bridge


@pytest.mark.parametrize("engine", ["llama", "two_at_a_time"])
def test_stopping_criteria_see_the_padded_batch(request, llama, llama_oracle, engine):
    bridge, longest = request.getfixturevalue(engine), StoppingCriteriaList([MaxLengthCriteria(9)])
    tokens, expected = (model.generate(TEXTS, stopping_criteria=longest, **TOKENS) for model in (bridge, llama_oracle))
    assert tokens.shape == (3, 9) and torch.equal(tokens.cpu(), expected)

    ours, theirs = AtWidths([8, 11, 7]), AtWidths([8, 11, 7])
    expected = llama_oracle.generate(TEXTS, stopping_criteria=theirs, **TOKENS)
    options = {"return_cache": True, "names_filter": [POST, PATTERN], **TOKENS}
    tokens, cache = bridge.generate(TEXTS, stopping_criteria=ours, **options)
    assert torch.equal(tokens.cpu(), expected)
    assert_rows_equal_one_pass(llama_oracle, tokens, cache)
    for (ids, scores), (their_ids, their_scores) in zip(ours.seen, theirs.seen, strict=True):
        running = torch.tensor(ours.widths) >= ids.shape[1]
        assert torch.equal(ids, their_ids)
        assert_close(scores[running], their_scores[running])

    for names in (None, POST):
        steps = streamed(bridge, TEXTS, names, stopping_criteria=AtWidths(ours.widths), **GREEDY)
        for row, width in enumerate(ours.widths):
            assert [step.token for step in steps if step.row == row] == expected[row, 6:width].tolist()


def test_criteria_see_processed_scores_and_no_hook_runs_after_the_stop(llama):
    criterion, widths = AtWidths([8, 8, 8]), []
    hooks = [(PRE, lambda x, hook: widths.append(x.shape[1]))]
    flat = [None, [lambda ids, logits: torch.ones_like(logits)], None]
    llama.generate(TEXTS, stopping_criteria=criterion, logits_processors=flat, fwd_hooks=hooks, **TOKENS)
    assert [(scores == 1).all(dim=1).tolist() for _, scores in criterion.seen] == [[False, True, False]] * 2
    assert widths == [6, 1]
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        llama.generate(TEXTS, stopping_criteria=AtWidths([8, 8]))


def byte_level():
    """As GPT-2's, with one token that ends inside a character."""
    pieces = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġæ"]
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, [("Ġ", "æ")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="<s>")


def byte_fallback():
    """As Llama 2's, whose tokens lose their leading space when they come first."""
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁acf"]
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="<s>")


@pytest.fixture(scope="module", params=[byte_level, byte_fallback])
def bytewise(request, tiny):
    with VLLMBridge.from_pretrained(tiny("llama"), tokenizer=request.param()) as bridge:
        yield bridge


def ids_of(bridge, text):
    return bridge.to_tokens(text, prepend_bos=False)[0].tolist()


def test_streamed_pieces_join_to_the_decoded_text(bytewise):
    pieces = [step.text for step in streamed(bytewise, "京", **saying(ids_of(bytewise, " café 東京")), **GREEDY)]
    assert "".join(pieces) == " café 東京"
    # A reply may begin and end inside a character.
    ids = ids_of(bytewise, "a東京 é")[:-1]
    steps = streamed(bytewise, ids[:2], **saying(ids[2:]), **GREEDY)
    assert "a" + "".join(step.text for step in steps) == "a東京 \ufffd"


def test_a_stop_string_ends_the_reply_at_the_token_that_completes_it(bytewise):
    @given(st.text("a é東京", min_size=1, max_size=5), st.data())
    def check(reply, data):
        prompt = "c東"
        text, start = prompt + reply, data.draw(st.integers(1, len(reply) + 1))
        stop = text[start : data.draw(st.integers(max(start + 1, 3), len(text)))]
        end = text.index(stop, max(3 - len(stop), 0)) + len(stop)
        said = saying(ids_of(bytewise, reply + "ff"))
        tokens = bytewise.generate(prompt, stop_strings=stop, prepend_bos=False, **said, **TOKENS)
        assert tokens.shape[1] == len(ids_of(bytewise, text[:end]))

    check()
