"""Helpers that know nothing of models: argument checks, hints, host memory, wrapping."""
