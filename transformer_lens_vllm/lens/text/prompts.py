"""The forms that prompts come in, and what can be wrong with one."""

import json
import re
from collections.abc import Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from torch import Tensor
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ..._utils.checks import surrogate_problem

if TYPE_CHECKING:
    from ..images.tiles import PromptTile

Messages = Sequence[dict[str, Any]]
Prompts = (
    str | Sequence[str] | Tensor | np.ndarray | Sequence[int] | Sequence[Sequence[int]] | Messages | Sequence[Messages]
)
TemplateKwargs = Mapping[str, Any] | None
PromptKind = Literal["text", "chat", "ids"]
# What a message may hold in place of content.
_WITHOUT_CONTENT = "tool_calls function_call tool_responses tools thinking reasoning reasoning_content refusal".split()
_USUAL_ROLES = {"system", "user", "assistant", "tool"}
TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking")
_MEDIA_KEY = re.compile(r"(input_)?(image|audio|video)(s|_urls?|_paths?|_embeds|_pil)?")


class Chat(NamedTuple):
    """What a chat template was given."""

    messages: list[Any]
    options: dict[str, Any]


class Source(NamedTuple):
    """What a prompt's ids were made from. Spans are found in it."""

    # The text that was tokenized, and the tokenizers library's `Encoding`, if that library did it.
    text: str = ""
    encoding: Any = None
    chat: Chat | None = None
    # 1 if we put a BOS before those tokens.
    n_added: int = 0
    why_no_chat: str = "this prompt is text or token ids, or has lost tokens to a mask"
    # Those of its images, in order.
    tiles: Sequence["PromptTile"] = ()


class PromptError(ValueError):
    """What is wrong with one prompt of a batch."""

    def __init__(self, number: int, problem: str) -> None:
        super().__init__(number, problem)
        self.number = number
        self.problem = problem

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
    problem = surrogate_problem(text)
    if problem:
        raise PromptError(number, problem)
    return text


def check_template_kwargs(tokenizer: PreTrainedTokenizerBase, given: Mapping[str, Any]) -> None:
    """A template passes over a variable that it does not read. A tokenizer without one checks its own keywords."""
    if not (given.get("chat_template") or getattr(tokenizer, "chat_template", None)):
        return
    words = set(re.findall(r"\w+", tokenizer.get_chat_template(given.get("chat_template"), given.get("tools"))))
    unread = given.keys() - words - {"chat_template", "add_generation_prompt", "continue_final_message"}
    if unread:
        raise ValueError(
            f"This model's chat template does not read {min(unread)!r}. Leave it out of chat_template_kwargs."
        )


def checked_chat(number: int, chat: Any, template_kwargs: Mapping[str, Any], continues: bool) -> Chat:
    """With `continues`, a final message of the assistant's is left open unless `template_kwargs` say otherwise."""
    if not isinstance(chat, list | tuple | np.ndarray) or not len(chat):
        raise PromptError(number, "is not a list of messages, and others are.")
    messages = [checked_message(number, message) for message in chat]
    checked_text(number, json.dumps(messages, ensure_ascii=False, skipkeys=True, default=str))
    is_reply = messages[-1]["role"] == "assistant"
    options = dict(template_kwargs)
    if continues and is_reply and not (messages[-1].get("tool_calls") or options.get("add_generation_prompt")):
        options.setdefault("continue_final_message", True)
    options.setdefault("add_generation_prompt", not (is_reply or options.get("continue_final_message")))
    return Chat(messages, options)


def encoded_chat(
    tokenizer: PreTrainedTokenizerBase, number: int, chat: Any, template_kwargs: Mapping[str, Any], continues: bool
) -> tuple[list[int], Source]:
    messages, options = checked_chat(number, chat, template_kwargs, continues)
    try:
        if _garbles_parts(tokenizer, messages, options):
            messages = list(map(_with_parts_joined, messages))
        refuse_dropped_roles(tokenizer, messages, options)
        given = Chat(messages, options)
        if not isinstance(tokenizer, PreTrainedTokenizerFast):
            # Not by way of text: Mistral's tokenizers never read a control token from it.
            return tokenizer.apply_chat_template(messages, return_dict=False, **options), Source(chat=given)
        text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
        encoded = tokenizer(text, add_special_tokens=False, verbose=False)
        return encoded["input_ids"], Source(text, encoded.encodings[0], given)
    except Exception as error:
        raise PromptError(number, f"could not pass through the chat template: {error}") from error


def checked_message(number: int, message: Any) -> Any:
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
    if _names_media(message) or not all(map(_is_text, _parts(message))):
        raise PromptError(
            number,
            "has a message with more than text. There are no images, audio or video here, but for parts of the type "
            "'image' in a message's content, on a bridge whose family takes images.",
        )
    return message


def _parts(message: Mapping[str, Any]) -> list[Any]:
    content = message.get("content")
    if isinstance(content, list | tuple | np.ndarray):
        parts = list(content)
    else:
        parts = [] if content is None or isinstance(content, str | int | float) else [content]
    # A tool's result may be any data, which templates print as it is.
    is_data = message["role"] in ("tool", "ipython") and not all(map(_is_typed, parts))
    return [] if is_data else parts


def _is_typed(part: Any) -> bool:
    kind = str(part.get("type")) if isinstance(part, Mapping) else ""
    return kind in TEXT_PARTS or bool(_MEDIA_KEY.fullmatch(kind))


def _names_media(entries: Mapping[str, Any]) -> bool:
    """Tables give every row the same keys, so an empty one means nothing."""
    values = [value for key, value in entries.items() if _MEDIA_KEY.fullmatch(str(key))]
    present = [value for value in values if value is not None and value is not np.nan]
    return any(not isinstance(value, Sized) or len(value) for value in present)


def _is_text(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return isinstance(part, str)
    return part.get("type", "text") in TEXT_PARTS and not _names_media(part) and isinstance(_text_of(part), str)


def _text_of(part: Any) -> Any:
    return part if isinstance(part, str) else part.get(part.get("type"), part.get("text"))


def _garbles_parts(tokenizer: PreTrainedTokenizerBase, messages: list[Any], options: dict[str, Any]) -> bool:
    """A template that expects one string drops a list of parts, prints its brackets, or fails."""
    in_parts = [message for message in messages if _parts(message)]
    if not in_parts or not (options.get("chat_template") or getattr(tokenizer, "chat_template", None)):
        return False
    closed = options | {"continue_final_message": False}
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, **closed)
    except Exception:
        return True
    parts = [part for message in in_parts for part in _parts(message)]
    # Templates leave out earlier thoughts on purpose.
    spoken = [part for part in parts if isinstance(part, str) or part.get("type") != "thinking"]
    drops = any(_text_of(part).strip() not in text for part in spoken)
    return drops or any(str(message["content"]) in text for message in in_parts)


def refuse_dropped_roles(tokenizer: PreTrainedTokenizerBase, messages: list[Any], options: dict[str, Any]) -> None:
    """Many templates pass over a message whose role they do not know."""
    for role in {message["role"] for message in messages} - _USUAL_ROLES:
        others = [{**message, "content": "?"} if message["role"] == role else message for message in messages]
        closed = options | {"continue_final_message": False}
        ours, theirs = (tokenizer.apply_chat_template(each, return_dict=False, **closed) for each in (messages, others))
        if ours == theirs and others != messages:
            raise ValueError(f"it leaves out messages of the role {role!r}. Use 'system', 'user' or 'assistant'.")


def _with_parts_joined(message: Any) -> Any:
    """By line breaks, as vLLM's chat route joins them."""
    parts = _parts(message)
    return {**message, "content": "\n".join(map(_text_of, parts))} if parts else message


def with_longer_reply(chat: Any, ending: str) -> list[Any] | None:
    """The chat with more text in its final message, if that is a reply whose end a template may trim."""
    *earlier, last = chat
    if last["role"] != "assistant" or any(map(_names_media, filter(_is_typed, _parts(last)))):
        return None
    last = _with_parts_joined(last)
    content = last.get("content")
    if not isinstance(content, str) or content[-1:].strip():
        return None
    if isinstance(chat[-1]["content"], str):
        return [*earlier, {**last, "content": content + ending}]
    return [*earlier, {**last, "content": [{"type": "text", "text": content + ending}]}]
