"""Text from tokens as they arrive. A token alone may be part of a character, or lose its leading space."""

from functools import partial
from os.path import commonprefix

from transformers import PreTrainedTokenizerBase

_INCOMPLETE = "\ufffd"


def decode(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> str:
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def added_text(before: str, after: str) -> str:
    """`before` may end inside a character, which `after` completes."""
    return after[len(commonprefix([before, after])) :]  # noqa: RUF071


class Detokenizer:
    """As the tokenizers library's `DecodeStream`, which serves only its own tokenizers and cannot be drained."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt: list[int]) -> None:
        self._decode = partial(decode, tokenizer)
        # The tokens of the last piece, which `context` is the text of, and then those held back.
        self._ids = list(prompt)
        self._n_context = len(prompt)
        self.context = self._decode(prompt)
        # The whole characters among what is held back.
        self.held = ""
        self.is_inside_character = False

    def step(self, token: int, is_last: bool = False) -> str:
        """What this token adds to the text; nothing while a character is incomplete."""
        self._ids.append(token)
        text = self._decode(self._ids)
        piece = added_text(self.context, text)
        self.is_inside_character = text.endswith(_INCOMPLETE) and not is_last
        if self.is_inside_character:
            self.held = piece.rstrip(_INCOMPLETE)
            return ""
        # A prompt may end inside a character, and then the next piece cannot be decoded without it.
        if not self.context.endswith(_INCOMPLETE):
            del self._ids[: self._n_context]
        self._n_context, self.context, self.held = len(self._ids), self._decode(self._ids), ""
        return piece


class StopStrings:
    """A string may begin in the prompt, and must end in the newest token."""

    def __init__(self, strings: tuple[str, ...], tokenizer: PreTrainedTokenizerBase, prompt: list[int]) -> None:
        self._strings = strings
        self._detokenizer = Detokenizer(tokenizer, prompt)
        self._longest = max(map(len, strings))
        self._tail = self._detokenizer.context.rstrip(_INCOMPLETE)[-self._longest :]

    def ends_with(self, token: int) -> bool:
        n_seen = len(self._tail) + len(self._detokenizer.held)
        settled = self._tail + self._detokenizer.step(token)
        text = settled + self._detokenizer.held
        self._tail = settled[-self._longest :]
        return any(string in text[max(n_seen - len(string) + 1, 0) :] for string in self._strings)
