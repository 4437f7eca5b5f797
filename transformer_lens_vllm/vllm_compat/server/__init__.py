"""The server's side: the parts of vLLM's API server that we serve."""
