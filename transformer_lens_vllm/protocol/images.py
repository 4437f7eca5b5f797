"""Images as plain data. A backend encodes tiles into vectors, and a job writes those into the stream as edits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from msgspec import Struct
from torch import Tensor

# What a processor returns beside `input_ids` and `attention_mask`.
PROCESSOR_KEYS = ("pixel_values", "image_grid_thw", "pixel_attention_mask", "token_type_ids", "mm_token_type_ids")
PROJECTOR_IN = "vision_projector.hook_in"
PROJECTOR_OUT = "vision_projector.hook_out"
# A tower's block: TransformerLens 4's name of each hook, and its alias.
_BLOCK_HOOKS = {
    "hook_in": "hook_resid_pre",
    "attn.hook_out": "hook_attn_out",
    "mlp.hook_out": "hook_mlp_out",
    "hook_out": "hook_resid_post",
}


class Family(NamedTuple):
    """Where Hugging Face's model keeps its parts, and what its text model does with an image."""

    tower: str
    projector: str
    decoder: str = "language_model"
    # Whether an image of any size is one tile, whose tokens have a row and a column for their positions.
    has_grid: bool = False
    # Whether an image's tokens attend to its later ones too.
    is_two_way: bool = False


_QWEN = Family("visual", "visual.merger", has_grid=True)
_SMOLVLM = Family("vision_model", "connector", "text_model")
FAMILIES = {
    "qwen3_vl": _QWEN,
    "qwen2_5_vl": _QWEN,
    "qwen3_5": _QWEN,
    "gemma3": Family("vision_tower", "multi_modal_projector", is_two_way=True),
    "llava": Family("vision_tower", "multi_modal_projector"),
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM,
}


class Tile(Struct, frozen=True):
    """What the tower takes at once: an image, or one of the pieces that the processor cut it into."""

    # `[channel, height, width]`, or with a grid `[patch, value]`.
    pixels: Float[Tensor, "..."]
    # Its rows and columns of patches.
    grid: tuple[int, int] | None = None
    # False at padding, if it has any.
    mask: Bool[Tensor, "height width"] | None = None


class TilePlace(Struct, frozen=True, array_like=True):
    """A tile's tokens in a prompt, row by row. Without a grid they are one row."""

    start: int
    height: int
    width: int

    @property
    def stop(self) -> int:
        return self.start + self.height * self.width


class EncodedTiles(Struct):
    """What the tower made of some tiles, end to end."""

    # The projector's output. Qwen2.5-VL's is ordered by attention windows.
    projected: Float[Tensor, "token d_model"]
    # For each token, its row of that.
    order: Int[Tensor, " token"]
    # What is added to the stream before the second block, the third, and so on.
    deeper: list[Float[Tensor, "token d_model"]]
    # By site, in TransformerLens' shapes.
    captures: dict[str, Shaped[Tensor, "..."]]

    def to(self, device: str) -> "EncodedTiles":
        deeper = [x.to(device) for x in self.deeper]
        captures = {site: x.to(device) for site, x in self.captures.items()}
        return EncodedTiles(self.projected.to(device), self.order.to(device), deeper, captures)


class VisionInfo(Struct, frozen=True, kw_only=True):
    """How a model takes images."""

    kind: str
    # It stands in a prompt at each position that an image fills.
    token: int
    n_blocks: int
    width: int
    patch_size: int
    # With a grid: the shape of one patch, and how many patches lie along a token's side. Without: those of a tile.
    shape: tuple[int, ...]
    merge_size: int = 1
    tile_tokens: int = 0
    # How many blocks have features added to their output.
    n_deeper: int = 0
    why_not: str | None = None

    @property
    def family(self) -> Family:
        return FAMILIES[self.kind]

    def place(self, tile: Tile, start: int) -> TilePlace:
        if tile.grid is None:
            return TilePlace(start, 1, self.tile_tokens)
        height, width = tile.grid
        return TilePlace(start, height // self.merge_size, width // self.merge_size)

    def n_tokens(self, tile: Tile) -> int:
        return self.place(tile, 0).stop

    def n_pixels(self, tile: Tile) -> int:
        if tile.grid is None:
            return tile.pixels[0].numel()
        return len(tile.pixels) * self.patch_size**2

    def block_site(self, layer: int, hook: str) -> str:
        blocks = "blocks" if self.family.has_grid else "encoder_layers"
        return f"vision_encoder.{blocks}.{layer}.{hook}"

    def hook_names(self) -> dict[str, list[str]]:
        """Site -> its names, in the order in which they run."""
        names = {}
        for layer in range(self.n_blocks):
            for pair in _BLOCK_HOOKS.items():
                names[self.block_site(layer, pair[0])] = [self.block_site(layer, hook) for hook in pair]
        names[PROJECTOR_IN] = [PROJECTOR_IN, "vision_projector.hook_vision_proj_in"]
        names[PROJECTOR_OUT] = [PROJECTOR_OUT, "vision_projector.hook_vision_proj_out"]
        return names

    def check(self, tiles: Sequence[Tile], sites: Sequence[str] = ()) -> None:
        """Raise unless the tower can take these tiles."""
        if self.why_not:
            raise NotImplementedError(f"This model takes no images here: {self.why_not}.")
        if not tiles or not self.hook_names().keys() >= set(sites):
            raise ValueError("The tower needs at least one image, and only its own hooks.")
        for number, tile in enumerate(tiles):
            if not self._fits(tile):
                raise ValueError(
                    f"The pixel values of image {number} are {tile.pixels.dtype} {tuple(tile.pixels.shape)}, which "
                    "this model's tower does not take. Make them with `bridge.prepare_multimodal_inputs`."
                )

    def _fits(self, tile: Tile) -> bool:
        if not tile.pixels.is_floating_point() or (tile.grid is not None) != self.family.has_grid:
            return False
        if tile.mask is not None and (tile.mask.shape != tile.pixels.shape[1:] or tile.mask.dtype != torch.bool):
            return False
        if tile.grid is None:
            return tile.pixels.shape == self.shape
        height, width = tile.grid
        is_whole = all(side > 0 and side % self.merge_size == 0 for side in tile.grid)
        return is_whole and tile.pixels.shape == (height * width, *self.shape)


def is_vision_hook(name: str) -> bool:
    return name.startswith(("vision_encoder.", "vision_projector."))


def grid_positions(places: Sequence[TilePlace], n_tokens: int) -> Int[np.ndarray, "3 pos"]:
    """Each token's time, row and column for the rotary embedding. A tile takes as many positions as its longer side."""
    positions = np.tile(np.arange(n_tokens), (3, 1))
    for place in places:
        first = positions[0, place.start]
        rows, columns = np.divmod(np.arange(place.stop - place.start), place.width)
        positions[:, place.start : place.stop] = first + np.stack([0 * rows, rows, columns])
        positions[:, place.stop :] -= place.height * place.width - max(place.height, place.width)
    return positions
