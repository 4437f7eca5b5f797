"""The models: published sizes, with random weights."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MAX_MODEL_LEN = 1024


@dataclass(frozen=True)
class Shape:
    """A model's sizes. It is a Llama unless `family` says otherwise."""

    n_layers: int
    d_model: int
    d_mlp: int
    n_heads: int
    # Room for two full steps. With None, the engine keeps all its default settings.
    kv_cache_bytes: int | None = None
    d_vocab: int = 128256
    dtype: str = "bfloat16"
    # Further keys of its config.
    family: dict[str, Any] = field(default_factory=dict)

    def engine_options(self) -> dict[str, Any]:
        """For every contender that runs vLLM. The low share only lets several engines start on one card."""
        limits = {
            "max_model_len": MAX_MODEL_LEN,
            "kv_cache_memory_bytes": self.kv_cache_bytes,
            "gpu_memory_utilization": 0.05,
        }
        return {"load_format": "dummy", "dtype": self.dtype, **(limits if self.kv_cache_bytes else {})}

    def family_settings(self) -> dict[str, Any]:
        llama = {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "intermediate_size": self.d_mlp,
            "num_key_value_heads": self.n_heads // 4,
            "max_position_embeddings": 8192,
        }
        return llama | self.family

    def save(self, folder: Path) -> None:
        """A config and a tokenizer. Weights are random, and never touch the disk."""
        from tokenizers import Tokenizer, models, pre_tokenizers
        from transformers import AutoConfig, PreTrainedTokenizerFast

        AutoConfig.for_model(
            **self.family_settings(),
            vocab_size=self.d_vocab,
            hidden_size=self.d_model,
            num_hidden_layers=self.n_layers,
            num_attention_heads=self.n_heads,
            bos_token_id=0,
            eos_token_id=0,
            dtype=self.dtype,
        ).save_pretrained(folder)
        words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(self.d_vocab)}, unk_token="w1"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        special = {"bos_token": "w0", "eos_token": "w0", "pad_token": "w0"}
        PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)


class GPT2Shape(Shape):
    """A GPT-2's sizes."""

    def family_settings(self) -> dict[str, Any]:
        return {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_inner": self.d_mlp}


def _family(model_type: str, architecture: str, n_kv_heads: int, d_head: int, **settings: Any) -> dict[str, Any]:
    heads = {"num_key_value_heads": n_kv_heads, "head_dim": d_head}
    return {"model_type": model_type, "architectures": [architecture], **heads, **settings}


_GEMMA2 = _family("gemma2", "Gemma2ForCausalLM", 4, 256, hidden_act="gelu_pytorch_tanh")
_GEMMA3 = _family("gemma3_text", "Gemma3ForCausalLM", 4, 256, sliding_window=1024)
_QWEN3_MOE = _family(
    "qwen3_moe", "Qwen3MoeForCausalLM", 4, 128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768
)
_QWEN2 = _family("qwen2", "Qwen2ForCausalLM", 4, 128)
_QWEN3_5 = _family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    4,
    256,
    linear_num_key_heads=16,
    linear_num_value_heads=32,
    max_position_embeddings=262144,
    tie_word_embeddings=True,
)
SHAPES = {
    # Llama-3.1-8B's and Llama-3.2-1B's.
    "8b": Shape(32, 4096, 14336, 32, 5 * 2**30),
    "1b": Shape(16, 2048, 8192, 32, 3 * 2**29),
    "qwen2.5-7b": Shape(28, 3584, 18944, 28, 5 * 2**29, 152064, family=_QWEN2),
    "qwen3.5-4b": Shape(32, 2560, 9216, 16, 2**33, 248320, family=_QWEN3_5),
    "gemma2-2b": Shape(26, 2304, 9216, 8, 9 * 2**29, 256000, family=_GEMMA2),
    "gemma3-4b": Shape(34, 2560, 10240, 8, 6 * 2**30, 262208, family=_GEMMA3),
    # Qwen3-30B-A3B's, at a quarter of its depth.
    "qwen3-moe": Shape(12, 2048, 6144, 32, 3 * 2**29, 151936, family=_QWEN3_MOE),
    "gpt2": GPT2Shape(12, 768, 3072, 12, 2**31, 50257),
    # It only shows that the benchmark runs.
    "tiny": Shape(2, 128, 256, 4, 2**27),
}
