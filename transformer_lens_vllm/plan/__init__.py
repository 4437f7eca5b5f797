"""What the client and the workers both know: plans, hook names, overlays and the wire. Never imports vLLM."""
