"""Half precision against float32, here and in Hugging Face: `python -m benchmarks.precision MODEL`."""

import sys

import torch
from transformers import AutoModelForCausalLM

from transformer_lens_vllm import VLLMBridge

TEXT = "When Mary and John went to the store, John gave a drink to Mary, who thanked him and walked back home."


def main(name: str, dtype: str = "bfloat16") -> None:
    with VLLMBridge.from_pretrained(name, dtype=dtype) as bridge, torch.no_grad():
        tokens, layer = bridge.to_tokens(TEXT), bridge.cfg.n_layers // 2
        logits, cache = bridge.run_with_cache(tokens, names_filter=f"blocks.{layer}.hook_resid_pre")
        runs = {"ours": (cache["resid_pre", layer], logits)}
        for label, own_dtype in (("Hugging Face", dtype), ("float32", "float32")):
            model = AutoModelForCausalLM.from_pretrained(name, dtype=own_dtype).to(tokens.device)
            output = model(tokens, output_hidden_states=True)
            runs[label] = output.hidden_states[layer], output.logits
    for first, second in (("ours", "float32"), ("Hugging Face", "float32"), ("ours", "Hugging Face")):
        # Without the first position, whose huge norm would hide the rest.
        pairs = [(a[:, 1:].double(), b[:, 1:].double()) for a, b in zip(runs[first], runs[second], strict=True)]
        stream, logit = ((a - b).norm() / b.norm() for a, b in pairs)
        print(f"{name}: {first} against {second}: middle stream {stream:.4f}, logits {logit:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
