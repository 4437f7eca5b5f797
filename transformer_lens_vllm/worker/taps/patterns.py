"""Rotated queries and keys, and the scores and patterns that attention kernels never form."""

from typing import cast

import torch

from ...protocol.ops import EditOp
from ...protocol.sites import block_site
from ...vllm_compat.worker.attention import AttentionCore
from ..attention import KeyLayout, QueryLayout
from ..job_slice import JobSlice
from ..knockout import Attended, Masks, attend_masked, scored_layers
from ..layout import NamedModule
from ..step import Step
from .registry import TapRegistry


def tap_rotated(
    taps: TapRegistry, layer: int, attn: NamedModule, core: AttentionCore, n_heads: int, n_kv_heads: int | None
) -> None:
    """`n_kv_heads` is None in a layer that has no keys of its own."""
    sites = [block_site(layer, f"attn.hook_rot_{letter}") for letter in "qk"]
    if not taps.conventions.rotary:
        taps.refuse(sites, "this model has no rotary position embedding")
        return
    totals = [n_heads] if n_kv_heads is None else [n_heads, n_kv_heads]
    sites = sites[: len(totals)]
    for site, total in zip(sites, totals, strict=True):
        taps.declare(site, attn, (total, core.d_head))

    def visit_rotated(step: Step, inputs: list[torch.Tensor]) -> None:
        for site, x, total in zip(sites, core.split_heads(inputs), totals, strict=False):
            step.rewrite(site, x, total)

    taps.tap(core.module, sites, before=visit_rotated, edits_inputs=True)


class PatternTap:
    """Recomputes scores and patterns as `[token, head, key]`. A prompt's keys start at its padded column."""

    def __init__(self, taps: TapRegistry, layer: int, attn: NamedModule, core: AttentionCore, n_heads: int) -> None:
        self._scores_site = block_site(layer, "attn.hook_attn_scores")
        self._pattern_site = block_site(layer, "attn.hook_pattern")
        self._sites = frozenset([self._scores_site, self._pattern_site])
        self._layer = layer
        self._core = core
        self._n_heads = n_heads
        # Scores can exceed float16's range.
        taps.declare(self._scores_site, attn, (n_heads,), torch.float32)
        taps.declare(self._pattern_site, attn, (n_heads,))
        if core.quantised_cache:
            taps.refuse(self._sites, "the kernel reads a quantised KV cache; boot with kv_cache_dtype='auto'")
        taps.tap(core.module, self._sites, self._recompute, self._write_back)
        self._kv_owner = core.kv_owner(taps.config)
        if self._kv_owner:
            taps.tap(self._kv_owner, self._sites, lambda step, inputs: inputs, self._borrow)

    def _borrow(self, step: Step, output: torch.Tensor, inputs: list[torch.Tensor]) -> None:
        """Keep the keys and values of the layer whose cache this one reads, as any edits left them."""
        if self._kv_owner not in step.scratch:
            step.scratch[self._kv_owner] = [x.clone() for x in inputs[1:3]]

    def _recompute(self, step: Step, inputs: list[torch.Tensor]) -> list[tuple[JobSlice, torch.Tensor, torch.Tensor]]:
        core = self._core
        rewrites = []
        q, k, v = core.split_heads([inputs[0], *step.scratch.get(self._kv_owner, inputs[1:3])])
        for whole in step.slices_wanting(self._sites):
            layout = KeyLayout.of(whole)
            keys, values = layout.by_column(self._layer, k, v)
            job_slice = whole.narrowed(self._sites)
            if job_slice is None:
                continue
            heads = [job_slice.rows.of(q), keys, values]
            if self._layer in scored_layers(whole):
                attended = self._visit_scores(step, job_slice, layout, heads)
            else:
                attended = self._knock_out(step, job_slice, layout, heads)
            if attended is not None:
                rewrites.append((job_slice, *attended))
        return rewrites

    def _knock_out(self, step: Step, job_slice: JobSlice, keys: KeyLayout, heads: list[torch.Tensor]) -> Attended:
        edits = cast(list[EditOp], job_slice.writes[self._scores_site])
        masks = Masks.of(job_slice, edits, step.tp, self._core.n_heads)
        return attend_masked(job_slice, keys, self._core, heads, masks)

    def _visit_scores(
        self, step: Step, job_slice: JobSlice, keys: KeyLayout, heads: list[torch.Tensor]
    ) -> Attended | None:
        """None if nothing wrote."""
        core = self._core
        q, k, v = heads
        layout = QueryLayout.of(job_slice, keys)
        is_fused = layout.is_fused(core) and layout.has_whole_prompts
        scores = layout.scores(core, q, k)
        own_scores = step.visit_shard(self._scores_site, scores, self._n_heads, job_slice)
        if is_fused and self._pattern_site not in job_slice.job.sites:
            if own_scores is scores:
                return None
            return layout.kernels(core).mix_edited(core, own_scores, scores, v, are_scores=True)
        pattern = layout.softmax(core, own_scores, own_scores is not scores).to(q.dtype)
        own_pattern = step.visit_shard(self._pattern_site, pattern, self._n_heads, job_slice)
        if own_scores is scores and own_pattern is pattern:
            return None
        if is_fused and own_scores is scores:
            return layout.kernels(core).mix_edited(core, own_pattern, pattern, v, are_scores=False)
        changed = step.changed_rows((own_scores, scores), (own_pattern, pattern))
        own_pattern = layout.without_padding(own_pattern)
        if layout.reads_later_steps(own_pattern):
            job_slice.job.fail(
                f"an edit makes {self._pattern_site} attend to later tokens, which run in a later step. "
                "Pass fewer prompts, or raise max_num_batched_tokens."
            )
        return changed, layout.mix(own_pattern, v)

    def _write_back(
        self, step: Step, output: torch.Tensor, rewrites: list[tuple[JobSlice, torch.Tensor, torch.Tensor]]
    ) -> None:
        heads = output.view(step.n_tokens, self._core.n_heads, -1)
        for job_slice, changed, z in rewrites or ():
            kernels = heads[job_slice.rows.index]
            heads[job_slice.rows.index] = torch.where(changed, z.to(heads.dtype), kernels)
