"""Prefix-cache salts: two requests share a KV block only if the same was done to both, up to that block's end."""

import hashlib
import secrets
from bisect import bisect_right
from functools import cache
from typing import NamedTuple, assert_never

import msgspec
import torch

from ..._utils.tensors import raw_bytes
from ...protocol.ops import CallbackOp, EditOp
from ...protocol.sites import ID_SITES, has_key_axis, split_site
from ...protocol.spec import JobSpec

# An edit here fails where it chooses a row that does not exist. A job that reused its blocks would never learn that.
_INDEX_SITES = (*ID_SITES, "mlp.hook_expert_indices")


class Salt(NamedTuple):
    """What enters the hashes of one prompt's blocks, beside its tokens."""

    # Of every block.
    first: str | None
    # From position 1 on, each at which an edit begins, and a digest of the edits up to there.
    later: dict[int, bytes]


def cache_salts(spec: JobSpec, depth: int | None, epoch: int) -> list[Salt]:
    """A salt for each prompt. `epoch` changes whenever the cache may hold wrong or outdated blocks."""
    if spec.hooked_sites() or any(split_site(site)[1] in _INDEX_SITES for site in spec.writes):
        return [Salt(secrets.token_hex(16), {})] * len(spec.prompts)
    # Early exit leaves the upper layers' blocks unwritten, so the depth is part of what was done.
    common = (spec.cache_salt, depth, epoch)
    return [_salt(common, history) for history in _histories(spec)]


def _histories(spec: JobSpec) -> list[dict[int, list[bytes]]]:
    """For each prompt, its edits by the first position that they touch."""
    n_prompts = len(spec.prompts)
    histories: list[dict[int, list[bytes]]] = [{} for _ in range(n_prompts)]
    digest = cache(lambda value, row: _digest(spec.tensors[value][row]))
    for prompt, places in spec.tiles.items():
        for place in places:
            histories[prompt].setdefault(place.start, []).append(msgspec.msgpack.encode(place))
    for site in sorted(spec.writes):
        # A pattern's edit addresses keys by their column in the padded batch.
        by_column = has_key_axis(site)
        starts_of: dict[int, list[int]] = {}
        for edit in spec.writes[site]:
            if isinstance(edit, CallbackOp):
                # At the sampler, where it changes only which tokens follow.
                continue
            if not isinstance(edit, EditOp):
                assert_never(edit)
            levels = (edit.bounds and edit.bounds[1:], [each.above for each in edit.conditions])
            directions = [digest(each, 0) for each in edit.directions()]
            what = msgspec.msgpack.encode(
                (site, edit.kind, edit.positions, edit.scale, edit.offset, edit.feature_index, levels, directions)
            )
            start = edit.positions.start
            prompts = range(n_prompts) if edit.prompts is None else edit.prompts
            for prompt in prompts:
                # Its turn at this site among the edits that have begun, which those that begin later leave as it is.
                starts = starts_of.setdefault(prompt, [])
                turn = bisect_right(starts, start)
                starts.insert(turn, start)
                column = spec.padding.columns[prompt] * by_column
                value = digest(edit.value, edit.row + prompt * edit.by_prompt)
                histories[prompt].setdefault(start, []).append(what + value + b"%d@%d" % (turn, column))
    return histories


def _salt(common: tuple[str | None, int | None, int], history: dict[int, list[bytes]]) -> Salt:
    first = None
    if 0 in history or common != (None, None, 0):
        first = hashlib.sha256(msgspec.msgpack.encode((common, history.get(0)))).hexdigest()
    later = {}
    so_far = b""
    for start in sorted(history.keys() - {0}):
        so_far = hashlib.sha256(msgspec.msgpack.encode((so_far, history[start]))).digest()
        later[start] = so_far
    return Salt(first, later)


def _digest(tensor: torch.Tensor) -> bytes:
    digest = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    digest.update(raw_bytes(tensor.cpu().contiguous()))
    return digest.digest()
