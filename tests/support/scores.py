"""Scores by the log-softmax of TransformerLens' logits."""

import torch

from . import random_vector

MID = "blocks.1.hook_resid_pre"
V = random_vector(128)


def expected_scores(oracle, prompts, completions, hooks_of=lambda row: []):
    scores = torch.zeros(len(prompts), max(map(len, completions)))
    for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        all_logits = oracle.run_with_hooks(torch.tensor([prompt + completion]), fwd_hooks=hooks_of(row))[0]
        predicting = all_logits[len(prompt) - 1 : -1].log_softmax(dim=-1)
        scores[row, : len(completion)] = predicting[range(len(completion)), completion]
    return scores
