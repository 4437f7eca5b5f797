"""A model that says what a test wants."""

import torch


def saying(ids):
    def force(so_far, logits):
        logits[ids[len(so_far)]] = torch.inf
        return logits

    return {"max_new_tokens": len(ids), "logits_processors": [force]}
