"""A call's images as the first writes of its job, with the hooks of the tower and the projector.

As edits, the features enter the prefix cache's salts and the plan of shared work by themselves.
"""

import warnings
from collections.abc import Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from ...edits.kinds import Edit, PerPrompt
from ...protocol.images import PROJECTOR_OUT, EncodedTiles, TilePlace, VisionInfo
from ...protocol.ops import EditOp, Positions
from ...protocol.sites import EMBED, block_site
from ..context import BridgeContext
from ..hooks.python_hooks import run_hook
from ..hooks.registry import AttachedHook
from ..jobs.writes import Writes
from ..text.codec import Batch
from .tiles import PromptTile, places_of


class ImageInputs:
    """Of one batch, on a model that takes images."""

    def __init__(self, context: BridgeContext, vision: VisionInfo, batch: Batch) -> None:
        self._context = context
        self._vision = vision
        self._batch = batch
        # By row, for those that have any.
        self.places: dict[int, list[TilePlace]] = {}
        self._tiles: dict[int, Sequence[PromptTile]] = {}
        # By site, once the writes are added.
        self.captured: dict[str, Tensor] = {}
        self._wanted: dict[str, None] = {}

        for row, ids in enumerate(batch.rows if batch.has_ids else ()):
            prompt = row // batch.n_samples
            tiles = batch.tiles_of(prompt)
            places = places_of(vision, prompt, ids, tiles)
            if places:
                self.places[row] = places
                self._tiles[row] = tiles

    def capture(self, sites: Sequence[str]) -> None:
        if not self.places:
            raise ValueError(f"{sites[0]} has a value only for an image, and this call has none.")
        self._wanted |= dict.fromkeys(sites)

    def add_to(self, writes: Writes, hooks: list[AttachedHook], allows_gradients: bool) -> None:
        """`hooks` are those of the tower and the projector, which run here."""
        if not self.places:
            if hooks:
                warnings.warn(f"The hook on {hooks[0].point.name} does not run: this call has no image.", stacklevel=1)
            return
        tiles, numbers = self._numbered(by_content=not (hooks or self._wanted))
        sites = list(self._wanted | dict.fromkeys(hook.site for hook in hooks))
        encoded = self._context.backend.encode_tiles([each.tile for each in tiles], sites)
        lengths = [self._vision.n_tokens(each.tile) for each in tiles]

        with torch.set_grad_enabled(allows_gradients):
            features = self._run_hooks(encoded, hooks, lengths)[encoded.order]
            self._add(writes, EMBED, features, lengths, numbers)
        for layer, deeper in enumerate(encoded.deeper, start=1):
            self._add(writes, block_site(layer, "hook_resid_pre"), deeper, lengths, numbers)
        if features.is_cuda:
            # The engine reads them on a stream of its own.
            torch.cuda.current_stream(features.device).synchronize()

    def _numbered(self, by_content: bool) -> tuple[list[PromptTile], dict[int, list[int]]]:
        """The tiles to encode, and each row's among them. A hook must see every prompt's, even where they are alike."""
        tiles: list[PromptTile] = []
        number_of: dict[object, int] = {}
        numbers: dict[int, list[int]] = {}
        for row, own in self._tiles.items():
            for place, tile in enumerate(own):
                key = tile.digest if by_content else (row // self._batch.n_samples, place)
                if key not in number_of:
                    number_of[key] = len(tiles)
                    tiles.append(tile)
                numbers.setdefault(row, []).append(number_of[key])
        return tiles, numbers

    def _run_hooks(self, encoded: EncodedTiles, hooks: list[AttachedHook], lengths: list[int]) -> Tensor:
        """Returns the projector's output, as they leave it."""
        values = encoded.captures
        for site in filter(values.__contains__, self._vision.hook_names() if values else ()):
            for hook in (each for each in hooks if each.site == site):
                if site == PROJECTOR_OUT:
                    values[site] = _edited(hook, values[site].clone(), lengths)
                elif isinstance(hook.function, Edit | PerPrompt) or _changes(hook, values[site]):
                    raise ValueError(f"{hook.point.name} can be read and not written. Edit {PROJECTOR_OUT}.")
        self.captured.update({site: values[site].detach() for site in self._wanted})
        return values.get(PROJECTOR_OUT, encoded.projected).flatten(0, -2)

    def _add(
        self, writes: Writes, site: str, features: Tensor, lengths: list[int], numbers: dict[int, list[int]]
    ) -> None:
        """Tiles of one length share a tensor, so that their edits run as one."""
        # One split, since the backward of each slice would make a gradient as large as all the tiles.
        of_tile = features.split(lengths)
        of_length: dict[int, list[int]] = {}
        for number, length in enumerate(lengths):
            of_length.setdefault(length, []).append(number)
        # A tile -> its tensor among the job's, and its row in that.
        homes: dict[int, tuple[int, int]] = {}
        for members in of_length.values():
            homes |= {number: (len(writes.tensors), row) for row, number in enumerate(members)}
            writes.tensors.append(torch.stack([of_tile[number] for number in members]).float())

        # Every row's first tile comes first, because only neighbouring edits of different rows run as one.
        by_row = [[(row, *pair) for pair in zip(own, self.places[row], strict=True)] for row, own in numbers.items()]
        for turn in zip_longest(*by_row):
            alike: dict[tuple[int, TilePlace], list[int]] = {}
            for row, number, place in filter(None, turn):
                alike.setdefault((number, place), []).append(row)
            for (number, place), rows in sorted(alike.items(), key=lambda pair: homes[pair[0][0]]):
                value, row = homes[number]
                positions = Positions(place.start, place.stop)
                writes.add(site, EditOp("set" if site == EMBED else "add", value, positions, tuple(rows), row=row))


def _edited(hook: AttachedHook, value: Tensor, lengths: list[int]) -> Tensor:
    """An edit's positions count within each tile, also where the tiles lie end to end."""
    if isinstance(hook.function, PerPrompt):
        raise ValueError(f"{hook.point.name} has a row for each image, so it takes no PerPrompt. Edit {EMBED}.")
    if isinstance(hook.function, Edit) and value.dim() == 2:
        return torch.cat([run_hook(hook, tile[None])[0] for tile in value.split(lengths)])
    return run_hook(hook, value)


def _changes(hook: AttachedHook, value: Tensor) -> bool:
    return not torch.equal(run_hook(hook, value.clone()), value)
