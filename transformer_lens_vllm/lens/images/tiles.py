"""From a processor's tensors to tiles, and from a prompt's ids to the place of each tile."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128

from ..._utils.tensors import raw_bytes
from ...protocol.images import Tile, TilePlace, VisionInfo

_REMEDY = "Pass a chat with its images, or all that `bridge.prepare_multimodal_inputs` returns"


class PromptTile:
    """A tile as a prompt holds it."""

    def __init__(self, tile: Tile) -> None:
        self.tile = tile

    @cached_property
    def digest(self) -> str:
        tile = self.tile
        state = xxh3_128(f"{tile.pixels.dtype} {tuple(tile.pixels.shape)} {tile.grid}".encode())
        for x in (tile.pixels, tile.mask):
            if x is not None:
                state.update(raw_bytes(x.cpu().contiguous()))
        return state.hexdigest()


def tiles_of(vision: VisionInfo, inputs: Mapping[str, Any], dtype: torch.dtype) -> list[PromptTile]:
    """In the order of the prompts. The pixels are copied, in the model's dtype."""
    given = torch.as_tensor(inputs["pixel_values"])
    if given.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            "No gradient passes through the tower. Detach pixel_values, and take it at hook_embed or the projector."
        )
    if not given.is_floating_point():
        raise ValueError(f"pixel_values are {given.dtype}, and must be the processor's numbers. {_REMEDY}.")
    pixels = given.detach().to(dtype, copy=True)
    grids = inputs.get("image_grid_thw")
    masks = inputs.get("pixel_attention_mask")
    if (grids is not None) != vision.family.has_grid:
        raise ValueError(f"This model {'needs' if grids is None else 'takes no'} image_grid_thw. {_REMEDY}.")
    is_split = vision.kind in ("idefics3", "smolvlm")
    if masks is not None and not is_split:
        raise ValueError(f"This model takes no pixel_attention_mask. {_REMEDY}.")

    if grids is not None:
        tiles = _by_grid(pixels, torch.as_tensor(grids))
    elif is_split and pixels.dim() == 5:
        tiles = _without_padding(pixels, masks)
    else:
        tiles = list(map(Tile, pixels))
    vision.check(tiles)
    return list(map(PromptTile, tiles))


def _by_grid(pixels: torch.Tensor, grids: torch.Tensor) -> list[Tile]:
    if grids.shape[1:] != (3,) or (grids[:, 0] != 1).any() or grids.prod(dim=1).sum() != len(pixels):
        raise ValueError(f"image_grid_thw does not describe these {len(pixels)} patches as still images. {_REMEDY}.")
    pieces = pixels.split(grids.prod(dim=1).tolist())
    return [Tile(own, (height, width)) for own, (_, height, width) in zip(pieces, grids.tolist(), strict=True)]


def _without_padding(pixels: torch.Tensor, masks: Any) -> list[Tile]:
    """Each prompt's tiles are filled up with tiles of zeros."""
    tiles = []
    for prompt, number in pixels.flatten(2).any(dim=2).nonzero().tolist():
        mask = None if masks is None else torch.as_tensor(masks[prompt][number]).bool()
        tiles.append(Tile(pixels[prompt, number], mask=None if mask is None or mask.all() else mask))
    return tiles


def tiles_by_prompt(
    vision: VisionInfo, rows: list[list[int]], tokens: torch.Tensor, inputs: Mapping[str, Any], dtype: torch.dtype
) -> list[tuple[PromptTile, ...]]:
    """From TransformerLens' form. Empty if that holds no image."""
    for key in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        if not torch.equal(torch.as_tensor(inputs[key]).cpu().long(), (tokens == vision.token).long()):
            raise ValueError(f"{key} must be 1 at the image tokens and 0 at all others. {_REMEDY}.")
    if "pixel_values" in inputs:
        return _dealt(vision, rows, tiles_of(vision, inputs, dtype))
    if inputs.keys() & {"image_grid_thw", "pixel_attention_mask"}:
        raise ValueError(f"This call describes an image and has no pixel_values. {_REMEDY}.")
    return []


def _dealt(vision: VisionInfo, rows: list[list[int]], tiles: list[PromptTile]) -> list[tuple[PromptTile, ...]]:
    """Each prompt takes the next tiles, until its image tokens are used up."""
    counts = np.cumsum([row.count(vision.token) for row in rows])
    ends = np.cumsum([0, *(vision.n_tokens(each.tile) for each in tiles)])
    if counts[-1] != ends[-1] or not np.isin(counts, ends).all():
        raise ValueError(
            f"pixel_values hold {len(tiles)} images or tiles, which fill {ends[-1]} tokens, and the prompts have "
            f"{np.diff(counts, prepend=0).tolist()} image tokens. {_REMEDY}."
        )
    stops = ends.searchsorted(counts).tolist()
    return [tuple(tiles[start:stop]) for start, stop in zip([0, *stops], stops, strict=False)]


def places_of(vision: VisionInfo, number: int, row: list[int], tiles: Sequence[PromptTile]) -> list[TilePlace]:
    """In prompt `number`. Without an image, a lone image token is a token like any other."""
    if not tiles and vision.token not in row:
        return []
    positions = np.flatnonzero(np.array(row) == vision.token)
    if not tiles:
        if (np.diff(positions) == 1).any():
            raise ValueError(
                f"Prompt {number} has an image's tokens and no image, which token ids do not carry. {_REMEDY}."
            )
        return []

    places: list[TilePlace] = []
    n_used = 0
    for each in tiles:
        n_tokens = vision.n_tokens(each.tile)
        own = positions[n_used : n_used + n_tokens]
        n_used += n_tokens
        if len(own) < n_tokens or own[-1] - own[0] >= n_tokens:
            raise ValueError(
                f"Prompt {number} lacks some of the {n_tokens} tokens of its image or tile {len(places)}. "
                "An image cannot be cut or masked, so keep all of its tokens."
            )
        places.append(vision.place(each.tile, int(own[0])))
    # A later step of a generation may have sampled the token.
    if (np.diff(positions[n_used - 1 :]) == 1).any():
        raise ValueError(f"Prompt {number} has {len(positions)} image tokens, and its images fill {n_used}. {_REMEDY}.")
    return places
