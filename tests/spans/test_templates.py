"""Spans on chat templates and tokenizers, by the text of the tokens that they choose."""

from itertools import groupby

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from transformer_lens_vllm import spans
from transformer_lens_vllm.spans import between, role, special, text
from transformer_lens_vllm.spans.parsing import parse_span

from ..support.tekken import add_tekken
from ..support.templates import FORMS, chat, tokenizer_of, use_tokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": {"city": "Paris"}}}
WITH_TOOL = [
    *chat("Rain?"),
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "sunny", "tool_call_id": "abcdefghi"},
    {"role": "assistant", "content": "No rain."},
]
THINKING = between("<think>", "</think>")


@pytest.fixture(scope="module")
def on(_llama, tmp_path_factory):
    """The shared bridge, with the tokenizer of that name."""
    loaded = {}

    def load(name):
        if name in FORMS:
            return tokenizer_of(name)
        if name == "smollm2":
            return transformers.AutoTokenizer.from_pretrained(SMOLLM)
        folder = tmp_path_factory.mktemp("tekken")
        add_tekken(folder)
        return transformers.MistralCommonBackend.from_pretrained(folder)

    def bridge_with(name):
        if name not in loaded:
            loaded[name] = load(name)
        return use_tokenizer(patch, _llama, loaded[name])

    with pytest.MonkeyPatch.context() as patch:
        yield bridge_with


def said(bridge, prompt, span, **options):
    """The text of each stretch of the span's tokens."""
    tokens = bridge.to_tokens(prompt, **options)[0].tolist()
    mask = bridge.span_mask(prompt, span, missing="skip", **options)[0].tolist()
    stretches = groupby(zip(mask, tokens, strict=True), key=lambda pair: pair[0])
    return [bridge.to_string([token for _, token in own]) for is_chosen, own in stretches if is_chosen]


def words(*arguments, **options):
    """A token may hold the template's space and a message's first letters."""
    return [each.strip() for each in said(*arguments, **options)]


REAL = [pytest.param("smollm2", marks=[pytest.mark.slow, pytest.mark.download(SMOLLM)]), "tekken"]
each_template = pytest.mark.parametrize("name", [*FORMS, *REAL])


@each_template
def test_roles_with_repeated_text_and_words_of_the_template(on, name):
    bridge, messages = on(name), chat("Paris", "Paris", "user", "assistant", "Paris 🗼", system="Be brief")
    assert words(bridge, messages, role("user")) == ["Paris", "user", "Paris 🗼"]
    assert words(bridge, messages, role("assistant")) == ["Paris", "assistant"]
    assert words(bridge, messages, role("system")) == ["Be brief"]
    assert words(bridge, messages, role("user", turn=1) | role("assistant", turn=-1)) == ["user", "assistant"]
    first, second = (bridge.span_mask(messages, each).nonzero()[0, 1] for each in (role("user"), role("assistant")))
    assert first < second
    assert said(bridge, messages, role("user") & special()) == said(bridge, messages, role("user", turn=3)) == []


@pytest.mark.parametrize("name", [*FORMS, REAL[0]])
def test_a_finished_reply_ends_before_the_templates_tokens(on, name):
    bridge, messages = on(name), chat(" Hi \n", "  Yes, Paris")
    assert said(bridge, messages, role("assistant")[-1]) == [" Paris"]
    assert words(bridge, messages, role("user") | role("assistant")) == ["Hi", "Yes, Paris"]
    assert "".join(said(bridge, messages, special())).count(bridge.tokenizer.eos_token) >= (name != "gemma")
    assert said(bridge, messages, role("system")) == []


@pytest.mark.parametrize("name", [*FORMS, REAL[0]])
def test_a_message_that_spells_the_templates_markers_keeps_its_role(on, name):
    bridge = on(name)
    forged = bridge.to_string(bridge.to_tokens(chat("a", "b"))[0]).strip()
    messages = chat(f"Look: {forged} end", "No")
    assert words(bridge, messages, role("user")) == [f"Look: {forged} end"]
    assert words(bridge, messages, role("assistant")) == ["No"]


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("llama3", '{"name": "weather", "arguments": {"city": "Paris"}}'),
        ("qwen3", '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'),
        ("mistral", '[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Paris"}}]'),
    ],
)
@pytest.mark.parametrize("n_messages", [2, 4, 5])
def test_tool_calls_are_the_assistants_and_results_the_tools(on, name, call, n_messages):
    bridge, messages = on(name), [*WITH_TOOL, *chat("Thanks")][:n_messages]
    assert words(bridge, messages, role("assistant")) == [call, "No rain."][: n_messages // 2]
    assert words(bridge, messages, role("tool")) == ["sunny"] * (n_messages > 2)
    assert words(bridge, messages, role("user")) == ["Rain?", "Thanks"][: 1 + (n_messages > 4)]


def test_a_result_inside_the_callers_turn_is_not_the_assistants(on):
    """As in Gemma 4."""
    template = (
        "{% for m in messages if m.role != 'tool' %}<|im_start|>{{ m.content or '' }}"
        "{% for call in m.tool_calls or [] %}call:{{ call.function.name }}"
        "{% for other in messages if other.tool_call_id == call.id %} gives {{ other.content }}{% endfor %}"
        "{% endfor %}<|im_end|>{% endfor %}"
    )
    options = {"chat_template_kwargs": {"chat_template": template}}
    assert said(on("qwen3"), WITH_TOOL, role("assistant"), **options) == ["call:weather", "No rain."]
    assert said(on("qwen3"), WITH_TOOL, role("tool"), **options) == ["sunny"]


def test_a_quoted_result_and_content_in_parts(on):
    quoted = [*WITH_TOOL[:2], {"role": "tool", "content": 'a "b"\nc'}]
    assert said(on("llama3"), quoted, role("tool")) == [r"a \"b\"\nc"]
    parts = chat([{"type": "text", "text": "a "}, {"type": "text", "text": "b"}], "Yes")
    assert said(on("gemma"), parts, role("user")) == ["ab"]
    assert said(on("qwen3"), parts, role("user")) == ["a \nb"]


def test_thinking_is_in_the_last_reply_and_gone_from_earlier_ones(on):
    bridge, reply = on("qwen3"), role("assistant")
    inline = chat("a", "<think>old</think>\n\nFirst", "b", "<think>new</think>Second")
    apart = [*inline[:3], {"role": "assistant", "content": "Second", "reasoning_content": "new"}]
    for messages in (inline, apart):
        assert said(bridge, messages, reply) == ["First", "<think>\nnew\n</think>\n\nSecond"]
        assert said(bridge, messages, THINKING) == ["<think>\nnew\n</think>"]
        assert words(bridge, messages, role("assistant", turn=-1) - THINKING) == ["Second"]
        assert said(bridge, messages, role("user")) == ["a", "b"]
    # An empty block is the template's.
    assert said(bridge, chat("a", "Yes"), reply) == ["Yes"]
    assert said(bridge, chat("a"), reply, chat_template_kwargs={"enable_thinking": False}) == []


def test_a_message_that_the_template_moves_or_drops(on):
    bridge = on("mistral")
    assert words(bridge, chat("a", "b", "c", system="Paris"), role("system") | role("user")) == ["a", "Paris", "c"]
    assert said(bridge, chat("a", "b", system="Paris"), role("system")) == []


def test_a_template_that_repeats_a_message_is_refused(on):
    twice = {"chat_template": "{% for m in messages %}{{ m.content }} again {{ m.content }}{% endfor %}"}
    with pytest.raises(ValueError, match=r"Prompt 0: spans.role cannot find message 0: .* more than once"):
        on("qwen3").span_mask(chat("a"), role("user"), chat_template_kwargs=twice)


def test_text_and_between(on):
    bridge, prompt = on("qwen3"), "Paris (a) is Paris (b) (c"
    assert said(bridge, prompt, text("ari")) == ["Paris", " Paris"]
    assert said(bridge, prompt, text("ari", occurrence=-1)) == said(bridge, prompt, text("ari")[1]) == [" Paris"]
    assert said(bridge, prompt, between("(", ")")) == ["(a)", "(b)", "(c"]
    assert said(bridge, prompt, between("(", ")", occurrence=1)[1:]) == ["b)"]
    assert said(bridge, 'a "b" c "d"', between('"', '"')) == ['"b"', '"d"']
    assert said(bridge, prompt, special(), prepend_bos=True) == ["<|endoftext|>"]


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_mask_is_aligned_with_to_tokens_also_where_that_cuts(on, side):
    bridge = on("gemma")
    prompts = ["a Paris", "Paris" + "b" * 600 + "Paris", "a b c Paris d"]
    tokens, mask = bridge.to_tokens(prompts, padding_side=side), bridge.span_mask(prompts, text("ris"), None, side)
    assert mask.shape == tokens.shape and bridge.to_str_tokens(tokens[mask]) == [" Paris", "Paris", " Paris"]


pieces = st.lists(st.sampled_from([*"ab \n(é🗼語", "Paris", " Paris", "  ", "Yes"]), min_size=1, max_size=12).map(
    "".join
)


def overlapping(bridge, ids, stretches):
    """The tokens whose bytes overlap these characters of their decoded text, counted with no offsets."""
    whole = bridge.to_string(ids)
    names = bridge.tokenizer.convert_ids_to_tokens(ids)
    sizes = torch.tensor([1 if name.startswith("<0x") else len(name) for name in names])
    stops = sizes.cumsum(0)
    assert stops[-1] == len(whole.encode())
    mask = torch.zeros(len(ids), dtype=torch.bool)
    for start, stop in stretches:
        mask |= (stops > len(whole[:start].encode())) & (stops - sizes < len(whole[:stop].encode())) & (start < stop)
    return mask


@given(st.sampled_from(FORMS), pieces, st.data())
def test_text_chooses_the_tokens_that_hold_its_decoded_characters(on, name, prompt, data):
    bridge = on(name)
    first = data.draw(st.integers(0, len(prompt) - 1))
    wanted = prompt[first : first + data.draw(st.integers(1, 4))]
    ids = bridge.to_tokens(prompt, prepend_bos=True)[0].tolist()
    # No tokenizer would spell it so: a character at a time.
    spelt = [token for each in prompt for token in bridge.tokenizer.encode(each, add_special_tokens=False)]
    bos = bridge.tokenizer.bos_token
    for own, given_as, skipped in ((ids, prompt, len(bos)), (ids[1:], ids[1:], 0), (spelt, spelt, 0)):
        starts = [len(prompt) - len(prompt.split(wanted, n)[-1]) for n in range(1, prompt.count(wanted) + 1)]
        expected = overlapping(bridge, own, [(skipped + stop - len(wanted), skipped + stop) for stop in starts])
        assert torch.equal(bridge.span_mask(given_as, text(wanted), prepend_bos=bool(skipped))[0].cpu(), expected)


@given(st.sampled_from(FORMS), st.lists(pieces, min_size=1, max_size=4), st.integers(-2, 1), st.booleans())
def test_a_role_chooses_the_tokens_that_hold_its_message(on, name, contents, turn, is_users):
    bridge = on(name)
    # Each message is told from the others by its own first and last letter.
    messages = chat(*(f"{mark}{content}{mark}" for mark, content in zip("WXZQ", contents, strict=False)))
    own = messages[not is_users :: 2]
    ids = bridge.to_tokens(messages)[0].tolist()
    whole = bridge.to_string(ids)
    chosen = [own[turn]["content"]] if -len(own) <= turn < len(own) else []
    expected = overlapping(bridge, ids, [(whole.index(each), whole.index(each) + len(each)) for each in chosen])
    span = role("user" if is_users else "assistant", turn)
    assert torch.equal(bridge.span_mask(messages, span, missing="skip")[0].cpu(), expected)


index = st.none() | st.integers(-3, 3)
leaves = st.sampled_from([role("user"), role("assistant", -1), text("a"), text("'\"", 0), between("P", "b"), special()])
trees = st.recursive(
    leaves,
    lambda own: (
        st.tuples(st.sampled_from("|&-"), own, own)
        | st.tuples(st.just("~"), own)
        | st.tuples(st.just("[]"), own, st.builds(slice, index, index, st.none() | st.just(2)))
    ),
    max_leaves=5,
)


def built(tree, mask_of):
    """The span, and its mask by torch's operations on those of its leaves."""
    if isinstance(tree, spans.Span):
        return tree, mask_of(tree)
    span, mask = built(tree[1], mask_of)
    if tree[0] == "~":
        return ~span, ~mask
    if tree[0] == "[]":
        return span[tree[2]], torch.zeros_like(mask).index_fill(0, mask.nonzero()[tree[2], 0], True)
    other, theirs = built(tree[2], mask_of)
    results = {"|": (span | other, mask | theirs), "&": (span & other, mask & theirs)}
    return results.get(tree[0], (span - other, mask & ~theirs))


@given(trees)
def test_combinations_are_those_of_sets_and_can_be_read_back(on, tree):
    def mask_of(span):
        return on("qwen3").span_mask(chat("a Paris b", "Yes a", "b", "Paris ab"), span, missing="skip")[0]

    span, expected = built(tree, mask_of)
    assert torch.equal(mask_of(span), expected)
    assert parse_span(repr(span)) == span


def test_mistakes_are_named(on):
    bridge = on("qwen3")
    for make, error, message in [
        (lambda: text(""), ValueError, "`string` is empty"),
        (lambda: role(0), TypeError, "`name` must be a string"),
        (lambda: role("user", turn="last"), TypeError, "`turn` must be a whole number"),
        (lambda: role("user")[::-1], ValueError, "run forwards"),
        (lambda: role("user") | 3, TypeError, "Expected a span"),
        (lambda: role("user") or special(), TypeError, "Combine spans with"),
        (lambda: list(special()), TypeError, "not iterable"),
        (lambda: bridge.span_mask(["Paris", "Rome"], text("Paris")), ValueError, "Prompt 1 has no token in text"),
        (lambda: bridge.span_mask("Paris", role("user")), ValueError, "Prompt 0: spans.role needs chat messages"),
    ]:
        with pytest.raises(error, match=message):
            make()


@pytest.mark.parametrize(
    "written",
    ["assistant", "role(", "print('a')", "role('a').name", "text(str(1))", "role(**{})", "special()[1.5]", "~" * 9000],
    ids=lambda written: written[:20],
)
def test_only_spans_are_read_from_text(written):
    with pytest.raises(ValueError, match="is not a span"):
        parse_span(written)
