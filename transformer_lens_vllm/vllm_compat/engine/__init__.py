"""The engine's side: vLLM's core, scheduler, sampler and globals."""
