"""`tl-vllm serve`: one bridge behind HTTP, for many users at once."""
