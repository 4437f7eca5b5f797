"""A rank's side: vLLM's worker, runner, layers and collectives."""
