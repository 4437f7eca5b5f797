"""Attention in which an image's tokens see its later ones too, as in Gemma 3. The kernel's result is overwritten."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ..._utils.wrapping import wrap
from ...protocol.images import TilePlace
from ...vllm_compat.worker.attention import AttentionCore
from ..job_slice import JobSlice
from ..rows import Rows, token_rows, upload
from ..step import Lane
from .registry import TapRegistry, tensor_arguments

# Without cuDNN's, which is compiled anew for each shape.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Group(NamedTuple):
    """The images that have one place in their prompts."""

    n_images: int
    # Rows of the step, image by image.
    queries: Rows
    keys: Rows
    # `[query, key]`, where a window hides some keys.
    seen: Tensor | None


def tap_two_way(taps: TapRegistry, core: AttentionCore) -> None:
    """Install before the taps of patterns, whose edits must come after this."""

    def forward(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        output = original(*args, **kwargs)
        if taps.lane is not Lane.EAGER:
            return output
        for job_slice in taps.step.slices:
            if job_slice.two_way_tiles():
                output = output.clone() if taps.step.gradients else output
                heads = core.split_heads(tensor_arguments(args, kwargs))
                _overwrite(job_slice, core, heads, token_rows(output))
        return output

    wrap(core.module, "forward", forward)


def _overwrite(job_slice: JobSlice, core: AttentionCore, heads: list[Tensor], output: Tensor) -> None:
    key = (_Group, core.window)
    if key not in job_slice.memo:
        job_slice.memo[key] = _groups(job_slice, core)
    q, k, v = heads
    for group in job_slice.memo[key]:
        by_head = partial(_by_head, group.n_images, core.n_heads)
        own = by_head(group.queries.of(q)), by_head(group.keys.of(k)), by_head(group.keys.of(v))
        with sdpa_kernel(_KERNELS):
            z = scaled_dot_product_attention(*own, group.seen, scale=core.scale)
        output[group.queries.index] = z.transpose(1, 2).reshape(len(group.queries), *output.shape[1:])


def _by_head(n_images: int, n_heads: int, x: Tensor) -> Tensor:
    """`[image, head, pos, d_head]`, with a key for each query head."""
    return x.unflatten(0, (n_images, -1)).transpose(1, 2).repeat_interleave(n_heads // x.shape[1], dim=1)


def _groups(job_slice: JobSlice, core: AttentionCore) -> list[_Group]:
    job = job_slice.job
    spans = job_slice.tokens.spans
    # Where each prompt that has an image at this place starts among the slice's tokens.
    offsets: dict[TilePlace, list[int]] = {}
    for span, place in job_slice.two_way_tiles():
        if spans.starts[span] or spans.lengths[span] < place.stop:
            job.fail(f"vLLM split prompt {spans.prompts[span]} before its last image's end. Pass fewer prompts.")
            return []
        offsets.setdefault(place, []).append(spans.offsets[span])

    groups = []
    for place, firsts in offsets.items():
        queries = np.arange(place.start, place.stop)
        first_keys = core.first_keys(queries)
        keys = np.arange(first_keys[0], place.stop)
        seen = keys >= first_keys[:, None]
        rows = [Rows(job_slice.rows.array[np.add.outer(firsts, each).ravel()], job.device) for each in (queries, keys)]
        groups.append(_Group(len(firsts), rows[0], rows[1], None if seen.all() else upload(seen, job.device)))
    return groups
