"""The models: published sizes, with random weights."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

GIB = 2**30
MAX_MODEL_LEN = 1024
# For `kernel_config`. Model Runner V1 would spend minutes compiling samplers that greedy decoding never uses.
NO_WARM_UP = {"enable_jit_warmup": False}
IMAGE_TEXT = "<|vision_start|><|image_pad|><|vision_end|>"
PATCH_PIXELS = 16


@dataclass(frozen=True)
class Shape:
    """A Llama's sizes, unless `config` names another family."""

    title: str
    n_layers: int
    d_model: int
    d_mlp: int
    n_heads: int
    d_vocab: int = 128256
    dtype: str = "bfloat16"
    # Further keys of its config.
    config: dict[str, Any] = field(default_factory=dict, hash=False)
    # With None, an engine keeps its default limits.
    kv_cache_bytes: int | None = None
    # Further options of vLLM's.
    options: dict[str, Any] = field(default_factory=dict, hash=False)

    def engine_options(self) -> dict[str, Any]:
        """For every contender that runs vLLM."""
        options = {"load_format": "dummy", "dtype": self.dtype, **self.options}
        if self.kv_cache_bytes is None:
            return options
        # The low share only lets several engines start on one card.
        limits = {"max_model_len": MAX_MODEL_LEN, "gpu_memory_utilization": 0.05}
        return options | limits | {"kv_cache_memory_bytes": self.kv_cache_bytes}

    def tiny(self) -> Self:
        """The same family, small enough to try the benchmark on a CPU."""
        return replace(self, n_layers=2, d_model=128, d_mlp=256, n_heads=4, d_vocab=512, kv_cache_bytes=GIB // 8)

    def sizes(self) -> dict[str, Any]:
        return {
            "vocab_size": self.d_vocab,
            "hidden_size": self.d_model,
            "intermediate_size": self.d_mlp,
            "num_hidden_layers": self.n_layers,
            "num_attention_heads": self.n_heads,
            "num_key_value_heads": self.n_heads // 4,
            "max_position_embeddings": 8192,
        }

    def save(self, folder: Path) -> None:
        """A config, and a tokenizer whose words are `w0`, `w1` and so on."""
        from tokenizers import Tokenizer, models, pre_tokenizers
        from transformers import AutoConfig, PreTrainedTokenizerFast

        llama = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
        settings = llama | self.sizes() | self.config
        AutoConfig.for_model(**settings, bos_token_id=0, eos_token_id=0, dtype=self.dtype).save_pretrained(folder)
        words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(self.d_vocab)}, unk_token="w1"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        special = {"bos_token": "w0", "eos_token": "w0", "pad_token": "w0"}
        PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)


class GPT2Shape(Shape):
    """A GPT-2's sizes. Its weights are saved, since vLLM's dummy biases would drown every edit."""

    def engine_options(self) -> dict[str, Any]:
        return super().engine_options() | {"load_format": "auto"}

    def save(self, folder: Path) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM

        super().save(folder)
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)

    def sizes(self) -> dict[str, Any]:
        return {
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            "vocab_size": self.d_vocab,
            "n_embd": self.d_model,
            "n_inner": self.d_mlp,
            "n_layer": self.n_layers,
            "n_head": self.n_heads,
        }


class VisionShape(Shape):
    """A Qwen3-VL's sizes. `config` is its tower's."""

    def tiny(self) -> Self:
        tower = {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2}
        return replace(super().tiny(), config=tower | {"deepstack_visual_indexes": [0]})

    def save(self, folder: Path) -> None:
        """A config, and a processor with one token for each byte."""
        import transformers as hf
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers

        markers = {
            "vision_start_token_id": "<|vision_start|>",
            "vision_end_token_id": "<|vision_end|>",
            "image_token_id": "<|image_pad|>",
            "video_token_id": "<|video_pad|>",
        }
        names = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
        bytewise = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
        bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        bytewise.decoder = decoders.ByteLevel()
        bytewise.add_special_tokens(list(markers.values()))
        tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=bytewise, bos_token="<s>", eos_token="<s>")
        pixels = {"shortest_edge": (2 * PATCH_PIXELS) ** 2, "longest_edge": 512**2}
        images = hf.Qwen2VLImageProcessor(size=pixels, patch_size=PATCH_PIXELS)
        template = (
            "{% for message in messages %}{% for part in message.content %}"
            "{{ part.text if part.type == 'text' else '" + IMAGE_TEXT + "' }}{% endfor %}{% endfor %}"
        )
        hf.Qwen3VLProcessor(images, tokenizer, hf.Qwen3VLVideoProcessor(), template).save_pretrained(folder)

        rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
        hf.Qwen3VLConfig(
            architectures=["Qwen3VLForConditionalGeneration"],
            text_config={**self.sizes(), "head_dim": 128, "rope_parameters": rope, "tie_word_embeddings": True},
            vision_config={**self.config, "patch_size": PATCH_PIXELS, "out_hidden_size": self.d_model},
            tie_word_embeddings=True,
            **{key: bytewise.token_to_id(marker) for key, marker in markers.items()},
        ).save_pretrained(folder)


_EXPERTS = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
_TOWER = {
    "depth": 24,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_heads": 16,
    "deepstack_visual_indexes": [5, 11, 17],
}
_NGRAMS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 2, "prompt_lookup_max": 4}

GPT2 = GPT2Shape("gpt2", 12, 768, 3072, 12, 50257, "float32")
LLAMA_8B_AS_IT_BOOTS = Shape("Llama-3.1-8B", 32, 4096, 14336, 32)
# Each KV cache below has room for two full steps, or for the largest batch that decodes.
LLAMA_8B = replace(LLAMA_8B_AS_IT_BOOTS, kv_cache_bytes=5 * GIB)
LLAMA_1B = Shape("Llama-3.2-1B", 16, 2048, 8192, 32, kv_cache_bytes=3 * GIB // 2)
QWEN_EXPERTS = Shape(
    "Qwen3-30B-A3B, a quarter of its depth", 12, 2048, 6144, 32, 151936, config=_EXPERTS, kv_cache_bytes=GIB
)
QWEN_VISION = VisionShape(
    "Qwen3-VL-4B", 36, 2560, 9728, 32, 151936, config=_TOWER, kv_cache_bytes=3 * GIB, options={"max_num_seqs": 64}
)
LLAMA_8B_WITH_DRAFTS = replace(
    LLAMA_8B, kv_cache_bytes=3 * GIB // 2, options={"speculative_config": _NGRAMS, "max_num_seqs": 32}
)
