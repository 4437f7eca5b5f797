"""Between text and token ids, by TransformerLens' rules."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor
from transformer_lens.utilities import get_attention_mask

from .batch import Batch, Padding, padding_of_mask
from .prompts import as_list, chat_ids, checked_text, id_rows, plain_list

Messages = Sequence[dict[str, Any]]
Prompts = (
    str | Sequence[str] | Tensor | np.ndarray | Sequence[int] | Sequence[Sequence[int]] | Messages | Sequence[Messages]
)


class Text:
    """The bridge's token methods. Every entry point makes its ids here, so what runs is what `to_tokens` shows."""

    cfg: Any
    tokenizer: Any
    _why_no_tokenizer: str

    def to_tokens(
        self,
        input: str | Sequence[str] | Messages | Sequence[Messages],
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        move_to_device: bool = True,
        truncate: bool = True,
    ) -> Int[Tensor, "batch pos"]:
        """Tokenize, pad, and with `truncate` cut at the context limit.

        >>> bridge.to_tokens(["Hello", "Hello there"], prepend_bos=False)
        """
        prompts, kind = as_list(input)
        if kind == "ids":
            raise TypeError("to_tokens takes text or chat messages, and this input holds token ids.")
        rows = [row[: self.cfg.n_ctx] if truncate else row for row in self._encode(prompts, kind, prepend_bos)]
        tokens = Padding.on_side(list(map(len, rows)), self._side(padding_side)).pad(rows, self._pad_id())
        return tokens.to(self.cfg.device) if move_to_device else tokens

    def to_string(self, tokens: Int[Tensor, "*batch pos"] | np.ndarray | Sequence[int]) -> str | list[str]:
        ids = torch.as_tensor(tokens)
        if ids.dim() > 2:
            raise ValueError(f"to_string takes one or two axes of ids, not shape {tuple(ids.shape)}.")
        texts = [self._decode(row) for row in torch.atleast_2d(ids).tolist()]
        return texts if ids.dim() == 2 else texts[0]

    def to_str_tokens(
        self,
        input: str | Tensor | np.ndarray | list[Any],
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
    ) -> list[str] | list[list[str]]:
        """The text of each token.

        >>> bridge.to_str_tokens("Hello there")
        ['<|endoftext|>', 'Hello', ' there']
        """
        if not isinstance(input, str | list | Tensor) and as_list(input)[1] != "ids":
            input = plain_list(input)
        if isinstance(input, list) and input and not isinstance(input[0], int | dict):
            return [self.to_str_tokens(each, prepend_bos, padding_side) for each in input]  # type: ignore[return-value]
        batch = self._batch(input, prepend_bos, padding_side, check=False)
        if len(batch) > 1 and batch.padding.width > 1:
            raise ValueError(f"to_str_tokens takes one row of ids, not shape {tuple(batch.tokens.shape)}.")
        return [self._decode([token]) for token in batch.tokens.flatten().tolist()]

    def to_single_token(self, string: str) -> int:
        (ids,) = self._encode([string], "text", prepend_bos=False)
        if len(ids) != 1:
            # TransformerLens' type of error.
            raise AssertionError(f"{string!r} is {len(ids)} tokens, not one.")
        return ids[0]

    def to_single_str_token(self, int_token: int) -> str:
        return self._decode([int_token])

    def get_token_position(
        self,
        single_token: str | int | Tensor,
        input: str | Int[Tensor, "*batch pos"],
        mode: Literal["first", "last"] = "first",
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
    ) -> int:
        if mode not in ("first", "last"):
            raise ValueError(f"mode must be 'first' or 'last', not {mode!r}.")
        batch = self._batch(input, prepend_bos, padding_side, check=False)
        if len(batch) > 1:
            raise ValueError(f"get_token_position takes one prompt, not {len(batch)}.")
        token = self.to_single_token(single_token) if isinstance(single_token, str) else int(single_token)
        places = (batch.tokens[0] == token).nonzero().flatten().tolist()
        if not places:
            raise AssertionError(f"{single_token!r} does not occur in the prompt.")
        return places[0 if mode == "first" else -1]

    def _batch(
        self,
        input: Prompts,
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        attention_mask: Tensor | None = None,
        default_side: str | None = None,
        check: bool = True,
    ) -> Batch:
        side = self._side(padding_side or default_side)
        prompts, kind = as_list(input)
        rows = id_rows(prompts) if kind == "ids" else self._encode(prompts, kind, prepend_bos)
        padding = Padding.on_side(list(map(len, rows)), side)
        tokens = padding.pad(rows, self._pad_id())
        is_grid = kind == "ids" and isinstance(input, Tensor | np.ndarray) and padding.is_full
        if attention_mask is None and is_grid and padding_side:
            attention_mask = self._mask_from_pad_tokens(tokens, prepend_bos, side)
        if attention_mask is not None:
            mask = torch.atleast_2d(torch.as_tensor(attention_mask)).cpu()
            if mask.shape != tokens.shape:
                raise ValueError(f"attention_mask has shape {tuple(mask.shape)} and the tokens {tuple(tokens.shape)}.")
            padding = padding_of_mask(mask.bool() & padding.mask())
            spans = zip(tokens.tolist(), padding.columns, padding.lengths, strict=True)
            rows = [row[column : column + length] for row, column, length in spans]
            side = padding_side or ("left" if any(padding.columns) else side)
        batch = Batch(rows, padding, side, kind, tokens)
        if check:
            self._check(batch, prepend_bos)
        return batch

    def _check(self, batch: Batch, prepend_bos: bool | None) -> None:
        d_vocab, n_ctx = self.cfg.d_vocab, self.cfg.n_ctx
        for number, row in enumerate(batch.rows):
            if not row:
                raise ValueError(f"Prompt {number} has no tokens. Give it text, or pass prepend_bos=True.")
            if len(row) > n_ctx:
                raise ValueError(
                    f"Prompt {number} has {len(row)} tokens and the context limit is {n_ctx}. Shorten it, for instance "
                    "with to_tokens(truncate=True), or raise max_model_len if the model allows."
                )
            if prepend_bos and batch.kind == "ids" and row[0] != self._tokenizer().bos_token_id:
                raise ValueError(f"Token ids run as given, and prompt {number} has no BOS. Use to_tokens to add one.")
        ids = batch.tokens.numpy()
        if ids.min() < 0 or ids.max() >= d_vocab:
            for number, row in enumerate(batch.rows):
                if outside := [token for token in row if not 0 <= token < d_vocab]:
                    raise ValueError(f"Prompt {number} holds id {outside[0]}. Use ids from 0 to {d_vocab - 1}.")

    def _encode(self, prompts: Sequence[Any], kind: str, prepend_bos: bool | None) -> list[list[int]]:
        tokenizer = self._tokenizer()
        if kind == "chat":
            rows = [chat_ids(tokenizer, number, chat) for number, chat in enumerate(prompts)]
        else:
            texts = [checked_text(number, prompt) for number, prompt in enumerate(prompts)]
            rows = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        if prepend_bos is None:
            # A chat template brings its own BOS, if its model wants one.
            prepend_bos = kind != "chat" and self.cfg.default_prepend_bos
        bos = tokenizer.bos_token_id
        return [[bos, *row] if prepend_bos and row[:1] != [bos] else row for row in rows]

    def _mask_from_pad_tokens(self, tokens: Tensor, prepend_bos: bool | None, side: str) -> Tensor:
        tokenizer = self._tokenizer()
        has_bos = self.cfg.default_prepend_bos if prepend_bos is None else prepend_bos
        mask = get_attention_mask(tokenizer, tokens, has_bos, padding_side=side)
        if side == "right" and has_bos and tokenizer.bos_token_id == tokenizer.pad_token_id:
            mask[:, 0] = 1
        return mask

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer().decode(ids, clean_up_tokenization_spaces=False)

    def _side(self, padding_side: str | None) -> str:
        if padding_side not in (None, "left", "right"):
            raise ValueError(f"padding_side must be 'left' or 'right', not {padding_side!r}.")
        return padding_side or getattr(self.tokenizer, "padding_side", "right")

    def _pad_id(self) -> int:
        return getattr(self.tokenizer, "pad_token_id", None) or 0

    def _tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise ValueError(
                f"This bridge takes token ids only: {self._why_no_tokenizer or 'its tokenizer was removed'}. "
                "For text, pass `tokenizer=` to from_pretrained."
            )
        return self.tokenizer
