"""The messages behind a prompt's tokens, which `spans.role` needs. vLLM's route hands on only the tokens."""

import json
from contextlib import suppress
from typing import Any

from transformers import PreTrainedTokenizerBase

from ...lens.text.prompts import Chat, Source, encoded_chat


def chat_of(request: Any, body: dict[str, Any], served_template: str | None) -> Chat:
    """As vLLM gives a chat completion's request to the template. `body` is the request's JSON."""
    options = {
        "chat_template": request.chat_template or served_template,
        "add_generation_prompt": request.add_generation_prompt,
        "continue_final_message": request.continue_final_message,
        "documents": request.documents,
        "reasoning_effort": request.reasoning_effort,
        "tools": request.tools and [tool.model_dump() for tool in request.tools],
    }
    given = {name: value for name, value in options.items() if value is not None}
    messages = list(map(_as_rendered, body["messages"], request.messages))
    return Chat(messages, (request.chat_template_kwargs or {}) | given)


def source_of(tokenizer: PreTrainedTokenizerBase, chat: Chat | None, tokens: list[int]) -> Source:
    """It has the chat only if that leads to these very tokens."""
    if chat is None:
        return Source(why_no_chat="only /v1/chat/completions shows them to it")
    with suppress(ValueError):
        ids, source = encoded_chat(tokenizer, 0, chat.messages, chat.options, continues=False)
        if ids == tokens:
            return source
    return Source(why_no_chat="the server has made other tokens of this request than its chat template alone does")


def _as_rendered(message: dict[str, Any], validated: Any) -> dict[str, Any]:
    """The parts of a validated message can be read only once, but its tool calls have their keys in vLLM's order."""
    message = dict(message)
    if message.get("content") is None:
        message["content"] = ""
    thinking = message.get("reasoning") or message.get("reasoning_content")
    if thinking:
        message |= {"reasoning": thinking, "reasoning_content": thinking}
    # A call of any other form stays as it is.
    with suppress(KeyError, TypeError, ValueError):
        message["tool_calls"] = list(map(_with_arguments_parsed, validated["tool_calls"]))
    return message


def _with_arguments_parsed(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    arguments = function["arguments"]
    if not isinstance(arguments, dict):
        arguments = json.loads(arguments or "{}")
    return call | {"function": function | {"arguments": arguments}}
