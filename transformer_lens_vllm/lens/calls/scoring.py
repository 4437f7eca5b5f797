"""How likely given tokens are: `bridge.loss_fn`, and `bridge.score`, which is a forward pass with its own output."""

from itertools import chain
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.utilities import lm_cross_entropy_loss

from ...protocol.backend import JobResult
from ...protocol.ops import EditOp, Positions
from ...protocol.sites import LOGITS, has_key_axis
from ...protocol.spec import Capture, Targets
from ...protocol.tokens import Padding
from ..adapters import Lora
from ..context import BridgeContext
from ..hooks.registry import HookList
from ..jobs.extent import Extent, ScoreMask
from ..text.completions import refuse_padding, untrimmed, with_completions
from ..text.prompts import Prompts, TemplateKwargs
from .passes import ForwardPass

Scores = Float[Tensor, "batch completion_pos"]


def next_token_loss(
    logits: Float[Tensor, "batch pos d_vocab"], tokens: Int[Tensor, "batch pos"], mask: Tensor | None, per_token: bool
) -> Float[Tensor, "..."]:
    score_mask = ScoreMask.of(mask)
    if score_mask is not None:
        mask = score_mask.scored(tokens)
    if mask is not None:
        mask = mask.to(logits.device)
    return lm_cross_entropy_loss(logits, tokens.to(logits.device), mask, per_token)


def score_completions(
    context: BridgeContext,
    prompts: Prompts,
    completions: Prompts,
    *,
    prepend_bos: bool | None,
    attention_mask: Int[Tensor, "batch pos"] | None,
    chat_template_kwargs: TemplateKwargs,
    fwd_hooks: HookList,
    lora: Lora,
    return_tokens: bool,
) -> Scores | tuple[Scores, list[list[int]]]:
    heads = context.text.batch(
        prompts, prepend_bos, None, attention_mask, chat_template_kwargs=chat_template_kwargs, continues=True
    )
    if heads.gapped_mask is not None:
        raise ValueError("Here attention_mask may hide only padding. Remove other tokens from the prompt.")
    if attention_mask is None:
        refuse_padding(context.text, heads)
    if heads.kind == "chat":
        heads = untrimmed(context.text, heads, prompts, chat_template_kwargs)
    batch = with_completions(context.text, heads, completions, context.cfg.d_vocab, context.cfg.n_ctx)
    scoring = ScoringPass.of(context, batch, Extent(), None, fwd_hooks, lora=lora)
    scores = scoring.call().run()
    return (scores, scoring.completions) if return_tokens else scores


class ScoringPass(ForwardPass):
    """A pass over rows that each hold a prompt and its completion."""

    def __init__(self, *args: Any, lora: Lora = None) -> None:
        super().__init__(*args, return_type=None, lora=lora)
        if self._has_logit_hooks():
            raise ValueError(
                f"A hook on {LOGITS} needs all logits, which `score` never holds. Remove it, or use `forward`."
            )
        batch = self._batch
        self.completions = [row[start:] for row, start in zip(batch.rows, batch.prompt_lengths, strict=True)]

    def fill_builder(self) -> None:
        super().fill_builder()
        # Which rows may share a position depends on the writes, and no built-in edit depends on the logits.
        if any(self.completions):
            self._output_number = self.builder.add_output(self._capture(self._treatments()))

    def _treatments(self) -> list[Any]:
        """A key for each row. Rows with equal keys have the same prompt, adapter and edits."""
        batch = self._batch
        writes = self.builder.writes
        # A callback may treat equal prompts differently, and a gradient must reach each row's own activations.
        if writes.callbacks or self.builder.needs_gradients() or any(map(has_key_axis, writes.at)):
            return list(range(len(batch)))
        edits: list[list[object]] = [[] for _ in batch.rows]
        for number, write in enumerate(chain.from_iterable(writes.at.values())):
            if isinstance(write, EditOp) and (write.prompts is not None or write.by_prompt):
                for row in write.prompts or range(len(batch)):
                    edits[row].append((number, row * write.by_prompt))
        keys = []
        for row, start in enumerate(batch.prompt_lengths):
            prompt = tuple(batch.rows[row][:start])
            keys.append((prompt, self.builder.loras.get(row), *edits[row]))
        return keys

    def _capture(self, keys: list[Any]) -> Capture:
        """Rows with equal keys share the prompt's last position, so that the prefix cache may serve it too."""
        positions = []
        targets = Targets([], [])
        n_rows = 0
        last_of_prompt: dict[Any, int] = {}
        for key, start, completion in zip(keys, self._batch.prompt_lengths, self.completions, strict=True):
            first = start
            stop = start + len(completion) - 1
            if completion:
                if key not in last_of_prompt:
                    last_of_prompt[key] = n_rows
                    first = start - 1
                    n_rows += 1
                targets.rows.append(last_of_prompt[key])
                targets.rows.extend(range(n_rows, n_rows + stop - start))
                targets.tokens.extend(completion)
                n_rows += stop - start
            positions.append(Positions.of(range(first, stop)))
        return Capture([LOGITS], positions, None, self._context.info.device, reduction="log_probs", targets=targets)

    def _finish_output(self, result: JobResult) -> tuple[Tensor, None]:
        real = Padding.on_side(list(map(len, self.completions)), "right").mask().to(self._context.device())
        scores = torch.zeros_like(real, dtype=torch.float32)
        if self._output_number is not None:
            scores = scores.masked_scatter(real, result.captures[self._output_number][LOGITS].to(scores.device))
        return scores, None
