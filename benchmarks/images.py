"""One layer of 64 prompts with an image each, on Qwen3-VL-4B's shape, beside stock vLLM capturing nothing.

python -m benchmarks.images ours
python -m benchmarks.images stock

Each call gets new PIL images, and its time includes their processing and the vision tower.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

QUESTION = "What is in it?"
_MARKERS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '" + _IMAGE + "' }}{% endfor %}{% endfor %}"
)
_PATCH = 16
# One call, given its images.
Run = Callable[[list[Image.Image]], None]


@dataclass(frozen=True)
class VisionShape:
    """A Qwen3-VL's sizes, and those of a call."""

    text: dict[str, Any]
    tower: dict[str, Any]
    n_prompts: int
    # Of a square image, in pixels.
    side: int

    @property
    def n_tokens(self) -> int:
        return (self.side // (2 * _PATCH)) ** 2 + 2 + len(QUESTION)

    def engine_options(self) -> dict[str, Any]:
        limits = {"max_model_len": 1024, "kv_cache_memory_bytes": 5 * 2**29, "gpu_memory_utilization": 0.05}
        return {"load_format": "dummy", "dtype": "bfloat16", **limits}

    def save(self, folder: Path) -> None:
        """A config and a processor. Weights are random, and never touch the disk."""
        names = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
        bytewise = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
        bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        bytewise.decoder = decoders.ByteLevel()
        bytewise.add_special_tokens(_MARKERS)
        tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=bytewise, bos_token="<s>", eos_token="<s>")
        size = {"shortest_edge": (2 * _PATCH) ** 2, "longest_edge": self.side**2}
        images = hf.Qwen2VLImageProcessor(size=size, patch_size=_PATCH)
        hf.Qwen3VLProcessor(images, tokenizer, hf.Qwen3VLVideoProcessor(), _TEMPLATE).save_pretrained(folder)

        keys = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
        rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
        hf.Qwen3VLConfig(
            architectures=["Qwen3VLForConditionalGeneration"],
            text_config={**self.text, "head_dim": 128, "rope_parameters": rope, "tie_word_embeddings": True},
            vision_config={**self.tower, "patch_size": _PATCH, "out_hidden_size": self.text["hidden_size"]},
            tie_word_embeddings=True,
            **dict(zip(keys, map(bytewise.token_to_id, _MARKERS), strict=True)),
        ).save_pretrained(folder)

    def fresh_images(self) -> list[Image.Image]:
        pixels = np.random.default_rng().integers(0, 256, (self.n_prompts, self.side, self.side, 3), dtype=np.uint8)
        return list(map(Image.fromarray, pixels))


def _shape(text: tuple[int, ...], tower: tuple[Any, ...], n_prompts: int, side: int) -> VisionShape:
    text_keys = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
    tower_keys = "depth hidden_size intermediate_size num_heads deepstack_visual_indexes"
    sizes = [dict(zip(keys.split(), own, strict=True)) for keys, own in ((text_keys, text), (tower_keys, tower))]
    return VisionShape(sizes[0], sizes[1], n_prompts, side)


SHAPES = {
    "4b": _shape((36, 2560, 9728, 32, 8, 151936), (24, 1024, 4096, 16, [5, 11, 17]), 64, 512),
    "tiny": _shape((2, 128, 256, 2, 1, 512), (2, 64, 128, 2, [0]), 2, 64),
}


def ours(folder: Path, shape: VisionShape, **options: Any) -> dict[str, Run]:
    from transformer_lens_vllm import VLLMBridge

    bridge = VLLMBridge.from_pretrained(str(folder), **shape.engine_options() | options)

    def capture(layer: int, images: list[Image.Image]) -> None:
        name = f"blocks.{layer}.hook_resid_post"
        parts = [[{"type": "image", "image": image}, {"type": "text", "text": QUESTION}] for image in images]
        chats = [[{"role": "user", "content": content}] for content in parts]
        _, cache = bridge.run_with_cache(chats, names_filter=name, return_type=None, device="cpu")
        assert cache[name].shape == (len(images), shape.n_tokens, bridge.cfg.d_model)
        assert not cache[name][0].equal(cache[name][1])

    n_layers = bridge.cfg.n_layers
    return {"the last layer": partial(capture, n_layers - 1), "the middle layer": partial(capture, n_layers // 2 - 1)}


def stock(folder: Path, shape: VisionShape, **options: Any) -> dict[str, Run]:
    from vllm import LLM, SamplingParams

    llm = LLM(str(folder), limit_mm_per_prompt={"image": 1, "video": 0}, **shape.engine_options() | options)

    def run(images: list[Image.Image]) -> None:
        prompts = [{"prompt": _IMAGE + QUESTION, "multi_modal_data": {"image": image}} for image in images]
        outputs = llm.generate(prompts, SamplingParams(max_tokens=1, temperature=0, detokenize=False), use_tqdm=False)
        assert [len(output.prompt_token_ids) for output in outputs] == [shape.n_tokens] * len(images)

    return {"no capture": run}


def seconds_of(run: Run, shape: VisionShape) -> float:
    images = shape.fresh_images()
    started = time.perf_counter()
    run(images)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("contender", choices=["ours", "stock"])
    parser.add_argument("--shape", choices=SHAPES, default="4b")
    options = parser.parse_args()
    shape = SHAPES[options.shape]
    boot = ours if options.contender == "ours" else stock
    with tempfile.TemporaryDirectory() as folder:
        shape.save(Path(folder))
        for title, run in boot(Path(folder), shape).items():
            _, *times = (seconds_of(run, shape) for _ in range(6))
            print(f"{options.contender}, {title}: {statistics.median(times) * 1e3:.0f} ms", flush=True)


if __name__ == "__main__":
    main()
