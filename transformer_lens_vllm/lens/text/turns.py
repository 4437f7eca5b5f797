"""Where a chat's messages lie in the text that its template wrote. The template shows it, by writing stand-ins."""

import re
from collections.abc import Mapping
from contextlib import suppress
from os.path import commonprefix
from typing import Any

from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ..._utils.detokenizer import decode
from ..images.parts import image_parts
from .prompts import Chat

# No template trims it, escapes it or splits it.
_STAND_IN = "Qz{}x9Kw"
_STAND_INS = re.compile(_STAND_IN.format(r"(\d+)"))
# How much of a template's own text may depend on what a message holds, as an empty block of thinking does.
_MOST_VARIED = 64
# A stretch of characters.
Place = tuple[int, int]


class TurnFinder:
    """For chats that share their `chat_template_kwargs`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        # By a chat's roles: the template's own texts, and between them the numbers of the messages.
        self._outlines: dict[tuple[str, ...], list[str]] = {}
        self._header: str | None = None

    def places(self, chat: Chat, text: str) -> dict[int, Place] | None:
        """Of all messages at once, if the template has only copied or trimmed them."""
        outline = self._outline(chat)
        if not outline or not text.startswith(outline[0]):
            return None
        places = {}
        start = len(outline[0])
        for number, following in zip(map(int, outline[1::2]), outline[2::2], strict=True):
            content = chat.messages[number].get("content")
            if not isinstance(content, str):
                return None
            if not text.startswith(content + following, start):
                content = content.strip()
                if not text.startswith(content + following, start):
                    return None
            places[number] = (start, start + len(content))
            start += len(content) + len(following)
        return places if start == len(text) else None

    def place(self, chat: Chat, text: str, number: int) -> Place:
        """Of one message, whatever the template has made of it."""
        messages = chat.messages
        if not (messages[number].get("tool_calls") and messages[number + 1 :]):
            return self._replaced(chat, text, number)
        # Some templates take a tool's result only after its call, and some write it inside the caller's turn.
        with suppress(Exception):
            start, stop = self._replaced(chat, text, number)
            following, _ = self.place(chat, text, number + 1)
            if not start < following < stop:
                return start, stop
        return self._place_of_call(chat, text, number)

    def _replaced(self, chat: Chat, text: str, number: int) -> Place:
        """All that changes when a stand-in takes the message's place."""
        parts = self._around_stand_in(chat, number, chat.messages[number + 1 :])
        if len(parts) == 1:
            # The template leaves it out.
            return 0, 0
        if len(parts) > 2:
            raise ValueError("the template writes it more than once")
        before, after = parts
        # Some templates write no space before an image, and one before text.
        has_image = image_parts([chat.messages[number]])
        start = _n_shared(before, text) if has_image else self._start(chat, text, before)
        n_after = _n_shared(after[::-1], text[start:][::-1])
        return start, len(text) - n_after

    def _place_of_call(self, chat: Chat, text: str, number: int) -> Place:
        """It starts where a stand-in for its whole exchange does, and reads as it does at the end of a chat."""
        later = chat.messages[number + 1 :]
        n_dropped = next((place for place, message in enumerate(later) if message["role"] == "user"), len(later))
        open_ended = Chat(chat.messages, chat.options | {"continue_final_message": False})
        before, _ = self._around_stand_in(open_ended, number, later[n_dropped:])
        start = self._start(chat, text, before)
        shorter = Chat(chat.messages[: number + 1], open_ended.options | {"add_generation_prompt": False})
        shorter_text = self._text(*shorter)
        call = shorter_text[slice(*self._replaced(shorter, shorter_text, number))]
        if not text.startswith(call, start):
            raise ValueError("the template does not show where its tool call ends")
        return start, start + len(call)

    def _start(self, chat: Chat, text: str, before: str) -> int:
        """`before` is what the template writes before a stand-in."""
        start = _n_shared(before, text)
        if start == len(before):
            return start
        # The message opens in its own way, as with thinking. So it starts where a generated one would.
        header = self._reply_header(chat)
        found = text.rfind(header, max(start - _MOST_VARIED - len(header), 0), start)
        return start if found < 0 else found + len(header)

    def _reply_header(self, chat: Chat) -> str:
        """What the template adds to ask for a reply, up to its first line break."""
        if self._header is None:
            question = [{"role": "user", "content": "?"}]
            closed = {**chat.options, "continue_final_message": False}
            without, asking = (self._text(question, closed | {"add_generation_prompt": each}) for each in (False, True))
            added = asking[len(commonprefix([without, asking])) :]  # noqa: RUF071
            self._header = re.match(r"\n*[^\n]*\n*", added)[0]  # type: ignore[index]
        return self._header

    def _around_stand_in(self, chat: Chat, number: int, later: list[Any]) -> list[str]:
        message = dict(chat.messages[number])
        stand_in = _STAND_IN.format(number)
        is_in_parts = isinstance(message.get("content"), list) and message["role"] != "tool"
        plain = {key: value for key, value in message.items() if key in ("role", "name", "tool_call_id")}
        plain["content"] = [{"type": "text", "text": stand_in}] if is_in_parts else stand_in
        return self._text([*chat.messages[:number], plain, *later], chat.options).split(stand_in)

    def _outline(self, chat: Chat) -> list[str]:
        """Empty if the template refuses such a chat, or repeats a message."""
        roles = tuple(message["role"] for message in chat.messages)
        key = (*roles, str(chat.options.get("continue_final_message")))
        if key not in self._outlines:
            plain = [{"role": role, "content": _STAND_IN.format(number)} for number, role in enumerate(roles)]
            outline = []
            # A template may raise anything.
            with suppress(Exception):
                outline = _STAND_INS.split(self._text(plain, chat.options))
            numbers = outline[1::2]
            self._outlines[key] = outline if len(set(numbers)) == len(numbers) else []
        return self._outlines[key]

    def _text(self, messages: list[Any], options: Mapping[str, Any]) -> str:
        tokenizer = self._tokenizer
        if isinstance(tokenizer, PreTrainedTokenizerFast):
            return tokenizer.apply_chat_template(messages, tokenize=False, **options)
        return decode(tokenizer, tokenizer.apply_chat_template(messages, return_dict=False, **options))


def _n_shared(own: str, text: str) -> int:
    """How much of a template's own text another begins with."""
    n_shared = len(own) if text.startswith(own) else len(commonprefix([own, text]))  # noqa: RUF071
    if len(own) - n_shared > _MOST_VARIED:
        raise ValueError("the template writes the other messages differently without it")
    return n_shared
