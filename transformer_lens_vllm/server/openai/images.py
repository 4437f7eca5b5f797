"""The images of a chat completion. They come as data in the request, and vLLM's route never sees them."""

from typing import Any, NamedTuple

from PIL import Image

from ...lens.images.parts import data_of, image_parts, is_image_part, parts_of, source_of
from ...lens.text.codec import TextCodec
from ...lens.text.prompts import Chat, Source
from ..settings import ServerLimits
from ..sizes import check_pixels

# Pillow runs other programs for some formats.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# A processor enlarges a small image, and a narrow one by far.
_LEAST_PIXELS = 2**20
_LONGEST_RATIO = 200
# They would act in vLLM's route, on the text alone.
_REFUSED_FIELDS = ("chat_template", "truncate_prompt_tokens", "add_special_tokens", "mm_processor_kwargs", "echo")


class ImagePrompt(NamedTuple):
    """What runs in place of the tokens that vLLM's route has made."""

    tokens: list[int]
    source: Source
    # Whether the request names no most tokens, so that the reply may take what room is left.
    fills_context: bool


def image_prompt(text: TextCodec, limits: ServerLimits, request: Any, chat: Chat) -> ImagePrompt:
    refused = [name for name in _REFUSED_FIELDS if getattr(request, name, None)]
    if "chat_template" in (request.chat_template_kwargs or {}):
        refused.append("chat_template")
    if refused:
        raise ValueError(f"`{refused[0]}` cannot be used with images. Leave it out.")

    parts = image_parts(chat.messages)
    check_pixels(limits, len(parts) * _LEAST_PIXELS)
    images = [_opened(number, part) for number, part in enumerate(parts)]
    check_pixels(limits, sum(max(image.width * image.height, _LEAST_PIXELS) for image in images))
    messages = [_with_opened(message, images) for message in chat.messages]
    tokens, source = text.images.encode(text.require_tokenizer(), [messages], chat.options, False, None)[0]
    if len(tokens) >= text.cfg.n_ctx:
        raise ValueError(f"With its images the prompt has {len(tokens)} tokens, and the limit is {text.cfg.n_ctx}.")
    return ImagePrompt(tokens, source, request.max_tokens is None and request.max_completion_tokens is None)


def _opened(number: int, part: Any) -> Image.Image:
    """Only its header is read."""
    try:
        url = source_of(part)
        if not isinstance(url, str):
            raise ValueError("its `url` is no text")
        image = Image.open(data_of(url), formats=_FORMATS)
    except Image.UnidentifiedImageError:
        raise ValueError(f"Image {number} is damaged, or is none of {', '.join(_FORMATS)}.") from None
    except (ValueError, OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"Image {number} cannot be read: {str(error).rstrip('.')}.") from None
    if max(image.size) > _LONGEST_RATIO * min(image.size):
        raise ValueError(f"Image {number} is over {_LONGEST_RATIO} times as long as it is wide. Cut it up.")
    return image


def _with_opened(message: Any, images: list[Image.Image]) -> Any:
    """It takes its own from the start of `images`."""
    parts = parts_of(message)
    if not parts:
        return message
    content = [{"type": "image", "image": images.pop(0)} if is_image_part(part) else part for part in parts]
    return {**message, "content": content}
