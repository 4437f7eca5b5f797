"""TransformerLens on Hugging Face, with its weights frozen as ours are."""

from importlib.metadata import version

import torch
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ..shapes import Shape


class TransformerLens:
    version = f"TransformerLens {version('transformer-lens')}"

    def __init__(self, model: str, shape: Shape) -> None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        dtype = getattr(torch, shape.dtype)
        config = AutoConfig.from_pretrained(model)
        with torch.device(device):
            weights = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager")
        tokenizer = AutoTokenizer.from_pretrained(model)
        self.bridge = TransformerBridge.boot_transformers(
            model, hf_model=weights.eval(), tokenizer=tokenizer, device=device, dtype=dtype
        )
        self.bridge.original_model.requires_grad_(False)
        self.shape = shape
