"""Rotated queries and keys, and the scores and patterns that attention kernels never form."""

import torch
from jaxtyping import Float
from torch import Tensor

from ...protocol.sites import block_site
from ..internals.modules import AttentionCore
from ..job_slice import JobSlice, Span
from ..layout import NamedModule
from ..rows import changed_rows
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

    taps.tap(core.module, sites, before=visit_rotated)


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
        if owner := core.kv_owner(taps.config):
            taps.tap(owner, self._sites, lambda step, inputs: inputs, self._borrow)

    def _borrow(self, step: Step, output: torch.Tensor, inputs: list[torch.Tensor]) -> None:
        """Keep the keys and values of the layer whose cache this one reads, as any edits left them."""
        step.scratch[self] = [x.clone() for x in inputs[1:3]]

    def _recompute(self, step: Step, inputs: list[torch.Tensor]) -> list[tuple[JobSlice, torch.Tensor, torch.Tensor]]:
        rewrites = []
        heads = self._core.split_heads([inputs[0], *step.scratch.pop(self, inputs[1:3])])
        for whole in step.slices_wanting(self._sites):
            k, v = map(whole.rows.copy_from, heads[1:])
            memories = {span.prompt: self._remember(whole, span, k, v) for span in whole.spans}
            job_slice = whole.narrowed(self._sites)
            if not job_slice.n_tokens:
                continue
            q, plan = job_slice.rows.copy_from(heads[0]), job_slice.job.plan
            masked = torch.finfo(torch.float32).min if plan.finite_mask else -torch.inf
            scores = q.new_full((*q.shape[:2], plan.width), masked, dtype=torch.float32)
            for span in job_slice.spans:
                keys = memories[span.prompt][0][: span.start + span.length]
                _own(scores, job_slice, span, len(keys)).copy_(self._score(q[_tokens(span)], keys, masked))
            own_scores = step.visit_shard(self._scores_site, scores, self._n_heads, job_slice)

            pattern = torch.zeros_like(scores, dtype=q.dtype)
            for span in job_slice.spans:
                n_keys = max(span.start + span.length, plan.prompt_lengths[span.prompt])
                _own(pattern, job_slice, span, n_keys).copy_(self._softmax(_own(own_scores, job_slice, span, n_keys)))
            own_pattern = step.visit_shard(self._pattern_site, pattern, self._n_heads, job_slice)

            if own_scores is not scores or own_pattern is not pattern:
                z = [self._mix(job_slice, span, own_pattern, memories[span.prompt][1]) for span in job_slice.spans]
                changed = changed_rows(own_scores, scores) | changed_rows(own_pattern, pattern)
                rewrites.append((job_slice, changed, torch.cat(z)))
        return rewrites

    def _write_back(
        self, step: Step, output: torch.Tensor, rewrites: list[tuple[JobSlice, torch.Tensor, torch.Tensor]]
    ) -> None:
        heads = output.view(step.n_tokens, self._core.n_heads, -1)
        for job_slice, changed, z in rewrites or ():
            kernels = heads[job_slice.rows.index]
            heads[job_slice.rows.index] = torch.where(changed, z.to(heads.dtype), kernels)

    def _remember(
        self, job_slice: JobSlice, span: Span, k: torch.Tensor, v: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The prompt's keys and values up to the end of this span."""
        history = job_slice.job.history.setdefault(span.prompt, {})
        keys, values = k[_tokens(span)], v[_tokens(span)]
        if span.start:
            old_keys, old_values = history[self._layer]
            keys, values = torch.cat([old_keys[: span.start], keys]), torch.cat([old_values[: span.start], values])
        history[self._layer] = keys, values
        return keys, values

    def _score(self, queries: torch.Tensor, keys: torch.Tensor, masked: float) -> torch.Tensor:
        core = self._core
        scores = torch.einsum("qhd,khd->qhk", queries.float(), _per_query_head(keys, queries)) * core.scale
        if core.soft_cap:
            scores = core.soft_cap * torch.tanh(scores / core.soft_cap)
        positions = torch.arange(len(keys), device=keys.device)
        if core.alibi_slopes is not None:
            scores += core.alibi_slopes.to(scores)[:, None] * positions
        distance = positions[-len(queries) :, None, None] - positions
        return scores.masked_fill_((distance < 0) | (distance >= (core.window or len(keys))), masked)

    def _softmax(self, scores: torch.Tensor) -> torch.Tensor:
        n_keys = scores.shape[-1]
        if self._core.sinks is not None:
            scores = torch.cat([scores, self._core.sinks.to(scores)[:, None].expand(len(scores), -1, 1)], dim=-1)
        # A row that a hook masked whole attends to nothing.
        return scores.softmax(dim=-1)[..., :n_keys].masked_fill(scores.isneginf().all(dim=-1, keepdim=True), 0)

    def _mix(self, job_slice: JobSlice, span: Span, pattern: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        prompt_length = job_slice.job.plan.prompt_lengths[span.prompt]
        if len(values) < prompt_length and _own(pattern, job_slice, span, prompt_length)[..., len(values) :].any():
            job_slice.job.fail(
                f"an edit makes {self._pattern_site} attend to later tokens, which run in a later step. "
                "Pass fewer prompts, or raise max_num_batched_tokens."
            )
        return mix_values(_own(pattern, job_slice, span, len(values)), values)


def mix_values(
    pattern: Float[Tensor, "query head key"], values: Float[Tensor, "key kv_head d_head"]
) -> Float[Tensor, "query head d_head"]:
    return torch.einsum("qhk,khd->qhd", pattern.float(), _per_query_head(values, pattern))


def _per_query_head(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return x.float().repeat_interleave(like.shape[1] // x.shape[1], dim=1)


def _tokens(span: Span) -> slice:
    return slice(span.offset, span.offset + span.length)


def _own(rows: torch.Tensor, job_slice: JobSlice, span: Span, n_keys: int) -> torch.Tensor:
    column = job_slice.job.plan.columns[span.prompt]
    return rows[_tokens(span), :, column : column + n_keys]
