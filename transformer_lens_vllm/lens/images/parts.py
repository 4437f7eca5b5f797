"""The images in a chat's messages, in the forms that Hugging Face and OpenAI give them. Nothing is fetched."""

import base64
import os
from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

_KINDS = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("image", "image_url", "url", "path")
_FORMS = "Give a PIL image, an array, a file's path, its bytes, or a data URL"


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _KINDS


def parts_of(message: Any) -> Sequence[Any]:
    """A message whose content is no list has none."""
    content = message.get("content") if isinstance(message, Mapping) else None
    return list(content) if isinstance(content, list | tuple | np.ndarray) else ()


def image_parts(chat: Any) -> list[Mapping[str, Any]]:
    """Of any row of an input, of which only a chat has any."""
    is_list = isinstance(chat, list | tuple) or (isinstance(chat, np.ndarray) and chat.ndim == 1)
    if not (is_list and len(chat) and isinstance(chat[0], Mapping)):
        return []
    return [part for message in chat for part in parts_of(message) if is_image_part(part)]


def with_images_as(chat: Sequence[Any], stand_in: Mapping[str, Any]) -> list[Any]:
    """The same messages, with that part in each image's place."""
    messages = []
    for message in chat:
        parts = parts_of(message)
        if any(map(is_image_part, parts)):
            message = {**message, "content": [stand_in if is_image_part(part) else part for part in parts]}
        messages.append(message)
    return messages


def source_of(part: Mapping[str, Any]) -> Any:
    """What a part holds of its image. Tables give every part the same keys, so one that is None means nothing."""
    given = {key: value for key, value in part.items() if key != "type" and value is not None}
    if isinstance(given.get("image_url"), Mapping):
        given = given | given.pop("image_url") | {"image_url": None}
    sources = [given[key] for key in _SOURCE_KEYS if given.get(key) is not None]
    unread = [key for key in given if key not in _SOURCE_KEYS and (key, given[key]) != ("detail", "auto")]
    if unread:
        raise ValueError(f"it has the key {unread[0]!r}, which nothing reads. The processor's settings choose sizes")
    if len(sources) != 1:
        raise ValueError(f"it needs one of the keys {', '.join(_SOURCE_KEYS)}, and has {len(sources)}")
    return sources[0]


def data_of(url: str) -> BytesIO:
    header, _, data = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise ValueError("no image is fetched. Download it, or give a data URL in base64")
    return BytesIO(base64.b64decode(data))


def loaded(source: Any) -> Image.Image | np.ndarray | Tensor:
    """Upright and in RGB, as Hugging Face loads one. Its processor takes arrays as they are."""
    if isinstance(source, np.ndarray | Tensor):
        return source
    if isinstance(source, Image.Image):
        return _upright(source)
    if isinstance(source, str) and (source.startswith("data:") or "://" in source):
        source = data_of(source)
    elif isinstance(source, str | os.PathLike):
        source = os.path.expanduser(source)
    elif isinstance(source, bytes):
        source = BytesIO(source)
    else:
        raise ValueError(f"it is a {type(source).__name__}. {_FORMS}")
    with Image.open(source) as image:
        return _upright(image)


def _upright(image: Image.Image) -> Image.Image:
    return ImageOps.exif_transpose(image).convert("RGB")
