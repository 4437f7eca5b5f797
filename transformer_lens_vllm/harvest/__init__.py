"""Activations of a whole corpus: streamed, written to disk, and read back."""
