"""Checks of pooled generations, for any engine."""

import torch

from transformer_lens_vllm import readouts

from . import assert_close, random_prompts, random_vector

PRE, POST = "blocks.1.hook_resid_pre", "blocks.3.hook_resid_post"
POOLS = {"mean": lambda x: x.float().mean(dim=0), "max": lambda x: x.amax(dim=0), "last": lambda x: x[-1]}
WEIGHT = random_vector(128, 3, seed=5)
# So many that replies end at all lengths.
STOP_TOKENS = list(range(1, 320, 24))


def assert_replies_pool(bridge, oracle, pool, lengths=(5, 9, 2, 30, 7, 4), n_new=40, names=(PRE, POST), **options):
    """Against a second pass over each whole sequence. Returns the lengths of the replies."""
    prompts = random_prompts(*lengths)
    options = {"eos_token_id": STOP_TOKENS, "positions": slice(-2, None), "seed": 0, "verbose": False} | options
    probe = {"probe": readouts.Linear(POST, WEIGHT)}
    tokens, cache = bridge.generate(
        prompts, n_new, return_cache=True, names_filter=list(names), readouts=probe, pool=pool, **options
    )
    n_generated = (cache.attention_mask.sum(dim=1) - 2).tolist()
    for row, (length, n_own) in enumerate(zip(lengths, n_generated, strict=True)):
        own = tokens[row, max(lengths) - length :][: length + n_own].cpu()
        if "stop_when" not in options:
            ends = [place + 1 for place, token in enumerate(own[length:].tolist()) if token in STOP_TOKENS]
            assert n_own == min(ends, default=n_new)
        with torch.no_grad():
            expected = dict(oracle.run_with_cache(own[None], names_filter=[*names, POST], device="cpu")[1])
        expected["probe"] = expected[POST] @ WEIGHT
        for name in (*names, "probe"):
            assert_close(cache[name][row], POOLS[pool](expected[name][0, length - 2 :]), what=f"{name} of row {row}")
    return n_generated
