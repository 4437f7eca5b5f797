"""A user's logits processors and stopping criteria, as the callbacks that a backend takes."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ...protocol.backend import StopCallback
from ..text.codec import Batch

LogitsProcessor = Callable[[list[int], torch.Tensor], torch.Tensor]
LogitsProcessors = Sequence[LogitsProcessor] | Sequence[Sequence[LogitsProcessor] | None] | None
# (ids, scores) -> one flag, or one for each row.
StoppingCriterion = Callable[..., Any]
StoppingCriteria = StoppingCriterion | Sequence[StoppingCriterion] | None


def processors_by_row(
    given: LogitsProcessors, batch: Batch, tokenizer: PreTrainedTokenizerBase | None
) -> list[list[LogitsProcessor]]:
    """Copies, so that what one remembers of its row stays apart from the others'. The tokenizer is too slow to copy."""
    entries: list[Any] = [given] if callable(given) else list(given or ())
    if all(map(callable, entries)):
        entries = [entries] * batch.n_prompts
    if len(entries) != batch.n_prompts or not all(
        each is None or (isinstance(each, list | tuple) and all(map(callable, each))) for each in entries
    ):
        raise ValueError(
            "logits_processors is a list of functions, or one such list (or None) for each of "
            f"{batch.n_prompts} prompts."
        )
    try:
        return [
            copy.deepcopy(list(each), {id(tokenizer): tokenizer}) if each else []
            for each in entries
            for _ in range(batch.n_samples)
        ]
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"Each prompt gets its own copy of a logits processor, and this one cannot be copied ({error}). "
            "Wrap it in a function, which all prompts then share."
        ) from None


def run_processors(processors: list[LogitsProcessor], tokens: list[int], logits: torch.Tensor) -> torch.Tensor:
    for processor in processors:
        result = processor(list(tokens), logits)
        if not isinstance(result, torch.Tensor) or result.shape != logits.shape:
            raise ValueError(f"{processor!r} must return logits of shape {tuple(logits.shape)}.")
        logits = result.detach()
    return logits


def stop_callback(given: StoppingCriteria, prompts: Int[Tensor, "batch pos"], filler: int) -> StopCallback | None:
    """The criteria see the padded batch so far, as in TransformerLens. `filler` follows a row's end."""
    criteria = [given] if callable(given) else list(given or ())
    ids = prompts
    if not all(map(callable, criteria)):
        raise TypeError(f"stopping_criteria is a function of (ids, scores) or a list of them, not {given!r}.")

    def judge(tokens: list[int | None], scores: torch.Tensor) -> list[bool]:
        nonlocal ids
        column = torch.tensor([[filler if token is None else token] for token in tokens], device=scores.device)
        ids = torch.cat([ids.to(scores.device), column], dim=1)
        by_criterion = [_flags(criterion(ids.clone(), scores), len(ids)) for criterion in criteria]
        return [any(of_row) for of_row in zip(*by_criterion, strict=True)]

    return judge if criteria else None


def _flags(answer: Any, n_rows: int) -> list[bool]:
    flags = torch.as_tensor(False if answer is None else answer).bool()
    if flags.numel() != 1 and flags.shape != (n_rows,):
        raise ValueError(
            f"A stopping criterion returned shape {tuple(flags.shape)}. Return one flag, or {n_rows}: one a row."
        )
    return flags.flatten().expand(n_rows).tolist()
