"""LoRA adapters made with PEFT."""

import peft
import torch
from transformers import AutoModelForCausalLM

from . import HAS_GPU, word_tokenizer

# vLLM's LoRA kernels for the GPU take half precision only.
DTYPE, TOLERANCE = ("float16", 1e-2) if HAS_GPU else ("float32", 1e-4)


def make_adapter(base, folder, seed, targets=("q_proj", "v_proj", "o_proj", "up_proj", "down_proj"), rank=8, **options):
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=rank, lora_alpha=4, target_modules=list(targets), init_lora_weights=False, **options)
    base = AutoModelForCausalLM.from_pretrained(base) if isinstance(base, str) else base
    model = peft.get_peft_model(base, config).eval()
    model.save_pretrained(folder)
    return model


def save_merged(model, folder):
    """A checkpoint with the adapter in its weights, which TransformerLens can load."""
    model.merge_and_unload().save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return str(folder)
