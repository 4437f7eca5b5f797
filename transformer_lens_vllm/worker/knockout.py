"""Attention with some keys knocked out, in memory that grows with the number of tokens alone."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..protocol.ops import EditOp, group_writes, is_mask
from ..protocol.sites import has_key_axis, split_site
from ..protocol.tokens import TokenTable
from ..vllm_compat.worker.attention import AttentionCore
from .attention import KeyLayout, QueryLayout, last_keys_of
from .job_slice import JobSlice
from .rows import Rows, upload
from .tensor_parallel import TensorParallel

# Where no kernel serves, queries take turns, with about this many scores each time.
_SCORES_AT_ONCE = 2**25
Attended = tuple[Bool[Tensor, "token head 1"], Float[Tensor, "token head d_head"]]


class Masks(NamedTuple):
    """A query loses a key if one mask holds both. The heads are this rank's, or one stands for all."""

    queries: Bool[Tensor, "mask token"]
    keys: Bool[Tensor, "mask prompt head column"]

    @classmethod
    def of(cls, job_slice: JobSlice, edits: Sequence[EditOp], tp: TensorParallel, n_heads: int) -> "Masks":
        """Layers that have the same edits share them."""
        key = (cls, n_heads, *edits)
        if key not in job_slice.memo:
            groups = [group for group in group_writes(edits) if isinstance(group, list)]
            queries = np.stack([_queries_of(job_slice, group) for group in groups])
            keys = torch.stack(torch.broadcast_tensors(*[_keys_of(job_slice, group) for group in groups]))
            if keys.shape[2] > 1:
                keys = tp.own(keys.flatten(0, 1), n_heads).unflatten(0, keys.shape[:2]).contiguous()
            job_slice.memo[key] = cls(upload(queries, job_slice.job.device), keys)
        return job_slice.memo[key]


def scored_layers(job_slice: JobSlice) -> set[int | None]:
    """Those in which the job does more than knock out keys, so that their scores must be formed."""
    if scored_layers not in job_slice.memo:
        sites = set(filter(has_key_axis, job_slice.job.captures_of))
        for site, writes in job_slice.writes.items():
            if has_key_axis(site) and not all(map(is_mask, writes)):
                sites.add(site)
        job_slice.memo[scored_layers] = {split_site(site)[0] for site in sites}
    return job_slice.memo[scored_layers]


def attend_masked(
    job_slice: JobSlice, keys: KeyLayout, core: AttentionCore, heads: list[Tensor], masks: Masks
) -> Attended:
    """Which heads of which tokens lose a key, and what they all give. `heads` has the queries, keys and values."""
    has_gradients = any(x.requires_grad for x in heads)
    if job_slice.job.device.type == "cuda" and not (has_gradients or job_slice.job.spec.two_way_tiles):
        return QueryLayout.of(job_slice, keys).kernels(core).attend_masked(core, heads, *masks)
    q, k, v = heads
    size = max(_SCORES_AT_ONCE // (core.n_heads * job_slice.job.n_keys), 1)
    attend = partial(_attend_piece, job_slice.tokens, keys, core, masks)
    if has_gradients and len(q) > size:
        attend = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)
    pieces = [attend(number * size, own, k, v) for number, own in enumerate(q.split(size))]
    changed, z = map(torch.cat, zip(*pieces, strict=True))
    return changed, z


def _attend_piece(
    tokens: TokenTable, keys: KeyLayout, core: AttentionCore, masks: Masks, first: int, q: Tensor, k: Tensor, v: Tensor
) -> Attended:
    """Of the tokens from `first` on."""
    own = slice(first, first + len(q))
    piece = TokenTable(tokens.prompts[own], tokens.positions[own])
    n_columns = int((keys.job.columns[piece.prompts] + last_keys_of(keys.job.spec, piece)).max()) + 1
    layout = QueryLayout(piece, keys, n_columns)
    prompts = upload(tokens.spans.prompts.searchsorted(piece.prompts), q.device)
    masked = (masks.queries[:, own, None, None] & masks.keys[..., :n_columns][:, prompts]).any(dim=0)
    unseen = layout.unseen_by(core)
    scores = layout.scores(core, q, k[:, :n_columns]).masked_fill(masked | unseen, -torch.inf)
    z = layout.mix(layout.softmax(core, scores, is_edited=True), v[:, :n_columns])
    return (masked & ~unseen).any(dim=-1, keepdim=True), z


def _queries_of(job_slice: JobSlice, group: list[EditOp]) -> np.ndarray:
    queries = np.zeros(job_slice.n_tokens, dtype=bool)
    for edit in group:
        tokens, _ = job_slice.edited_tokens(edit)
        queries[tokens] = True
    return queries


def _keys_of(job_slice: JobSlice, group: list[EditOp]) -> Bool[Tensor, "prompt head column"]:
    """Of edits that name different prompts."""
    job = job_slice.job
    prompts = job_slice.tokens.spans.prompts
    # A value -> the prompts that read it, and the row of each.
    readers: dict[int, list[np.ndarray]] = {}
    for edit in group:
        own = prompts if edit.prompts is None else np.array(edit.prompts)
        readers.setdefault(edit.value, []).append(np.stack([own, edit.row + own * edit.by_prompt]))
    n_heads = max(job.tensor(value).shape[2] for value in readers)
    keys = torch.zeros(len(prompts), n_heads, job.n_keys, dtype=torch.bool, device=job.device)
    for value, pairs in readers.items():
        own, rows = np.concatenate(pairs, axis=1)
        places = Rows(prompts.searchsorted(own), job.device)
        keys[places.index] = job.tensor(value)[Rows(rows, job.device).index, 0] != 0
    return keys
