"""TransformerLens' side: tokens, hooks, caches and weights, turned into jobs and back."""
