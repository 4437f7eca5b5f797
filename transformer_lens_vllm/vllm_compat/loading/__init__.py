"""Building a model with vLLM's loader, and checking that the checkpoint fills it."""
