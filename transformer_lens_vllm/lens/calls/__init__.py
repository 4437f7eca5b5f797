"""Forward passes: from the arguments of `forward`, `run_with_cache` and `score` to what the user gets."""
