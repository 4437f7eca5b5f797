"""The forms that prompts come in, and what can be wrong with one."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..._utils.checks import surrogate_problem

Messages = Sequence[dict[str, Any]]
Prompts = (
    str | Sequence[str] | Tensor | np.ndarray | Sequence[int] | Sequence[Sequence[int]] | Messages | Sequence[Messages]
)
TemplateKwargs = Mapping[str, Any] | None
PromptKind = Literal["text", "chat", "ids"]
# What a message may hold in place of content.
_WITHOUT_CONTENT = ("tool_calls", "function_call", "tool_responses", "tools", "thinking", "reasoning_content")


class PromptError(ValueError):
    """What is wrong with one prompt of a batch."""

    def __init__(self, number: int, problem: str) -> None:
        super().__init__(number, problem)
        self.number, self.problem = number, problem

    def __str__(self) -> str:
        return f"Prompt {self.number} {self.problem}"


def plain_list(input: Any) -> list[Any]:
    if isinstance(input, Tensor | np.ndarray):
        if input.ndim > 2:
            raise ValueError(
                f"Token ids must have shape [batch, pos], not {tuple(input.shape)}. "
                "Embeddings must be a float tensor, and only a forward pass takes them."
            )
        input = input.tolist() if input.ndim else [input.tolist()]
    elif hasattr(input, "to_pylist") and hasattr(input, "type"):
        # A column of Arrow's, not a table.
        input = input.to_pylist()
    elif getattr(input, "ndim", None) == 1 or (
        isinstance(input, Sequence) and not isinstance(input, bytes | bytearray)
    ):
        input = list(input)
    if not isinstance(input, list):
        raise TypeError(
            f"Prompts must be text, token ids or chat messages, not a {type(input).__name__}. Pass a list or a column."
        )
    return input


def as_list(input: Any) -> tuple[Sequence[Any], PromptKind]:
    """One entry for each prompt, and what they are."""
    if isinstance(input, str):
        return [input], "text"
    input = plain_list(input)
    if not input:
        raise ValueError("The list of prompts is empty. Pass at least one.")
    # A table's missing values are None or NaN, and say nothing of the others.
    first = next((each for each in input if each is not None and not isinstance(each, float)), input[0])
    if isinstance(first, str):
        return input, "text"
    if isinstance(first, dict):
        return [input], "chat"
    is_row = isinstance(first, list | tuple | range) or np.ndim(first) > 0
    if is_row and len(first) and isinstance(first[0], dict):
        return input, "chat"
    return (input if is_row else [input]), "ids"


def id_rows(prompts: Sequence[Any]) -> list[list[int]]:
    rows = []
    for number, prompt in enumerate(prompts):
        ids = np.asarray(prompt.cpu() if isinstance(prompt, Tensor) else prompt)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise TypeError(f"Prompt {number} must be a flat list of integer token ids.")
        rows.append(ids.tolist())
    return rows


def checked_text(number: int, text: Any) -> str:
    if not isinstance(text, str):
        raise TypeError(f"Prompt {number} is a {type(text).__name__} in a list of strings.")
    if problem := surrogate_problem(text):
        raise PromptError(number, problem)
    return text


def check_template_kwargs(tokenizer: PreTrainedTokenizerBase, given: Mapping[str, Any]) -> None:
    """A template passes over a variable that it does not read. A tokenizer without one checks its own keywords."""
    if not (given.get("chat_template") or getattr(tokenizer, "chat_template", None)):
        return
    words = set(re.findall(r"\w+", tokenizer.get_chat_template(given.get("chat_template"), given.get("tools"))))
    if unread := given.keys() - words - {"chat_template", "add_generation_prompt", "continue_final_message"}:
        raise ValueError(
            f"This model's chat template does not read {min(unread)!r}. Leave it out of chat_template_kwargs."
        )


def chat_ids(
    tokenizer: PreTrainedTokenizerBase, number: int, chat: Any, template_kwargs: Mapping[str, Any], continues: bool
) -> list[int]:
    """With `continues`, a final message of the assistant's is left open unless `template_kwargs` say otherwise."""
    if not isinstance(chat, list | tuple | np.ndarray) or not len(chat):
        raise PromptError(number, "is not a list of messages, and others are.")
    messages = [_checked_message(number, message) for message in chat]
    checked_text(number, json.dumps(messages, ensure_ascii=False, skipkeys=True, default=str))
    is_reply = messages[-1]["role"] == "assistant"
    options = dict(template_kwargs)
    if continues and is_reply and not (messages[-1].get("tool_calls") or options.get("add_generation_prompt")):
        options.setdefault("continue_final_message", True)
    options.setdefault("add_generation_prompt", not (is_reply or options.get("continue_final_message")))
    try:
        # Not by way of text: Mistral's tokenizers never read a control token from it.
        return tokenizer.apply_chat_template(messages, tokenize=True, return_dict=False, **options)
    except Exception as error:
        raise PromptError(number, f"could not pass through the chat template: {error}") from error


def _checked_message(number: int, message: Any) -> Any:
    """A template renders a key that is missing as nothing."""
    if not isinstance(message, Mapping):
        raise PromptError(number, f"has a {type(message).__name__} among its messages.")
    contents = (message.get(key) for key in ("content", *_WITHOUT_CONTENT))
    if not isinstance(message.get("role"), str) or all(each is None or each is np.nan for each in contents):
        raise PromptError(
            number,
            f"has a message with the keys {list(message)}, and each needs a 'role' and a 'content'. ShareGPT's 'from' "
            "is the role, with 'user' for 'human' and 'assistant' for 'gpt', and its 'value' is the content.",
        )
    return message
