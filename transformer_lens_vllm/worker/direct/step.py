"""One pass of the direct lane, and the substitutes that it runs for kernels that need a KV cache or lack a backward."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

from torch import Tensor, inference_mode, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from ..._utils.wrapping import replaced, wrap
from ...protocol.model_info import DirectSupport
from ...protocol.ops import CallbackOp
from ...protocol.ranks import PAUSED_ANSWER
from ...transport.model_autograd import ModelAutograd
from ..job_slice import JobSlice
from ..rows import Grids
from ..step import AskUser, Step
from ..taps.registry import TapRegistry, writable
from ..tensor_parallel import TensorParallel
from .kernel_watch import KernelWatch

# A hook's answer with no graph (None if it had the values of its rows), and whether it had a graph.
_Answer = tuple[Tensor | None, bool] | None
# (step, the original method, its arguments) -> its result.
Substitute = Callable[..., Any]


class EarlyExit(Exception):
    """The pass has reached a block that its job does not need."""


class DirectStep(Step):
    """Whole prompts of one job, packed end to end. It holds no tensor that has a graph once its pass is over."""

    # The stream that enters this block is taken from an earlier pass.
    resumes_at = 0

    def __init__(
        self,
        job_slice: JobSlice,
        tp: TensorParallel,
        ask_user: AskUser,
        resume: Callable[["DirectStep"], AbstractContextManager[None]],
    ) -> None:
        """`resume` makes this the rank's step again, in a backward pass."""
        super().__init__([job_slice], {"": job_slice.n_tokens}, tp, ask_user)
        plan = job_slice.job.plan
        self.gradients = plan.spec.gradients
        self.first_layer = plan.spec.first_layer
        self.spans = job_slice.tokens.spans
        self.loras = [plan.lora_ids[prompt] for prompt in self.spans.prompts.tolist()]
        self.memo = job_slice.memo
        self.recomputes = False
        # Where the hooks are in another process.
        self.autograd: ModelAutograd | None = None
        self.watch = KernelWatch() if plan.watches_kernels else None
        # For a job that has callbacks which pause. It returns once their answer has come.
        self.pause: Callable[[], None] | None = None
        self._changes: list[tuple[Callable[[], AbstractContextManager[Any]], ExitStack]] = []
        self._graph_from = plan.graph_from
        self._memo_without_graph: dict[object, Any] = {}
        self._resume = resume
        # Those of the block that is running, if it may run again.
        self._answers: list[_Answer] | None = None
        self._is_repeating = False

    @property
    def grids(self) -> Grids:
        if Grids not in self.memo:
            self.memo[Grids] = Grids(self.spans.lengths, self.slices[0].job.device)
        return self.memo[Grids]

    def with_blocks(self, blocks: dict[int, nn.Module]) -> AbstractContextManager[None]:
        """Around the model's forward pass, for a step that treats some blocks, by their layers, in its own way."""
        return nullcontext()

    def trusted(self) -> AbstractContextManager[None]:
        return self.watch.paused() if self.watch else nullcontext()

    @contextmanager
    def changing(self, change: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
        """Enter a context that alters what other steps use too. It is left for as long as this pass pauses."""
        with ExitStack() as entered:
            entered.enter_context(change())
            self._changes.append((change, entered))
            try:
                yield
            finally:
                self._changes.pop()

    def guarded(self, sites: frozenset[str], work: Callable[..., Any], *args: Any) -> Any:
        """No other job shares this pass, so an error ends it."""
        with self.trusted():
            return work(self, *args)

    def exit_early(self) -> NoReturn:
        raise EarlyExit

    def run_block(self, layer: int, block: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if layer < self._graph_from:
            with self._without_graph():
                output = block(*args, **kwargs)
            # Autograd cannot keep what was made in inference mode.
            return writable(output)
        if not self.recomputes:
            return block(*args, **kwargs)
        recorded: list[list[_Answer]] = []

        def run(*args: Any, **kwargs: Any) -> Any:
            # A hook is asked once. Its derivative is in the first run's graph, and the second only refills that.
            with self._resume(self) if recorded else nullcontext():
                self._is_repeating = bool(recorded)
                self._answers = recorded[0].copy() if recorded else []
                recorded.append(self._answers)
                try:
                    return block(*args, **kwargs)
                finally:
                    self._is_repeating = False
                    self._answers = None

        return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)

    @contextmanager
    def _without_graph(self) -> Iterator[None]:
        """As a pass with no gradients runs, with vLLM's own kernels."""
        with (
            inference_mode(),
            replaced(self, "gradients", False),
            replaced(self, "memo", self._memo_without_graph),
            replaced(self.slices[0], "memo", self._memo_without_graph),
        ):
            yield

    def call_back(self, job_slice: JobSlice, callback: CallbackOp, rows: Tensor) -> Tensor | None:
        if self._answers is None:
            return self._answer(job_slice, callback, rows)
        if self._is_repeating:
            return _repeated(self._answers.pop(0), rows)
        # In an async call the hook runs on this thread, and what it saves is no part of the block.
        with saved_tensors_hooks(Tensor.detach, lambda x: x):
            answer = self._answer(job_slice, callback, rows)
        if answer is None:
            self._answers.append(None)
        else:
            # A copy, since the user may write to the hook's result before the backward pass.
            kept = None if callback.keeps_values else answer.detach().clone()
            self._answers.append((kept, answer.requires_grad))
        return answer

    def _answer(self, job_slice: JobSlice, callback: CallbackOp, rows: Tensor) -> Tensor | None:
        if self.autograd is None or not rows.is_floating_point():
            return self._ask_or_pause(job_slice, callback, rows)
        answer = self._ask_or_pause(job_slice, callback, rows.detach())
        assert answer is not None
        return self.autograd.cut(rows, answer)

    def _ask_or_pause(self, job_slice: JobSlice, callback: CallbackOp, rows: Tensor) -> Tensor | None:
        answer = super().call_back(job_slice, callback, rows)
        if self.pause is None or callback.callback not in job_slice.job.plan.pausing:
            return answer
        for _, entered in reversed(self._changes):
            entered.close()
        self.pause()
        for change, entered in self._changes:
            entered.enter_context(change())
        return self.tp.ask_once(rows, partial(self._ask, job_slice, PAUSED_ANSWER, rows.new_empty(0)))

    def _capture(self, job_slice: JobSlice, site: str, x: Tensor, in_step: bool) -> None:
        if self.watch:
            self.watch.note_site(site, x)
        if not self._is_repeating:
            super()._capture(job_slice, site, x, in_step)


def _repeated(recorded: _Answer, rows: Tensor) -> Tensor | None:
    if recorded is None:
        return None
    answer, required_grad = recorded
    if answer is None:
        answer = rows.clone()
    return answer.detach().requires_grad_(required_grad)


class Substitutes:
    """Installs substitutes, before the taps so that those enclose them, and notes what this model cannot do."""

    def __init__(self, taps: TapRegistry) -> None:
        self.config = taps.config
        self.support = DirectSupport()
        self._taps = taps

    def always(self, owner: object, method: str, substitute: Substitute) -> None:
        """In every direct pass."""
        taps = self._taps

        def choose(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if isinstance(taps.step, DirectStep):
                return substitute(taps.step, original, *args, **kwargs)
            return original(*args, **kwargs)

        wrap(owner, method, choose)

    def for_gradients(self, owner: object, method: str, substitute: Substitute) -> None:
        """In direct passes with gradients."""
        taps = self._taps

        def choose(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if taps.step.gradients:
                return substitute(taps.step, original, *args, **kwargs)
            return original(*args, **kwargs)

        wrap(owner, method, choose)

    def refuse(self, reason: str) -> None:
        self.support.why_not = self.support.why_not or reason

    def refuse_gradients(self, reason: str) -> None:
        self.support.why_no_gradients = self.support.why_no_gradients or reason

    def prefer_scheduler(self) -> None:
        """A substitute is slower than its kernel, so only calls that need the direct lane should take it."""
        self.support.is_slower = True
