"""Finding spans in prompts: from characters and messages to tokens."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ..._utils.detokenizer import Detokenizer, decode
from ...edits.positions import CheckedWhere, resolve_positions
from ...protocol.ops import Positions
from ...protocol.tokens import Padding
from ...spans.kinds import MAYBE, Flags, Span
from .codec import Batch, TextCodec
from .prompts import Chat, Source
from .turns import Place, TurnFinder

# How much of what comes before them some tokens are decoded after.
_CONTEXT_TOKENS = 8
# In the names of a byte-level tokenizer's tokens.
_SPACES = "Ġ "


class Reply(NamedTuple):
    """What follows a prompt: these tokens, and up to `n_unknown` more."""

    tokens: list[int]
    n_unknown: int = 0
    ends_with_stop_token: bool = False


class _Written(NamedTuple):
    """The text of some consecutive tokens."""

    text: str
    n_tokens: int
    offsets_of: Callable[[int], Place]


class Reader:
    """What the prompts of one call share."""

    def __init__(self, codec: TextCodec) -> None:
        self._codec = codec

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._codec.require_tokenizer()

    @cached_property
    def turns(self) -> TurnFinder:
        return TurnFinder(self.tokenizer)

    @cached_property
    def special_ids(self) -> frozenset[int]:
        tokenizer = self.tokenizer
        ids = set(tokenizer.all_special_ids)
        if isinstance(tokenizer, PreTrainedTokenizerFast):
            ids.update(number for number, token in tokenizer.added_tokens_decoder.items() if token.special)
        # The token for unknown words stands for text, unless it has another use too.
        unknown = {tokenizer.unk_token_id} - {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
        return frozenset(ids - unknown - {self.image_token})

    @property
    def image_token(self) -> int | None:
        vision = self._codec.vision
        return vision.token if vision else None

    def offsets_in(self, encoding: Any) -> Callable[[int], Place]:
        if self._trims_offsets:
            return partial(_untrimmed, encoding, encoding.tokens)
        return encoding.token_to_chars

    @cached_property
    def _trims_offsets(self) -> bool:
        """Whether it leaves a token's spaces out of its offsets, as GPT-NeoX's does."""
        (encoding,) = self.tokenizer("a b", add_special_tokens=False).encodings
        spaced = [
            offsets for name, offsets in zip(encoding.tokens, encoding.offsets, strict=True) if name[0] in _SPACES
        ]
        return any(start > 1 for start, _ in spaced)


class PromptText:
    """The `PromptView` of a prompt's ids. It works out only what a span asks for."""

    def __init__(
        self,
        reader: Reader,
        ids: list[int],
        source: Source | None,
        reply: Reply | None = None,
        own_part: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        """`ids` may be a cut or a continued form of those that `source` was made into."""
        self._reader = reader
        self._ids = ids + reply.tokens if reply else ids
        self._source = source
        self._reply = reply
        self._own_part = own_part
        self.n_prompt = len(ids)
        self.n_known = len(self._ids)
        self.n_total = self.n_known + (reply.n_unknown if reply else 0)
        self.minds_stop_token = False
        # Tokens before those of the source's text: a BOS of ours.
        self._n_added = source.n_added if source else 0

    def find(self, string: str, start: int) -> int:
        head = self._head.text
        found = head.find(string, start)
        if found >= 0:
            return found
        found = self._tail.text.find(string, max(start - len(head), 0))
        return found if found < 0 else len(head) + found

    def tokens_in(self, start: int, stop: int | None) -> slice:
        if start == stop:
            return slice(0, 0)
        head = self._head
        # The reply is decoded only if this may reach into it.
        n_tokens, offsets_of = head.n_tokens, head.offsets_of
        if stop is None or stop > len(head.text):
            n_tokens, offsets_of = self.n_known - self._n_added, self._offsets_of
        first = bisect_left(range(n_tokens), (start, 0), key=offsets_of)
        last = n_tokens if stop is None else bisect_left(range(n_tokens), (stop, 0), first, key=offsets_of)
        while first and offsets_of(first - 1)[1] > start:
            first -= 1
        return slice(self._n_added + first, self._n_added + last)

    def turns_of(self, role: str) -> list[int]:
        chat = self._chat
        roles = [message["role"] for message in chat.messages]
        if self._reply and chat.options.get("add_generation_prompt"):
            roles.append("assistant")
        return [turn for turn, own in enumerate(roles) if own == role]

    def tokens_of(self, turn: int) -> slice:
        chat = self._chat
        reply = self._reply
        reply_end = self.n_total - bool(reply and reply.ends_with_stop_token)
        if turn == len(chat.messages):
            return slice(self.n_prompt, reply_end)
        start, stop = self._place_of(turn)
        first, last, _ = self.tokens_in(start, stop).indices(self.n_total)
        # A control token that reaches out of the message is the template's.
        if first < last and self._start_of(first) < start and self._ids[first] in self._reader.special_ids:
            first += 1
        if first < last and self._end_of(last - 1) > stop and self._ids[last - 1] in self._reader.special_ids:
            last -= 1
        if reply and turn == len(chat.messages) - 1 and chat.options.get("continue_final_message"):
            return slice(first if first < last else self.n_prompt, reply_end)
        return slice(first, last)

    def special_tokens(self) -> np.ndarray:
        return np.fromiter(map(self._reader.special_ids.__contains__, self._ids), bool, self.n_known)

    def image_tokens(self) -> np.ndarray:
        return np.array(self._ids[: self.n_prompt]) == self._reader.image_token

    def own_part(self, mask: np.ndarray) -> np.ndarray:
        if self._own_part is None:
            raise ValueError("A boolean mask needs a batch that you chose. Use a span, or run_with_cache.")
        return self._own_part(mask)

    @property
    def _chat(self) -> Chat:
        source = self._source or Source()
        if source.chat is None:
            raise ValueError(
                f"spans.role needs chat messages, and {source.why_no_chat}. "
                "Without them, use spans.between with the template's markers."
            )
        return source.chat

    def _place_of(self, turn: int) -> Place:
        if self._places is not None:
            return self._places.get(turn, (0, 0))
        try:
            return self._reader.turns.place(self._chat, self._head.text, turn)
        # A template may raise anything.
        except Exception as error:
            raise ValueError(
                f"spans.role cannot find message {turn}: {error}. Use spans.between or spans.text."
            ) from error

    @cached_property
    def _places(self) -> dict[int, Place] | None:
        return self._reader.turns.places(self._chat, self._head.text)

    def _start_of(self, token: int) -> int:
        return self._offsets_of(token - self._n_added)[0]

    def _end_of(self, token: int) -> int:
        return self._offsets_of(token - self._n_added)[1]

    def _offsets_of(self, place: int) -> Place:
        """Of a token, by its place among those that have text."""
        head = self._head
        if place < head.n_tokens:
            return head.offsets_of(place)
        start, stop = self._tail.offsets_of(place - head.n_tokens)
        return len(head.text) + start, len(head.text) + stop

    @cached_property
    def _head(self) -> _Written:
        """The prompt, by the tokenizer's own offsets if it has any for these ids."""
        source = self._source
        n_tokens = self.n_prompt - self._n_added
        if source is not None and source.encoding is not None:
            return _Written(source.text, min(len(source.encoding), n_tokens), self._reader.offsets_in(source.encoding))
        tokenizer = self._reader.tokenizer
        ids = self._ids[self._n_added : self.n_prompt]
        if isinstance(tokenizer, PreTrainedTokenizerFast):
            text = decode(tokenizer, ids)
            (encoding,) = tokenizer(text, add_special_tokens=False, verbose=False).encodings
            if encoding.ids == ids:
                return _Written(text, n_tokens, self._reader.offsets_in(encoding))
        return _decoded(tokenizer, [], ids)

    @cached_property
    def _tail(self) -> _Written:
        first = self._n_added + self._head.n_tokens
        if first == self.n_known:
            return _Written("", 0, [].__getitem__)
        return _decoded(self._reader.tokenizer, self._ids[:first][-_CONTEXT_TOKENS:], self._ids[first:])


def _untrimmed(encoding: Any, names: list[str], token: int) -> Place:
    start, stop = encoding.token_to_chars(token)
    name = names[token]
    n_before = len(name) - len(name.lstrip(_SPACES))
    if n_before == len(name):
        # It has shrunk to its end, or at the text's start to nothing.
        return max(stop - n_before, 0), max(stop, n_before)
    return max(start - n_before, 0), stop + len(name) - len(name.rstrip(_SPACES))


def _decoded(tokenizer: PreTrainedTokenizerBase, before: list[int], ids: list[int]) -> _Written:
    """Token by token. Each of those that share a character covers it."""
    detokenizer = Detokenizer(tokenizer, before)
    pieces = []
    offsets = []
    n_settled = 0
    for number, token in enumerate(ids, start=1):
        start = n_settled + len(detokenizer.held)
        pieces.append(detokenizer.step(token, is_last=number == len(ids)))
        n_settled += len(pieces[-1])
        offsets.append((start, n_settled + len(detokenizer.held) + detokenizer.is_inside_character))
    return _Written("".join(pieces), len(ids), offsets.__getitem__)


class Locator:
    """Finds spans in the rows of a batch, each of which may generate `n_new` tokens."""

    def __init__(self, codec: TextCodec, batch: Batch, n_new: int = 0) -> None:
        self._reader = Reader(codec)
        self._batch = batch
        self._n_new = n_new
        self._positions: dict[tuple[Span, int], Positions] = {}

    def positions(self, span: Span, row: int) -> Positions:
        """Before the call runs. A span must be known by then."""
        key = (span, row // self._batch.n_samples)
        if key not in self._positions:
            flags = self.planned(span, row)
            if self._n_new and MAYBE in flags:
                raise ValueError(
                    f"Which tokens are in {span!r} depends on what is generated, and must be known before. Add "
                    "`& 'prompt'` to keep it to the prompt, or use spans.role, 'generated' or `occurrence=0`."
                )
            self._positions[key] = positions_of(flags)
        return self._positions[key]

    def planned(self, span: Span, row: int, minds_stop_token: bool = False) -> Flags:
        """Before the call runs. It raises if no token can be in the span."""
        flags = self._flags(span, row, Reply([], self._n_new) if self._n_new else None, minds_stop_token)
        if not flags.any():
            raise ValueError(f"Prompt {row // self._batch.n_samples} has no token in {span!r}.")
        return flags

    def found(self, span: Span, row: int, reply: Reply | None = None) -> np.ndarray:
        """Whether each token is in the span, once any reply is whole."""
        return self._flags(span, row, reply, False).astype(bool)

    def indexed(self, where: CheckedWhere, row: int) -> Positions:
        """Of positions that are no span, those that the row may reach. It raises if there are none."""
        n_prompt = self._batch.prompt_lengths[row]
        n_total = self._batch.padding.lengths[row] + self._n_new
        number = row // self._batch.n_samples
        try:
            positions = Positions.of(resolve_positions(where, n_prompt, n_total, "positions").below(n_total))
        except IndexError as error:
            raise IndexError(f"Prompt {number}: {error}") from None
        if not positions:
            raise ValueError(f"Prompt {number} has no token in {where!r}.")
        return positions

    def in_replies(self, where: CheckedWhere, replies: list[Reply]) -> list[Positions]:
        """In each row, once its reply is whole."""
        if isinstance(where, Span):
            return [positions_of(self.found(where, row, reply)) for row, reply in enumerate(replies)]
        ends = [length + len(reply.tokens) for length, reply in zip(self._batch.padding.lengths, replies, strict=True)]
        return [Positions.of(self.indexed(where, row).below(end)) for row, end in enumerate(ends)]

    def _flags(self, span: Span, row: int, reply: Reply | None, minds_stop_token: bool) -> Flags:
        batch = self._batch
        number = row // batch.n_samples
        if not batch.has_ids and not span.has_mask():
            raise ValueError(f"{span!r} needs text or token ids, and this input is vectors. Give indices or a mask.")
        ids = batch.rows[row]
        if batch.completion_starts:
            start = batch.completion_starts[row]
            ids, reply = ids[:start], Reply(ids[start:])
        source = batch.sources[number] if batch.sources else None
        prompt = PromptText(self._reader, ids, source, reply, lambda mask: self._own_part(mask, row))
        prompt.minds_stop_token = minds_stop_token
        try:
            return span.flags(prompt)
        except ValueError as error:
            raise ValueError(f"Prompt {number}: {error}") from error

    def _own_part(self, mask: np.ndarray, row: int) -> np.ndarray:
        batch = self._batch
        shape = (batch.n_prompts, batch.padding.width)
        if self._n_new and batch.kind != "ids" and not batch.padding.is_full:
            raise ValueError("Generation pads otherwise than to_tokens does. Pass the padded ids, or use a span.")
        if mask.shape != shape:
            raise ValueError(f"The mask of positions has shape {mask.shape} and the tokens {shape}.")
        own = mask[row // batch.n_samples]
        if own[~self._real[row]].any():
            raise ValueError("The mask of positions is True at padding. Pad it on the same side as the tokens.")
        return own[self._real[row]]

    @cached_property
    def _real(self) -> np.ndarray:
        return self._batch.mask().numpy()


def positions_of(flags: Flags) -> Positions:
    chosen = np.flatnonzero(flags)
    if len(chosen) and chosen[-1] - chosen[0] == len(chosen) - 1:
        return Positions(int(chosen[0]), int(chosen[-1]) + 1)
    return Positions.of(chosen.tolist())


def replies_of(generated: list[list[int]], stop_reasons: Sequence[str]) -> list[Reply]:
    return [Reply(tokens, 0, reason == "stop_token") for tokens, reason in zip(generated, stop_reasons, strict=True)]


def span_mask(codec: TextCodec, batch: Batch, span: Span, missing: str) -> np.ndarray:
    """`[batch, pos]`. Text is cut at the context limit, as `to_tokens` cuts it."""
    if missing not in ("refuse", "skip"):
        raise ValueError(f"`missing` must be 'refuse' or 'skip', not {missing!r}.")
    locator = Locator(codec, batch)
    find = locator.found if missing == "skip" else locator.planned
    rows = [find(span, row) for row in range(len(batch))]
    real = batch.mask()
    if batch.kind != "ids" and batch.padding.width > codec.cfg.n_ctx:
        rows = [row[: codec.cfg.n_ctx] for row in rows]
        real = Padding.on_side(list(map(len, rows)), batch.side).mask()
    mask = np.zeros(real.shape, dtype=bool)
    mask[real.numpy()] = np.concatenate(rows)
    return mask
