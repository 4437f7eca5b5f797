"""The client side of vLLM: boot, the boot check, and running jobs."""
