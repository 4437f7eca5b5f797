"""The backend of `VLLMBridge.connect`, which runs jobs on a `tl-vllm serve`. It needs no vLLM."""
