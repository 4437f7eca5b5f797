"""The server's reaches into vLLM's private parts."""
