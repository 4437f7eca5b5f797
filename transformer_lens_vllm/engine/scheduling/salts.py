"""Prefix-cache salts: two requests share KV blocks only if the same was done to both."""

import hashlib
import secrets
from functools import cache
from typing import assert_never

import msgspec
import torch

from ..._utils.tensors import raw_bytes
from ...protocol.ops import CallbackOp, EditOp
from ...protocol.sites import ID_SITES, has_key_axis, split_site
from ...protocol.spec import JobSpec

# An edit here fails where it chooses a row that does not exist. A job that reused its blocks would never learn that.
_INDEX_SITES = (*ID_SITES, "mlp.hook_expert_indices")


def cache_salts(spec: JobSpec, depth: int | None, epoch: int) -> list[str | None]:
    """A salt for each prompt. `epoch` changes whenever the cache may hold wrong or outdated blocks."""
    n_prompts = len(spec.prompts)
    if spec.hooked_sites() or any(split_site(site)[1] in _INDEX_SITES for site in spec.writes):
        return [secrets.token_hex(16)] * n_prompts
    # Early exit leaves the upper layers' blocks unwritten, so the depth is part of what was done.
    start = [] if depth is None else [b"depth %d" % depth]
    histories = [start.copy() for _ in range(n_prompts)]
    digest = cache(lambda value, row: _digest(spec.tensors[value][row]))
    for site in sorted(spec.writes):
        # A pattern's edit addresses keys by their column in the padded batch.
        by_column = has_key_axis(site)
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
            prompts = range(n_prompts) if edit.prompts is None else edit.prompts
            for prompt in prompts:
                description = what + digest(edit.value, edit.row + prompt * edit.by_prompt)
                if by_column:
                    description += b"@%d" % spec.padding.columns[prompt]
                histories[prompt].append(description)
    return [_salt(history, epoch) for history in histories]


def _salt(history: list[bytes], epoch: int) -> str | None:
    if not history and not epoch:
        return None
    return hashlib.sha256(msgspec.msgpack.encode((epoch, history))).hexdigest()


def _digest(tensor: torch.Tensor) -> bytes:
    digest = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    digest.update(raw_bytes(tensor.contiguous()))
    return digest.digest()
