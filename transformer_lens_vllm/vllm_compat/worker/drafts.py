"""The runner's side of speculation: the draft head, and the sampler's verdict on each step's drafts."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from ..._utils.wrapping import wrap
from .runner import is_runner_v1
from .sampler import has_no_finite_top


class Judged(NamedTuple):
    """One request after one step."""

    # The position after its last row that counts.
    stop: int
    n_rejected: int


class Verdict:
    """What became of a step's requests. It is on its way from the device, ahead of the step's tokens."""

    def __init__(self, request_ids: list[str], ends: Int[Tensor, " request"], n_rejected: Int[Tensor, " request"]):
        """`ends` count the rejected rows too."""
        self._request_ids = list(request_ids)
        self._numbers = torch.stack([ends, n_rejected], dim=1).to("cpu", non_blocking=True)
        self._arrival = torch.cuda.current_stream().record_event() if ends.is_cuda else None
        self._judged: dict[str, Judged] | None = None

    def is_ready(self) -> bool:
        return self._arrival is None or self._arrival.query()

    def read(self) -> dict[str, Judged]:
        """This waits for the step."""
        if self._judged is None:
            if self._arrival is not None:
                self._arrival.synchronize()
            judged = [Judged(end - n_rejected, n_rejected) for end, n_rejected in self._numbers.tolist()]
            self._judged = dict(zip(self._request_ids, judged, strict=True))
        return self._judged


def separate_head(runner: Any) -> None:
    """Give a draft head its own copies of the modules that it shares with the model, so that no tap sees it run.

    The copies keep the same weights.
    """
    drafter = runner.drafter if is_runner_v1(runner) else runner.speculator
    head: nn.Module | None = getattr(drafter, "model", None)
    if head is None:
        return
    models_own = set(runner.get_model().modules())
    for parent in [module for module in head.modules() if module not in models_own]:
        if isinstance(parent, AttentionLayerBase):
            parent.is_draft_layer = True
        for name, child in parent.named_children():
            if child in models_own:
                setattr(parent, name, copy.copy(child))


def follow_verdicts(runner: Any, unusable: Callable[[], Tensor], tell: Callable[[Verdict], None]) -> None:
    """`unusable` flags the rows of logits that the plain sampler saw last.

    A request's tokens end with the first that came from such a row. The count of NaNs then says which that is, from 1.
    """
    if is_runner_v1(runner):
        _follow_v1(runner, unusable, tell)
    else:
        _follow_v2(runner, unusable, tell)


def match_drafts(
    tokens: Int[Tensor, " row"],
    inputs: Int[Tensor, " row"],
    is_unusable: Bool[Tensor, " row"],
    edges: Int[Tensor, " request_and_end"],
    width: int,
) -> tuple[Int[Tensor, "request width"], Int[Tensor, " request"], Int[Tensor, " request"]]:
    """Each row has sampled a token, which counts if all before it in its request were the next row's input.

    Returns each request's tokens, how many of them count, and that number again if the last is unusable, or else 0.
    """
    lasts = edges[1:, None] - 1
    rows = (edges[:-1, None] + torch.arange(width, device=edges.device)).minimum(lasts)
    goes_on = (tokens == inputs.roll(-1)) & ~is_unusable
    n_accepted = (goes_on[rows] & (rows < lasts)).cumprod(dim=1).sum(dim=1)
    n_sampled = (n_accepted + 1).int()
    return tokens[rows], n_sampled, n_sampled * is_unusable[edges[:-1] + n_accepted]


def _follow_v2(runner: Any, unusable: Callable[[], Tensor], tell: Callable[[Verdict], None]) -> None:
    width = runner.num_speculative_steps + 1
    # The sampler takes a large batch in chunks.
    flags: list[Tensor] = []

    def verify(
        logits: Tensor, draft_logits: Any, inputs: Tensor, positions: Tensor, edges: Tensor, *indices: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The noise goes by seed and position, so these are the tokens that would be sampled with no drafts.

        vLLM's own rule accepts as many, but a seed's tokens would depend on what was drafted.
        """
        requests, requests_on_host, requests_of_rows, places, ends, *_ = indices
        tokens, processed = runner.sampler.sample(
            logits, requests_of_rows, requests, requests_on_host, positions, inputs, places, ends, return_logprobs=True
        )
        sampled, n_sampled, own_flags = match_drafts(tokens, inputs, unusable(), edges, width)
        flags.append(own_flags)
        return processed, sampled, n_sampled

    def sample(original: Callable[..., Any], hidden: Tensor, batch: Any, *args: Any, **kwargs: Any) -> Any:
        flags.clear()
        output, n_sampled, n_rejected = original(hidden, batch, *args, **kwargs)
        if flags:
            output.num_nans = torch.cat(flags)
        tell(Verdict(batch.req_ids, batch.seq_lens[: batch.num_reqs], n_rejected))
        return output, n_sampled, n_rejected

    def prepare_inputs(original: Callable[..., Any], schedule: Any, *args: Any, **kwargs: Any) -> Any:
        """This runner has its drafts on the device, and is sent placeholders. The boot check sends real ones."""
        states = runner.req_states
        for request_id, drafts in schedule.scheduled_spec_decode_tokens.items():
            if drafts[0] > 0:
                states.draft_tokens[states.req_id_to_index[request_id], : len(drafts)] = torch.tensor(drafts)
        return original(schedule, *args, **kwargs)

    wrap(runner.rejection_sampler, "_verify", lambda _, *args: verify(*args))
    wrap(runner, "sample", sample)
    wrap(runner, "prepare_inputs", prepare_inputs)


def _follow_v1(runner: Any, unusable: Callable[[], Tensor], tell: Callable[[Verdict], None]) -> None:  # vllm<0.35
    draft_flags = torch.zeros(0, dtype=torch.bool)
    flags: list[int] = []

    def process(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        nonlocal draft_flags
        logits = original(*args, **kwargs)
        draft_flags = has_no_finite_top(logits)
        return logits

    def sample(original: Callable[..., Any], logits: Tensor, drafts: Any) -> Any:
        n_drafts = [0] * len(logits) if drafts is None else drafts.num_draft_tokens
        # Its sampler for drafts fails on `top_k` where there are none.
        output = original(logits, drafts if any(n_drafts) else None)
        tokens = output.sampled_token_ids
        last_flags = unusable().tolist()
        flags.clear()
        for row, own in enumerate(draft_flags[: sum(n_drafts)].split(n_drafts)):
            own_flags = [*own.tolist(), last_flags[row]][: int((tokens[row] >= 0).sum())]
            flags.append(own_flags.index(True) + 1 if True in own_flags else 0)
            if flags[-1]:
                tokens[row, flags[-1] :] = -1
        n_rejected = torch.tensor(n_drafts) + 1 - (tokens >= 0).sum(dim=1)
        tell(Verdict(runner.input_batch.req_ids, runner.seq_lens[: len(tokens)], n_rejected))
        return output

    def bookkeep(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        _, *others = original(*args, **kwargs)
        return dict(zip(runner.input_batch.req_ids, flags, strict=True)), *others

    wrap(runner.rejection_sampler, "apply_logits_processors", process)
    wrap(runner, "_sample", sample)
    wrap(runner, "_bookkeeping_sync", bookkeep)
