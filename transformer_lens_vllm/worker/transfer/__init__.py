"""Getting captured rows, and calls to Python hooks, from a rank to the client."""
