"""Weights in TransformerLens' layout, and the modules that show them."""
