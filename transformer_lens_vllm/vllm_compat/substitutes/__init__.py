"""What the direct lane runs in place of vLLM's layers: no KV cache, and a backward."""
