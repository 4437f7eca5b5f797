"""The local backend: vLLM's engine in this process."""

from .boot.requirements import import_vllm

# Before any module here can import it carelessly.
import_vllm()
