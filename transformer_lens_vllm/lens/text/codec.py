"""Between text and token ids, by TransformerLens' rules. A call's prompts become a `Batch`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np
import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.utilities import get_attention_mask
from transformers import PreTrainedTokenizerBase

from ..._utils.detokenizer import decode
from ..._utils.tensors import refuse_transforms
from ...protocol.backend import Backend
from ...protocol.images import PROCESSOR_KEYS, VisionInfo
from ...protocol.tokens import Padding
from .prompts import (
    PromptKind,
    Prompts,
    Source,
    TemplateKwargs,
    as_list,
    check_template_kwargs,
    checked_text,
    encoded_chat,
    id_rows,
    plain_list,
)

if TYPE_CHECKING:
    from ..images.chats import ImageChats
    from ..images.tiles import PromptTile


@dataclass(frozen=True)
class Batch:
    """Prompts without their padding, and the padded tokens that the user knows them as."""

    rows: list[list[int]]
    padding: Padding
    side: str
    # What the user passed.
    kind: PromptKind
    # On the CPU.
    tokens: Int[Tensor, "batch pos"]
    # Consecutive rows that are samples of one prompt.
    n_samples: int = 1
    # The user's mask, if it hides tokens inside a prompt. `padding` then lays each prompt out with its gaps closed.
    gapped_mask: Bool[Tensor, "batch pos"] | None = None
    # False where the input is vectors, and the ids only stand in for them.
    has_ids: bool = True
    # Where each row's completion starts, if the rows hold completions too.
    completion_starts: list[int] | None = None
    # One for each prompt, unless only its ids are known.
    sources: Sequence[Source | None] = ()

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def n_prompts(self) -> int:
        return len(self.rows) // self.n_samples

    @property
    def prompt_lengths(self) -> list[int]:
        return self.completion_starts or self.padding.lengths

    def rows_of(self, prompt: int) -> range:
        return range(prompt * self.n_samples, (prompt + 1) * self.n_samples)

    def tiles_of(self, prompt: int) -> Sequence["PromptTile"]:
        source = self.sources[prompt] if self.sources else None
        return source.tiles if source else ()

    def has_images(self) -> bool:
        return any(source and source.tiles for source in self.sources)

    def mask(self) -> Bool[Tensor, "batch pos"]:
        return self.padding.mask() if self.gapped_mask is None else self.gapped_mask

    def mask_of(self, padding: Padding) -> Bool[Tensor, "batch pos"]:
        """Of a result that is laid out so. Only one that holds the whole batch has its gaps."""
        return self.mask() if padding is self.padding else padding.mask()

    def gap_order(self) -> Int[Tensor, "batch pos"]:
        """For each column of `padding`, the user's column."""
        order = torch.empty_like(self.tokens)
        users = (~self.mask()).argsort(dim=1, stable=True)
        own = (~self.padding.mask()).argsort(dim=1, stable=True)
        return order.scatter_(1, own, users)

    def gaps_closed(self, x: Shaped[Tensor, "batch pos ..."]) -> Shaped[Tensor, "batch pos ..."]:
        if self.gapped_mask is None:
            return x
        return x.expand(len(self), *x.shape[1:])[torch.arange(len(self))[:, None], self.gap_order()]

    def repeated(self, times: int) -> "Batch":
        if times == 1:
            return self
        order = [row for row in range(len(self)) for _ in range(times)]
        rows = [self.rows[row] for row in order]
        lengths = [self.padding.lengths[row] for row in order]
        columns = [self.padding.columns[row] for row in order]
        padding = Padding(lengths, columns, self.padding.width)
        return replace(self, rows=rows, padding=padding, tokens=self.tokens[order], n_samples=times)


def padding_of_mask(mask: torch.Tensor) -> Padding:
    """Each prompt starts at its first real token, and has no gaps."""
    real = mask.cpu().bool()
    return Padding(real.sum(dim=1).tolist(), real.int().argmax(dim=1).tolist(), real.shape[1])


class _TokenizerAlone(NamedTuple):
    """All that a codec needs of a backend."""

    tokenizer: PreTrainedTokenizerBase | None
    why_no_tokenizer: str | None
    vision: VisionInfo | None

    def load_processor(self) -> NoReturn:
        raise NotImplementedError("This chat needs the model's processor, which replicas lack. Harvest without them.")


class TextCodec:
    """Every entry point makes its ids here, so what runs is what `to_tokens` shows."""

    def __init__(self, backend: Backend | _TokenizerAlone, cfg: TransformerBridgeConfig) -> None:
        self._backend = backend
        self.cfg = cfg
        self.vision = backend.vision if isinstance(backend, _TokenizerAlone) else backend.info.vision

    @cached_property
    def images(self) -> "ImageChats":
        from ..images.chats import ImageChats

        if self.vision is None:
            raise ValueError("This model takes no images here. The manual lists the families that do.")
        return ImageChats(self.vision, self.cfg.dtype, self._backend.load_processor)

    def with_pixels(self, batch: Batch, keywords: Mapping[str, Any]) -> tuple[Batch, dict[str, Any]]:
        """With the images that a processor's tensors hold, and the call's other keywords."""
        from ..images.tiles import tiles_by_prompt

        inputs = {key: keywords[key] for key in PROCESSOR_KEYS if keywords.get(key) is not None}
        others = {key: value for key, value in keywords.items() if key not in PROCESSOR_KEYS}
        if not inputs:
            return batch, others
        if self.vision is None:
            raise NotImplementedError(f"`{min(inputs)}` is not supported: this model takes no images here.")
        if "pixel_values" in inputs and (not batch.has_ids or batch.has_images()):
            raise ValueError("pixel_values go with token ids, and this input is vectors or has images of its own.")
        tiles = tiles_by_prompt(self.vision, batch.rows, batch.tokens, inputs, self.cfg.dtype)
        if not tiles:
            return batch, others
        sources = [source or Source() for source in batch.sources or [None] * len(batch)]
        sources = [source._replace(tiles=own) for source, own in zip(sources, tiles, strict=True)]
        return replace(batch, sources=sources), others

    def detached(self) -> "TextCodec":
        """One that can be sent to another process."""
        return TextCodec(_TokenizerAlone(self.tokenizer, self._backend.why_no_tokenizer, self.vision), self.cfg)

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        return self._backend.tokenizer

    def batch(
        self,
        input: Prompts,
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        attention_mask: Tensor | None = None,
        default_side: str | None = None,
        check: bool = True,
        chat_template_kwargs: TemplateKwargs = None,
        continues: bool = False,
    ) -> Batch:
        if check:
            # Every call of the model starts here, and under these the code below could not read its tensors.
            refuse_transforms()
        side = self.side(padding_side or default_side)
        prompts, kind = as_list(input)
        # An array has one type for all its rows.
        is_array = kind == "ids" and isinstance(input, Tensor | np.ndarray) and input.dtype != object
        sources: Sequence[Source | None] = ()
        if is_array and not chat_template_kwargs and type(next(iter(prompts[0]), None)) is int:
            rows = list(prompts)
        else:
            rows, sources = self.encode_with_sources(prompts, kind, prepend_bos, chat_template_kwargs, continues)
        padding = Padding.on_side(list(map(len, rows)), side)
        is_grid = kind == "ids" and isinstance(input, Tensor | np.ndarray) and padding.is_full
        if is_grid and isinstance(input, Tensor):
            tokens = input.to("cpu", torch.long, copy=True).reshape(len(rows), padding.width)
        else:
            tokens = padding.pad(rows, self.pad_id())
        if attention_mask is None and is_grid and padding_side:
            attention_mask = self._mask_from_pad_tokens(tokens, prepend_bos, side)
        gapped_mask = None
        if attention_mask is not None:
            mask = torch.atleast_2d(torch.as_tensor(attention_mask)).cpu()
            if mask.shape != tokens.shape:
                raise ValueError(f"attention_mask has shape {tuple(mask.shape)} and the tokens {tuple(tokens.shape)}.")
            if (mask < 0).any():
                raise ValueError(
                    "An attention_mask of two axes is not added to scores. Give 1 at tokens, 0 at padding."
                )
            real = mask.bool() & padding.mask()
            if not torch.equal(real, padding.mask()):
                sources = [source and Source(tiles=source.tiles) for source in sources]
            padding = padding_of_mask(real)
            ids = tokens[real].tolist()
            rows = [ids[start:stop] for start, stop in pairwise(accumulate(padding.lengths, initial=0))]
            if not torch.equal(real, padding.mask()):
                gapped_mask = real
            side = padding_side or ("left" if any(padding.columns) else side)
        batch = Batch(rows, padding, side, kind, tokens, gapped_mask=gapped_mask, sources=sources)
        if check:
            self._check(batch, prepend_bos)
        return batch

    def _check(self, batch: Batch, prepend_bos: bool | None) -> None:
        d_vocab = self.cfg.d_vocab
        n_ctx = self.cfg.n_ctx
        lengths = batch.padding.lengths
        may_be_wrong = prepend_bos or min(lengths) == 0 or max(lengths) > n_ctx
        suspects = batch.rows if may_be_wrong else []
        for number, row in enumerate(suspects):
            if not row:
                raise ValueError(f"Prompt {number} has no tokens. Give it text, or pass prepend_bos=True.")
            if len(row) > n_ctx:
                raise ValueError(
                    f"Prompt {number} has {len(row)} tokens and the context limit is {n_ctx}. Shorten it, for instance "
                    "with to_tokens(truncate=True), or raise max_model_len if the model allows."
                )
            if prepend_bos and batch.kind == "ids" and row[0] != self.require_tokenizer().bos_token_id:
                raise ValueError(f"Token ids run as given, and prompt {number} has no BOS. Use to_tokens to add one.")
        ids = batch.tokens.numpy()
        if ids.min() < 0 or ids.max() >= d_vocab:
            for number, row in enumerate(batch.rows):
                outside = [token for token in row if not 0 <= token < d_vocab]
                if outside:
                    raise ValueError(f"Prompt {number} holds id {outside[0]}. Use ids from 0 to {d_vocab - 1}.")

    def encode(
        self,
        prompts: Sequence[Any],
        kind: str,
        prepend_bos: bool | None,
        chat_template_kwargs: TemplateKwargs = None,
        continues: bool = False,
    ) -> list[list[int]]:
        rows, _ = self.encode_with_sources(prompts, kind, prepend_bos, chat_template_kwargs, continues)
        return rows

    def encode_with_sources(
        self,
        prompts: Sequence[Any],
        kind: str,
        prepend_bos: bool | None,
        chat_template_kwargs: TemplateKwargs = None,
        continues: bool = False,
    ) -> tuple[list[list[int]], list[Source]]:
        """Token ids have no sources."""
        if chat_template_kwargs and kind != "chat":
            raise ValueError("chat_template_kwargs needs chat messages, and this input is text or token ids.")
        if kind == "ids":
            return id_rows(prompts), []
        tokenizer = self.require_tokenizer()
        if chat_template_kwargs:
            check_template_kwargs(tokenizer, chat_template_kwargs)
        if kind == "chat":
            options = chat_template_kwargs or {}
            with_images = {}
            if self.vision is not None:
                with_images = self.images.encode(tokenizer, prompts, options, continues, prepend_bos)
            pairs = [
                with_images.get(number) or encoded_chat(tokenizer, number, chat, options, continues)
                for number, chat in enumerate(prompts)
            ]
            rows, sources = map(list, zip(*pairs, strict=True))
        else:
            texts = [checked_text(number, prompt) for number, prompt in enumerate(prompts)]
            encoded = tokenizer(texts, add_special_tokens=False, verbose=False)
            rows = encoded["input_ids"]
            sources = list(map(Source, texts, encoded.encodings or [None] * len(texts)))
        if prepend_bos is None:
            # A chat template brings its own BOS, if its model wants one.
            prepend_bos = kind != "chat" and self.cfg.default_prepend_bos
        bos = tokenizer.bos_token_id
        for number, row in enumerate(rows if prepend_bos else ()):
            if row[:1] != [bos]:
                rows[number] = [bos, *row]
                sources[number] = sources[number]._replace(n_added=1)
        return rows, sources

    def _mask_from_pad_tokens(self, tokens: Tensor, prepend_bos: bool | None, side: str) -> Tensor:
        tokenizer = self.require_tokenizer()
        has_bos = self.cfg.default_prepend_bos if prepend_bos is None else prepend_bos
        mask = get_attention_mask(tokenizer, tokens, has_bos, padding_side=side)
        if side == "right" and has_bos and tokenizer.bos_token_id == tokenizer.pad_token_id:
            mask[:, 0] = 1
        return mask

    def padded_ids(
        self,
        input: Prompts,
        prepend_bos: bool | None,
        padding_side: str | None,
        truncate: bool,
        chat_template_kwargs: TemplateKwargs,
    ) -> Int[Tensor, "batch pos"]:
        prompts, kind = as_list(input)
        if kind == "ids":
            raise TypeError("to_tokens takes text or chat messages, and this input holds token ids.")
        rows = self.encode(prompts, kind, prepend_bos, chat_template_kwargs)
        if truncate:
            rows = [row[: self.cfg.n_ctx] for row in rows]
        lengths = [len(row) for row in rows]
        padding = Padding.on_side(lengths, self.side(padding_side))
        return padding.pad(rows, self.pad_id())

    def single_id(self, string: str) -> int:
        (ids,) = self.encode([string], "text", prepend_bos=False)
        if len(ids) != 1:
            # TransformerLens' type of error.
            raise AssertionError(f"{string!r} is {len(ids)} tokens, not one.")
        return ids[0]

    def position_of(
        self, token: str | int | Tensor, input: Prompts, mode: str, prepend_bos: bool | None, padding_side: str | None
    ) -> int:
        if mode not in ("first", "last"):
            raise ValueError(f"mode must be 'first' or 'last', not {mode!r}.")
        batch = self.batch(input, prepend_bos, padding_side, check=False)
        if len(batch) > 1:
            raise ValueError(f"get_token_position takes one prompt, not {len(batch)}.")
        wanted = self.single_id(token) if isinstance(token, str) else int(token)
        places = (batch.tokens[0] == wanted).nonzero().flatten().tolist()
        if not places:
            raise AssertionError(f"{token!r} does not occur in the prompt.")
        return places[0] if mode == "first" else places[-1]

    def text_of_rows(self, tokens: Tensor | np.ndarray | Sequence[int]) -> str | list[str]:
        """A list only for ids with two axes."""
        ids = torch.as_tensor(tokens)
        if ids.dim() > 2:
            raise ValueError(f"to_string takes one or two axes of ids, not shape {tuple(ids.shape)}.")
        texts = [self.decode(row) for row in torch.atleast_2d(ids).tolist()]
        return texts if ids.dim() == 2 else texts[0]

    def text_of_each_token(
        self, input: Any, prepend_bos: bool | None, padding_side: str | None, chat_template_kwargs: TemplateKwargs
    ) -> list[Any]:
        """A list of prompts gives a list for each."""
        if not isinstance(input, str | list | Tensor):
            _, kind = as_list(input)
            if kind != "ids":
                input = plain_list(input)
        if isinstance(input, list) and input and not isinstance(input[0], int | dict):
            return [self.text_of_each_token(each, prepend_bos, padding_side, chat_template_kwargs) for each in input]
        batch = self.batch(input, prepend_bos, padding_side, check=False, chat_template_kwargs=chat_template_kwargs)
        if len(batch) > 1 and batch.padding.width > 1:
            raise ValueError(f"to_str_tokens takes one row of ids, not shape {tuple(batch.tokens.shape)}.")
        return [self.decode([token]) for token in batch.tokens.flatten().tolist()]

    def decode(self, ids: list[int]) -> str:
        return decode(self.require_tokenizer(), ids)

    def side(self, padding_side: str | None) -> str:
        if padding_side not in (None, "left", "right"):
            raise ValueError(f"padding_side must be 'left' or 'right', not {padding_side!r}.")
        return padding_side or getattr(self.tokenizer, "padding_side", "right")

    def pad_id(self) -> int:
        return getattr(self.tokenizer, "pad_token_id", None) or 0

    def require_tokenizer(self) -> PreTrainedTokenizerBase:
        if self.tokenizer is None:
            raise ValueError(
                f"This bridge takes token ids only: {self._backend.why_no_tokenizer or 'its tokenizer was removed'}. "
                "For text, pass `tokenizer=` to from_pretrained."
            )
        return self.tokenizer
