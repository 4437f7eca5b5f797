"""The bridge's token methods."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ...protocol.padding import Padding
from ..context import HasContext
from .prompts import Messages, TemplateKwargs, as_list, plain_list


class TextMethods(HasContext):
    """From text to token ids, and back."""

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The Hugging Face tokenizer, or None on a bridge that takes token ids only."""
        return self._context.backend.tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self._context.backend.tokenizer = tokenizer

    def to_tokens(
        self,
        input: str | Sequence[str] | Messages | Sequence[Messages],
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        move_to_device: bool = True,
        truncate: bool = True,
        chat_template_kwargs: TemplateKwargs = None,
    ) -> Int[Tensor, "batch pos"]:
        """Turn text or chats into a padded batch of ids.

        Args:
            input: A string, a chat, or a list of either.
            prepend_bos: Whether text gets a BOS token. By default the model's own rule decides.
            padding_side: "left" or "right". By default it is the tokenizer's.
            move_to_device: False leaves the result on the CPU.
            truncate: Cut each row at the context limit.
            chat_template_kwargs: Options for the chat template.

        Raises:
            TypeError: The input holds token ids already.

        Examples:
            >>> bridge.to_tokens(["Hello", "Hello there"], prepend_bos=False).shape
            torch.Size([2, 2])
        """
        prompts, kind = as_list(input)
        if kind == "ids":
            raise TypeError("to_tokens takes text or chat messages, and this input holds token ids.")
        rows = self._context.text.encode(prompts, kind, prepend_bos, chat_template_kwargs)
        rows = [row[: self.cfg.n_ctx] for row in rows] if truncate else rows
        tokens = Padding.on_side(list(map(len, rows)), self._context.text.side(padding_side)).pad(
            rows, self._context.text.pad_id()
        )
        return tokens.to(self.cfg.device) if move_to_device else tokens

    def to_string(self, tokens: Int[Tensor, "*batch pos"] | np.ndarray | Sequence[int]) -> str | list[str]:
        """Turn ids `[pos]` into a string, or ids `[batch, pos]` into a list of strings.

        Raises:
            ValueError: The ids have more than two axes.

        Examples:
            >>> bridge.to_string([15496, 612])
            'Hello there'
        """
        ids = torch.as_tensor(tokens)
        if ids.dim() > 2:
            raise ValueError(f"to_string takes one or two axes of ids, not shape {tuple(ids.shape)}.")
        texts = [self._context.text.decode(row) for row in torch.atleast_2d(ids).tolist()]
        return texts if ids.dim() == 2 else texts[0]

    def to_str_tokens(
        self,
        input: str | Tensor | np.ndarray | list[Any],
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        chat_template_kwargs: TemplateKwargs = None,
    ) -> list[str] | list[list[str]]:
        """The text of each token of a string, a chat or a row of ids. A list of those gives a list for each.

        The other arguments are those of `to_tokens`.

        Examples:
            >>> bridge.to_str_tokens("Hello there")
            ['<|endoftext|>', 'Hello', ' there']
        """
        if not isinstance(input, str | list | Tensor) and as_list(input)[1] != "ids":
            input = plain_list(input)
        if isinstance(input, list) and input and not isinstance(input[0], int | dict):
            return [self.to_str_tokens(each, prepend_bos, padding_side, chat_template_kwargs) for each in input]  # type: ignore[return-value]
        batch = self._context.text.batch(
            input, prepend_bos, padding_side, check=False, chat_template_kwargs=chat_template_kwargs
        )
        if len(batch) > 1 and batch.padding.width > 1:
            raise ValueError(f"to_str_tokens takes one row of ids, not shape {tuple(batch.tokens.shape)}.")
        return [self._context.text.decode([token]) for token in batch.tokens.flatten().tolist()]

    def to_single_token(self, string: str) -> int:
        """The id of a string that is exactly one token.

        Raises:
            AssertionError: It is not one token.

        Examples:
            >>> bridge.to_single_token(" Paris")
            6342
        """
        (ids,) = self._context.text.encode([string], "text", prepend_bos=False)
        if len(ids) != 1:
            # TransformerLens' type of error.
            raise AssertionError(f"{string!r} is {len(ids)} tokens, not one.")
        return ids[0]

    def to_single_str_token(self, int_token: int) -> str:
        """The text of one id.

        Examples:
            >>> bridge.to_single_str_token(6342)
            ' Paris'
        """
        return self._context.text.decode([int_token])

    def get_token_position(
        self,
        single_token: str | int | Tensor,
        input: str | Int[Tensor, "*batch pos"],
        mode: Literal["first", "last"] = "first",
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
    ) -> int:
        """Find a token in one prompt.

        Args:
            single_token: Its text or its id.
            input: The prompt's text or ids.
            mode: "first" or "last", for a token that occurs several times.
            prepend_bos: As in `to_tokens`. A BOS token takes position 0.
            padding_side: As in `to_tokens`.

        Raises:
            AssertionError: The token does not occur.

        Examples:
            >>> bridge.get_token_position(" France", "The capital of France is")
            4
        """
        if mode not in ("first", "last"):
            raise ValueError(f"mode must be 'first' or 'last', not {mode!r}.")
        batch = self._context.text.batch(input, prepend_bos, padding_side, check=False)
        if len(batch) > 1:
            raise ValueError(f"get_token_position takes one prompt, not {len(batch)}.")
        token = self.to_single_token(single_token) if isinstance(single_token, str) else int(single_token)
        places = (batch.tokens[0] == token).nonzero().flatten().tolist()
        if not places:
            raise AssertionError(f"{single_token!r} does not occur in the prompt.")
        return places[0 if mode == "first" else -1]
