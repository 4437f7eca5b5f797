"""What stock vLLM knows and runs, for the census."""

from vllm import LLM, SamplingParams
from vllm.model_executor.models import registry

# Slow imports that vLLM leaves until it boots.
MODULES_OF_A_BOOT = ("vllm.v1.worker.gpu_worker", "vllm.model_executor.models.transformers.causal")


def listed_architectures() -> set[str]:
    return set(registry._VLLM_MODELS)


def generate_with_stock(checkpoint: str, n_ctx: int) -> None:
    """Raises if it cannot. The process should end afterwards."""
    model = LLM(
        checkpoint,
        skip_tokenizer_init=True,
        enforce_eager=True,
        dtype="bfloat16",
        max_model_len=n_ctx,
        max_num_seqs=4,
        enable_prefix_caching=False,
        gpu_memory_utilization=0.01,
        kv_cache_memory_bytes=2**29,
    )
    params = SamplingParams(max_tokens=2, temperature=0, detokenize=False)
    model.generate({"prompt_token_ids": list(range(64, 76))}, params, use_tqdm=False)
