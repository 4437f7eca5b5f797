"""Running the tower, in the engine's process and on its first device."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..._utils.memory import require_memory
from ..._utils.tensors import dtype_named
from ...protocol.images import PROJECTOR_IN, PROJECTOR_OUT, EncodedTiles, Tile, VisionInfo
from ...protocol.model_info import ModelInfo
from ...vllm_compat.names import VllmConfig
from .loading import load_tower

_PATCHES_AT_ONCE = 2**14
# A job holds each vector in float32, and for a moment in the model's dtype too.
_VECTOR_BYTES = 8
# Without cuDNN's, which is compiled anew for each size of image.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_FEWER = "Pass fewer or smaller images, or stream with iter_activations or harvest"


class Tower:
    """It is loaded when the first image comes, and encodes for one caller at a time."""

    def __init__(self, config: VllmConfig, info: ModelInfo, vision: VisionInfo) -> None:
        self._config = config
        self._info = info
        self._vision = vision
        self._device = torch.device(info.device)
        self._lock = threading.Lock()

    def encode(self, tiles: Sequence[Tile], sites: Sequence[str]) -> EncodedTiles:
        vision = self._vision
        vision.check(tiles, sites)
        longest = max(map(vision.n_tokens, tiles))
        if longest > self._info.limits.n_ctx:
            raise ValueError(f"An image has {longest} tokens, more than the context holds. Make it smaller.")
        n_values = sum(map(vision.n_tokens, tiles)) * (1 + vision.n_deeper) * self._info.d_model
        require_memory(n_values * _VECTOR_BYTES, self._device, "Holding these images' features", _FEWER)

        with (
            self._lock,
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self._device.type, enabled=False),
            sdpa_kernel(_ATTENTION),
        ):
            pieces = []
            n_tokens = 0
            for group in self._groups(tiles):
                pieces.append(self._encode_group(group, sites, n_tokens))
                n_tokens += len(pieces[-1].order)
                if len(pieces) == 1:
                    self._require_room(pieces[0], len(tiles) / len(group))
            return EncodedTiles(
                torch.cat([piece.projected for piece in pieces]),
                torch.cat([piece.order for piece in pieces]),
                [torch.cat(level) for level in zip(*(piece.deeper for piece in pieces), strict=True)],
                {site: torch.cat([piece.captures.pop(site) for piece in pieces]) for site in dict.fromkeys(sites)},
            )

    @cached_property
    def _model(self) -> Any:
        return load_tower(self._config, self._vision.family, self._device, self._info.provenance.booted_ns)

    def _require_room(self, first: EncodedTiles, n_groups: float) -> None:
        size = int(sum(x.nbytes for x in first.captures.values()) * n_groups)
        require_memory(size, self._device, "This capture of the tower", "Name fewer hooks, or pass fewer images")

    def _groups(self, tiles: Sequence[Tile]) -> Iterator[list[Tile]]:
        group: list[Tile] = []
        n_patches = 0
        for tile in tiles:
            own = self._vision.n_pixels(tile) // self._vision.patch_size**2
            if group and n_patches + own > _PATCHES_AT_ONCE:
                yield group
                group = []
                n_patches = 0
            group.append(tile)
            n_patches += own
        yield group

    def _encode_group(self, tiles: list[Tile], sites: Sequence[str], first_token: int) -> EncodedTiles:
        kept: dict[str, Tensor] = {}
        with ExitStack() as hooks:
            for site in dict.fromkeys([*sites, PROJECTOR_OUT]):
                hooks.enter_context(self._module_of(site).register_forward_hook(partial(_keep, kept, site)))
            # The model goes on with each row's number in its place, which shows how it reorders them.
            hooks.enter_context(self._module_of(PROJECTOR_OUT).register_forward_hook(_numbered))
            output = self._model.get_image_features(**self._inputs(tiles), return_dict=True)

        order = _joined(output.pooler_output).flatten()
        if order.is_floating_point() or len(order) != sum(map(self._vision.n_tokens, tiles)):
            raise ValueError("The tower gave other tokens than these images have places for. Is one of them all zeros?")
        deeper = [_joined(level) for level in getattr(output, "deepstack_features", None) or ()]
        projected = kept[PROJECTOR_OUT].flatten(0, -2)
        return EncodedTiles(projected, first_token + order, deeper, {site: kept[site] for site in sites})

    def _inputs(self, tiles: list[Tile]) -> dict[str, Tensor]:
        dtype = dtype_named(self._info.dtype)
        pixels = [tile.pixels.to(self._device, dtype) for tile in tiles]
        if self._vision.family.has_grid:
            grids = torch.tensor([(1, *(tile.grid or ())) for tile in tiles], device=self._device)
            return {"pixel_values": torch.cat(pixels), "image_grid_thw": grids}
        if self._vision.kind not in ("idefics3", "smolvlm"):
            return {"pixel_values": torch.stack(pixels)}
        whole = torch.ones(self._vision.shape[1:], dtype=torch.bool, device=self._device)
        masks = [whole if tile.mask is None else tile.mask.to(self._device) for tile in tiles]
        return {"pixel_values": torch.stack(pixels)[None], "pixel_attention_mask": torch.stack(masks)[None]}

    def _module_of(self, site: str) -> nn.Module:
        family = self._vision.family
        if site in (PROJECTOR_IN, PROJECTOR_OUT):
            return self._model.get_submodule(family.projector)
        modules = self._model.get_submodule(family.tower).named_modules()
        blocks = next(module for name, module in modules if name.endswith(("blocks", "encoder.layers")))
        _, _, layer, *inside, _ = site.split(".")
        block = blocks[int(layer)]
        if inside == ["attn"] and not family.has_grid:
            return block.self_attn
        return block.get_submodule(".".join(inside))


def _keep(kept: dict[str, Tensor], site: str, module: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
    if site.endswith("hook_in"):
        kept[site] = arguments[0]
    else:
        kept[site] = output[0] if isinstance(output, tuple) else output


def _numbered(module: nn.Module, arguments: tuple[Any, ...], output: Tensor) -> Tensor:
    rows = output.shape[:-1]
    return torch.arange(rows.numel(), device=output.device).view(*rows, 1)


def _joined(features: Tensor | Sequence[Tensor]) -> Tensor:
    """Some families split them by image."""
    return features if isinstance(features, Tensor) else torch.cat(list(features))
