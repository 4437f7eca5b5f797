"""Sampling where a prompt's prefill takes several steps."""

import torch

from transformer_lens_vllm import VLLMBridge

from ..support import random_tokens
from ..support.generation import TIGHT


def test_a_default_generate_takes_more_prompts_than_one_step_holds(llama):
    assert llama.generate(random_tokens(40, 500), stop_at_eos=False).shape == (40, 510)


def test_seeded_samples_do_not_depend_on_splits_or_preemptions(llama, tiny):
    prompts = [random_tokens(length, seed=length).tolist() for length in (30, 29, 31, 5)]
    options = {"max_new_tokens": 60, "seed": 3, "stop_at_eos": False, "top_k": 50}
    with VLLMBridge.from_pretrained(tiny("llama"), **TIGHT) as split:
        assert torch.equal(split.generate(prompts, **options), llama.generate(prompts, **options))
        assert split.step_counts.recomputed_tokens > 0
