"""Which lane a forward pass takes, and how the direct lane cuts it into pieces."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..protocol.model_info import DirectSupport, Limits
from ..protocol.ranks import RankPlan
from ..protocol.sites import has_key_axis
from ..protocol.spec import JobSpec

# Beyond this a request's cost is nothing beside its tokens', and the scheduler can cut the prompt itself.
_LONG_PROMPT = 1024
# The scheduler's cost is small for this many requests, or for requests that can each reuse this many tokens.
_FEW_PROMPTS = 64
_LONG_PREFIX = 128
# Beyond these a graph saves little: the device is busy either way, or the requests cost what launching kernels would.
_SMALL_TOKENS = 512
_SMALL_PROMPTS = 24


@dataclass(frozen=True)
class Lanes:
    """What the choice knows of an engine."""

    support: DirectSupport
    limits: Limits
    # The most tokens in a CUDA graph for prompts.
    graph_tokens: int
    # The fewest tokens that the prefix cache can serve; None where it is off.
    block_size: int | None
    is_pipeline: bool

    def takes_direct(self, spec: JobSpec, plan: RankPlan, blocking: bool, fits_in_lockstep: Callable[[], bool]) -> bool:
        """A batch that fits one step goes the same way whatever is written to it, so an idle hook changes no bit."""
        if spec.generation:
            return False
        n_tokens, lengths = sum(plan.prompt_lengths), plan.prompt_lengths
        fits_a_step = n_tokens <= self.limits.step_tokens and len(lengths) <= self.limits.step_prompts
        if need := _need(spec, plan.has_python_hooks() and not (fits_a_step and fits_in_lockstep())):
            if self.support.why_not:
                raise NotImplementedError(f"This model cannot run {need}: {self.support.why_not}.")
            return True
        if self.support.why_not:
            return False
        # An edit of a pattern may open later tokens, so it needs each prompt in one pass.
        if not fits_a_step and any(map(has_key_axis, plan.writes)) and max(lengths) <= self.limits.step_tokens:
            return True
        is_small = fits_a_step and n_tokens <= _SMALL_TOKENS and len(lengths) <= _SMALL_PROMPTS
        stays = (
            self.support.is_slower
            # The scheduler keeps every stage busy.
            or self.is_pipeline
            # A small call replays a graph, or leaves its prefixes for later calls at little cost.
            or (is_small and (n_tokens <= self.graph_tokens or max(lengths) > (self.block_size or n_tokens)))
            # Small calls that are under way together share steps.
            or (fits_a_step and not blocking and n_tokens <= self.limits.step_tokens // 4)
            or max(lengths) > min(_LONG_PROMPT, self.limits.step_tokens)
            or self._gains_from_prefixes(spec, plan)
        )
        return not stays

    def pieces(self, plan: RankPlan) -> list[range]:
        """Of about a step's tokens each, but for a job whose hooks see the whole batch."""
        n_prompts, budget = len(plan.prompt_lengths), self.limits.step_tokens
        if plan.has_python_hooks() or sum(plan.prompt_lengths) <= budget:
            return [range(n_prompts)]
        # Patterns lay out keys for the padding too.
        has_patterns = any(map(has_key_axis, plan.sites()))
        ends = np.cumsum([plan.width] * n_prompts if has_patterns else plan.prompt_lengths)
        pieces = [range(0)]
        while (first := pieces[-1].stop) < n_prompts:
            room = (ends[first - 1] if first else 0) + budget
            pieces.append(range(first, max(int(ends.searchsorted(room, side="right")), first + 1)))
        return pieces[1:]

    def _gains_from_prefixes(self, spec: JobSpec, plan: RankPlan) -> bool:
        if (size := self.block_size) is None or any(
            has_key_axis(site) for each in plan.captures for site in each.sites
        ):
            return False
        if max(plan.prompt_lengths) <= size:
            return False
        reusable = np.minimum(plan.first_captured(), np.array(plan.prompt_lengths) - 1) // size * size
        if not reusable.any():
            return False
        if len(reusable) <= _FEW_PROMPTS or reusable.mean() >= _LONG_PREFIX:
            return True
        return len({tuple(prompt[:size]) for prompt in spec.prompts}) <= len(reusable) // 2


def _need(spec: JobSpec, is_too_large: bool) -> str | None:
    """What the scheduler cannot do for this job."""
    needs = {
        "with gradients": spec.gradients,
        "from a later layer": spec.first_layer,
        "with position_ids": spec.position_ids,
        "a Python hook on a batch larger than one step": is_too_large,
    }
    return next((need for need, applies in needs.items() if applies), None)
