"""Joining each prompt to its completion."""

from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from ..._utils.detokenizer import decode
from ...protocol.tokens import Padding
from .codec import Batch, TextCodec
from .prompts import Prompts, TemplateKwargs, as_list, checked_text, id_rows, with_longer_reply

# How much of a prompt's end a text is tokenised after.
_CONTEXT_TOKENS = 8
# A prompt's ids, and its completion's.
Pair = tuple[list[int], list[int]]


def with_completions(text: TextCodec, prompts: Batch, completions: Any, d_vocab: int, n_ctx: int) -> Batch:
    """Padded on the right."""
    pairs = _pairs(text, prompts.rows, completions)
    for number, (prompt, ending) in enumerate(pairs):
        if ending and not 0 <= min(ending) <= max(ending) < d_vocab:
            raise ValueError(f"Completion {number} holds an id outside 0 to {d_vocab - 1}.")
        if len(prompt) + len(ending) > n_ctx:
            raise ValueError(
                f"Prompt {number} and its completion have {len(prompt) + len(ending)} tokens, and the context limit is "
                f"{n_ctx}. Shorten one, or raise max_model_len if the model allows."
            )
    rows = [prompt + ending for prompt, ending in pairs]
    padding = Padding.on_side(list(map(len, rows)), "right")
    tokens = padding.pad(rows, text.pad_id())
    starts = [len(prompt) for prompt, _ in pairs]
    return Batch(rows, padding, "right", prompts.kind, tokens, completion_starts=starts, sources=prompts.sources)


def untrimmed(text: TextCodec, prompts: Batch, chats: Prompts, template_kwargs: TemplateKwargs) -> Batch:
    """With the white space that the template has cut from the end of each open reply, for a completion follows it."""
    tokenizer = text.require_tokenizer()
    rows = list(prompts.rows)
    for number, chat in enumerate(as_list(chats)[0]):
        longer = with_longer_reply(chat, "x")
        if longer is None or decode(tokenizer, rows[number][-_CONTEXT_TOKENS:])[-1:].isspace():
            continue
        (ids,) = text.encode([longer], "chat", False, template_kwargs, continues=True)
        before, found, after = decode(tokenizer, ids).rpartition("x")
        lost = before.removeprefix(before.rstrip())
        if found and not after and lost:
            rows[number] = rows[number] + _ids_apart(tokenizer, number, rows[number][-_CONTEXT_TOKENS:], lost)
    padding = Padding.on_side(list(map(len, rows)), prompts.side)
    return Batch(rows, padding, prompts.side, prompts.kind, padding.pad(rows, text.pad_id()), sources=prompts.sources)


def refuse_padding(text: TextCodec, prompts: Batch) -> None:
    """Ids with no mask run as given, and a completion after padding would get plausible scores."""
    pad = getattr(text.tokenizer, "pad_token_id", None)
    if prompts.kind == "ids" and prompts.padding.is_full:
        is_padded = np.array([row[-1] == pad for row in prompts.rows])
        if is_padded.any() and not is_padded.all():
            raise ValueError(
                f"Prompt {is_padded.argmax()} ends with the pad token. Pass attention_mask, with ones for the tokens "
                "that are meant, or pass the prompts without their padding."
            )


def _pairs(text: TextCodec, prompts: list[list[int]], completions: Any) -> list[Pair]:
    try:
        given, kind = as_list(completions)
        if kind == "chat":
            raise TypeError("Give the reply's text, not a message.")
        own: list[Any] = id_rows(given) if kind == "ids" else list(map(checked_text, range(len(given)), given))
    except (TypeError, ValueError) as error:
        problem = str(error).replace("Prompt", "Completion").replace("prompts", "completions")
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"In `completions`: {problem}") from None
    if len(own) != len(prompts):
        raise ValueError(
            f"There are {len(prompts)} prompts and {len(own)} completions. Repeat a prompt for each of its completions."
        )
    if kind == "ids":
        return list(zip(prompts, own, strict=True))
    return divided(text.require_tokenizer(), prompts, own)


def divided(tokenizer: PreTrainedTokenizerBase, prompts: list[list[int]], texts: list[str]) -> list[Pair]:
    """Each text gets its tokens where it follows its prompt. Alone, some tokenizers would put a space before it."""
    contexts = [decode(tokenizer, prompt[-_CONTEXT_TOKENS:]) for prompt in prompts]
    pairs = []
    for number, row in enumerate(_ids_after(tokenizer, contexts, texts)):
        prompt = prompts[number]
        text = texts[number]
        if row is None and contexts[number].endswith(" "):
            prompt, text = _with_spaces_moved(tokenizer, prompt, text)
            (row,) = _ids_after(tokenizer, [decode(tokenizer, prompt[-_CONTEXT_TOKENS:])], [text])
        if row is None:
            row = _ids_apart(tokenizer, number, prompt[-_CONTEXT_TOKENS:], text)
        pairs.append((prompt, row))
    return pairs


def _with_spaces_moved(tokenizer: PreTrainedTokenizerBase, prompt: list[int], text: str) -> tuple[list[int], str]:
    """The prompt's last tokens go to the text if they are white space. Its first token stays, to predict from."""
    n_kept = len(prompt)
    while n_kept > 1 and not decode(tokenizer, prompt[n_kept - 1 : n_kept]).strip():
        n_kept -= 1
    first = max(n_kept - _CONTEXT_TOKENS, 0)
    spaces = decode(tokenizer, prompt[first:]).removeprefix(decode(tokenizer, prompt[first:n_kept]))
    return prompt[:n_kept], spaces + text


def _ids_after(tokenizer: PreTrainedTokenizerBase, contexts: list[str], texts: list[str]) -> list[list[int] | None]:
    """None where a token would hold parts of both."""
    joined = [context + text for context, text in zip(contexts, texts, strict=True)]
    heads = tokenizer(contexts, add_special_tokens=False, verbose=False)["input_ids"]
    wholes = tokenizer(joined, add_special_tokens=False, verbose=False)["input_ids"]
    rows = []
    for head, whole, text in zip(heads, wholes, texts, strict=True):
        rest = whole[len(head) :]
        divides = whole[: len(head)] == head and (rest or not text)
        rows.append(rest if divides else None)
    return rows


def _ids_apart(tokenizer: PreTrainedTokenizerBase, number: int, end: list[int], text: str) -> list[int]:
    # After a line break, no tokenizer adds a space.
    for row in _ids_after(tokenizer, ["", "\n"], [text, text]):
        if row and decode(tokenizer, end + row) == decode(tokenizer, end) + text:
            return row
    raise ValueError(
        f"This tokenizer cannot spell completion {number} after its prompt's last token. "
        "Divide the text between two tokens, such as before a space, or pass token ids."
    )
