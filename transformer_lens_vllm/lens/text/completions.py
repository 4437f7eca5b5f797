"""Joining each prompt to its completion."""

import warnings
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from ..._utils.detokenizer import decode
from ...protocol.padding import Padding
from .batch import Batch
from .codec import TextCodec
from .prompts import as_list, checked_text, id_rows

# How much of a prompt's end a text is tokenised after.
_CONTEXT_TOKENS = 8


def with_completions(text: TextCodec, prompts: Batch, completions: Any, d_vocab: int, n_ctx: int) -> Batch:
    """Padded on the right."""
    endings = _completion_ids(text, prompts.rows, completions)
    for number, (prompt, ending) in enumerate(zip(prompts.rows, endings, strict=True)):
        if ending and not 0 <= min(ending) <= max(ending) < d_vocab:
            raise ValueError(f"Completion {number} holds an id outside 0 to {d_vocab - 1}.")
        if len(prompt) + len(ending) > n_ctx:
            raise ValueError(
                f"Prompt {number} and its completion have {len(prompt) + len(ending)} tokens, and the context limit is "
                f"{n_ctx}. Shorten one, or raise max_model_len if the model allows."
            )
    rows = [prompt + ending for prompt, ending in zip(prompts.rows, endings, strict=True)]
    padding = Padding.on_side(list(map(len, rows)), "right")
    tokens = padding.pad(rows, text.pad_id())
    return Batch(rows, padding, "right", prompts.kind, tokens, completion_starts=prompts.padding.lengths)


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


def _completion_ids(text: TextCodec, prompts: list[list[int]], completions: Any) -> list[list[int]]:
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
    return own if kind == "ids" else continuation_ids(text.require_tokenizer(), prompts, own)


def continuation_ids(tokenizer: PreTrainedTokenizerBase, prompts: list[list[int]], texts: list[str]) -> list[list[int]]:
    """Each text's tokens where it follows its prompt. Alone, some tokenizers would put a space before it."""
    ends = [prompt[-_CONTEXT_TOKENS:] for prompt in prompts]
    contexts = [decode(tokenizer, end) for end in ends]
    rows = _ids_after(tokenizer, contexts, texts)
    split = [number for number, row in enumerate(rows) if row is None]
    if spaced := [number for number in split if contexts[number].endswith(" ") and not texts[number][0].isspace()]:
        warnings.warn(
            f"Prompt {spaced[0]} ends with a space that this tokenizer would join to the completion, so its scores "
            "will be low. Move the space to the start of the completion.",
            stacklevel=1,
        )
    return [
        _ids_apart(tokenizer, number, ends[number], texts[number]) if row is None else row
        for number, row in enumerate(rows)
    ]


def _ids_after(tokenizer: PreTrainedTokenizerBase, contexts: list[str], texts: list[str]) -> list[list[int] | None]:
    """None where a token would hold parts of both."""
    joined = [context + text for context, text in zip(contexts, texts, strict=True)]
    heads, wholes = (
        tokenizer(each, add_special_tokens=False, verbose=False)["input_ids"] for each in (contexts, joined)
    )
    return [
        whole[len(head) :] if whole[: len(head)] == head and (len(whole) > len(head) or not text) else None
        for head, whole, text in zip(heads, wholes, texts, strict=True)
    ]


def _ids_apart(tokenizer: PreTrainedTokenizerBase, number: int, end: list[int], text: str) -> list[int]:
    # After a line break, no tokenizer adds a space.
    for row in _ids_after(tokenizer, ["", "\n"], [text, text]):
        if row and decode(tokenizer, end + row) == decode(tokenizer, end) + text:
            return row
    raise ValueError(
        f"This tokenizer cannot spell completion {number} after its prompt's last token. "
        "Divide the text between two tokens, such as before a space, or pass token ids."
    )
