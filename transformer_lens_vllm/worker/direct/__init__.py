"""The direct lane: the loaded modules, called on whole prompts with no requests, no KV cache and no sampler."""
