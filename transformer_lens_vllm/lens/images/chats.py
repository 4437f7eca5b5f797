"""Chats with images, as the ids and the tiles that the checkpoint's processor makes of them."""

import os
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from ...protocol.images import VisionInfo
from ..text.prompts import Chat, PromptError, Source, checked_chat, refuse_dropped_roles
from .parts import image_parts, is_image_part, loaded, parts_of, source_of, with_images_as
from .tiles import PromptTile, tiles_of

_MOST_THREADS = 8
_MOST_IN_A_CALL = 8
_PROBE = "Qz9Kw"


class _Image(NamedTuple):
    """One image, processed."""

    # What the processor writes in place of its marker.
    text: str
    tiles: list[PromptTile]


class ImageChats:
    """No image is padded to another's size, so its values do not depend on its batch."""

    def __init__(self, vision: VisionInfo, dtype: torch.dtype, load_processor: Callable[[], ProcessorMixin]) -> None:
        self._vision = vision
        self._dtype = dtype
        self._load_processor = load_processor

    @cached_property
    def processor(self) -> Any:
        if self._vision.why_not:
            raise NotImplementedError(f"This model takes no images here: {self._vision.why_not}.")
        return self._load_processor()

    def prepared(self, text: str | list[str], images: Any, device: torch.device) -> dict[str, Any]:
        """TransformerLens' form."""
        inputs = self.processor(text=text, images=images, padding=True, return_tensors="pt")
        return {key: x.to(device) if isinstance(x, torch.Tensor) else x for key, x in inputs.items()}

    def _needs_parts(self, tokenizer: PreTrainedTokenizerBase, template_kwargs: Mapping[str, Any]) -> bool:
        """Some of these families' templates drop a message that is no list of parts, even if it is text."""
        if self._vision.kind not in ("llava", "idefics3", "smolvlm") or template_kwargs.get("chat_template"):
            return False
        if not tokenizer.chat_template:
            return True
        return _PROBE not in tokenizer.apply_chat_template([{"role": "user", "content": _PROBE}], tokenize=False)

    def encode(
        self,
        tokenizer: PreTrainedTokenizerBase,
        prompts: Sequence[Any],
        template_kwargs: Mapping[str, Any],
        continues: bool,
        prepend_bos: bool | None,
    ) -> dict[int, tuple[list[int], Source]]:
        """By their numbers, the chats that need the processor."""
        takes_all = self._needs_parts(tokenizer, template_kwargs)
        chats = {number: chat for number, chat in enumerate(prompts) if takes_all or image_parts(chat)}
        if not chats:
            return {}
        written = {
            each: self._written(tokenizer, each, chat, template_kwargs, continues) for each, chat in chats.items()
        }
        images = self._images(chats)
        return {each: self._encoded(tokenizer, each, *written[each], images[each], prepend_bos) for each in chats}

    def _written(
        self,
        tokenizer: PreTrainedTokenizerBase,
        number: int,
        chat: Any,
        template_kwargs: Mapping[str, Any],
        continues: bool,
    ) -> tuple[Chat, str]:
        """What the template is given, and its text, in which each image is one marker."""
        as_text = with_images_as(chat, {"type": "text", "text": ""}) if image_parts(chat) else chat
        _, options = checked_chat(number, as_text, template_kwargs, continues)
        options.setdefault("chat_template", self.processor.chat_template or tokenizer.chat_template)
        messages = list(map(_in_parts, with_images_as(chat, {"type": "image"})))
        try:
            refuse_dropped_roles(tokenizer, messages, options)
            return Chat(messages, options), tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:
            raise PromptError(number, f"could not pass through the chat template: {error}") from error

    def _images(self, chats: dict[int, Any]) -> dict[int, list[_Image]]:
        """Each chat's. An object that several of them hold is processed once."""
        sources: dict[int, list[Any]] = {number: [] for number in chats}
        # By the source's id: its first prompt, its place there, and itself.
        distinct: dict[int, tuple[int, int, Any]] = {}
        for number, chat in chats.items():
            for place, part in enumerate(image_parts(chat)):
                try:
                    source = source_of(part)
                except ValueError as error:
                    raise _unreadable(number, place, error) from None
                sources[number].append(source)
                distinct.setdefault(id(source), (number, place, source))

        n_threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
        given = list(distinct.values())
        # Half of a call of the processor is Python that holds the interpreter. Others would pad a call's images.
        size = min(len(given) // n_threads, _MOST_IN_A_CALL) if self._vision.family.has_grid else 1
        with ThreadPoolExecutor(n_threads) as threads:
            groups = threads.map(self._processed, _in_groups(given, max(size, 1)))
            processed = dict(zip(distinct, chain.from_iterable(groups), strict=True))
        return {number: [processed[id(source)] for source in own] for number, own in sources.items()}

    def _processed(self, given: list[tuple[int, int, Any]]) -> list[_Image]:
        """Where several images are given, each must make one tile."""
        processor = self.processor
        try:
            inputs = processor(
                text=[self._marker] * len(given),
                images=[[loaded(source)] for _, _, source in given],
                add_special_tokens=False,
                images_kwargs={"return_tensors": "pt"},
            )
            tiles = tiles_of(self._vision, inputs, self._dtype)
        # A decoder or a processor may raise anything.
        except Exception as error:
            if len(given) > 1:
                return [image for each in given for image in self._processed([each])]
            raise _unreadable(*given[0][:2], error) from error
        for tile in tiles:
            _ = tile.digest
        texts = processor.tokenizer.batch_decode(inputs["input_ids"], clean_up_tokenization_spaces=False)
        return list(map(_Image, texts, _in_groups(tiles, len(tiles) // len(given))))

    def _encoded(
        self,
        tokenizer: PreTrainedTokenizerBase,
        number: int,
        chat: Chat,
        text: str,
        images: list[_Image],
        prepend_bos: bool | None,
    ) -> tuple[list[int], Source]:
        pieces = text.split(self._marker)
        if len(pieces) - 1 != len(images):
            raise PromptError(
                number,
                f"has {len(images)} images, and places for {len(pieces) - 1} in what the chat template wrote. Leave "
                f"{self._marker} out of its text, and put each image in a message of the user's.",
            )
        whole = "".join(piece + image.text for piece, image in zip(pieces, images, strict=False)) + pieces[-1]
        encoded = tokenizer(whole, add_special_tokens=False, verbose=False)
        ids = encoded["input_ids"]
        offsets = _Offsets(encoded.encodings[0], pieces, images, len(self._marker)) if encoded.encodings else None

        bos = tokenizer.bos_token_id
        adds_bos = prepend_bos is None and self._adds_bos and ids[:1] != [bos]
        tiles = tuple(tile for image in images for tile in image.tiles)
        return [bos] * adds_bos + ids, Source(text, offsets, chat, n_added=int(adds_bos), tiles=tiles)

    @property
    def _marker(self) -> str:
        return str(self.processor.image_token)

    @property
    def _adds_bos(self) -> bool:
        """Whether the processor does, where the template writes none. That is so in Llava."""
        tokenizer = self.processor.tokenizer
        return tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id


def _in_groups(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


class _Offsets:
    """Stands for an `Encoding` of the text that the template wrote. Each of an image's tokens covers its marker."""

    def __init__(self, encoding: Any, pieces: Sequence[str], images: list[_Image], n_marker: int) -> None:
        self._encoding = encoding
        self._n_marker = n_marker
        # For each image: where it starts and stops in the tokenized text, and where its marker starts.
        self._stretches: list[tuple[int, int, int]] = []
        stop = 0
        marker_stop = 0
        for piece, image in zip(pieces, images, strict=False):
            start = stop + len(piece)
            stop = start + len(image.text)
            marker_stop += len(piece) + n_marker
            self._stretches.append((start, stop, marker_stop - n_marker))

    def __len__(self) -> int:
        return len(self._encoding)

    @property
    def tokens(self) -> list[str]:
        return self._encoding.tokens

    def token_to_chars(self, token: int) -> tuple[int, int]:
        start, stop = self._encoding.token_to_chars(token)
        return self._covered(start)[0], self._covered(stop - 1)[1]

    def _covered(self, character: int) -> tuple[int, int]:
        n_begun = bisect_right(self._stretches, character, key=lambda stretch: stretch[0])
        if n_begun:
            _, stop, marker = self._stretches[n_begun - 1]
            if character < stop:
                return marker, marker + self._n_marker
            character += marker + self._n_marker - stop
        return character, character + 1


def _in_parts(message: Any) -> Any:
    """With its content as a list of typed parts, which is all that some of these templates read."""
    content = message.get("content")
    parts = [content] if isinstance(content, str) else parts_of(message)
    if not parts:
        return message
    return {**message, "content": list(map(_typed, parts))}


def _typed(part: Any) -> Any:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if is_image_part(part) or "text" not in part or part.get("type") == "thinking":
        return part
    # Qwen's templates take any part with the key "image" for one, even where a table has filled it with None.
    return {"type": "text", "text": part["text"]}


def _unreadable(number: int, place: int, error: Exception) -> PromptError:
    return PromptError(number, f"has an image, number {place}, that cannot be read: {str(error).rstrip('.')}.")
