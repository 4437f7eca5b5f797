"""Tiny checkpoints with the large values that trained models have, and gradients in true float64 to judge them by."""

from contextlib import nullcontext

import torch
import transformers as hf
from torch.overrides import TorchFunctionMode

from transformer_lens_vllm.authoring.reference import hook_gradients
from transformer_lens_vllm.authoring.tiny import random_model, shrink
from transformer_lens_vllm.authoring.trace import trace

# A prompt that starts with this token has a huge first position.
FIRST_TOKEN = 0
# Heads of 32 have a scale that is no power of two, so a kernel's two passes may round their scores differently.
CONFIGS = {
    "gpt_neox": lambda: hf.GPTNeoXConfig(hidden_size=2048),
    "gpt2": lambda: hf.GPT2Config(n_embd=384),
    "llama": lambda: hf.LlamaConfig(num_key_value_heads=8, head_dim=32, attention_bias=True),
    "window": lambda: hf.Qwen2Config(
        hidden_size=1024, num_key_value_heads=4, use_sliding_window=True, max_window_layers=0
    ),
    "soft_cap": lambda: hf.Gemma2Config(head_dim=64, attention_bias=True, attn_logit_softcapping=10.0),
    "sinks": lambda: hf.GptOssConfig(num_local_experts=2, num_experts_per_tok=2),
    "alibi": lambda: hf.BloomConfig(hidden_size=1024, n_head=16),
}


def save_with_outliers(config, folder, common_key):
    """Keys share a part of size `common_key`, a few dimensions of the stream are huge, and so is the first position."""
    config = shrink(config)
    model = random_model(config)
    d_head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    with torch.no_grad():
        embedding = model.get_input_embeddings()
        unit = embedding.weight.std()
        # A tied unembedding would give nearly all probability to the first token. vLLM's BLOOM has no other.
        if config.model_type != "bloom":
            model.config.tie_word_embeddings = False
            head = model.get_output_embeddings()
            head.weight = torch.nn.Parameter(head.weight / head.weight.norm(dim=1, keepdim=True))
        embedding.weight[:, [3, 70]] += torch.tensor([20.0, -12.0]) * unit
        embedding.weight[FIRST_TOKEN, [5, 41]] += torch.tensor([2000.0, -700.0]) * unit
        for keys in _key_biases(model, d_head):
            # As in trained models, where a rotation is slowest or absent.
            keys[:, [d_head // 2 - 1, -1]] += common_key
    model.save_pretrained(folder)
    return str(folder)


def _key_biases(model, d_head):
    """Each layer's, as `[head, d_head]`."""
    biases = []
    for name, bias in model.named_parameters():
        if name.endswith("k_proj.bias"):
            biases.append(bias.view(-1, d_head))
        elif name.endswith("c_attn.bias"):
            biases.append(bias.view(3, -1, d_head)[1])
        elif name.endswith("query_key_value.bias"):
            biases.append(bias.view(-1, 3, d_head)[:, 1])
    assert len(biases) == model.config.num_hidden_layers
    return biases


class _NeverFloat32(TorchFunctionMode):
    """Hugging Face casts to float32 for softmaxes and norms, even from float64."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def widened(argument):
            return torch.float64 if argument is torch.float32 else argument

        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(widened, args), **{name: widened(each) for name, each in (kwargs or {}).items()})


def hugging_face_gradients(checkpoint, dtype, tokens):
    """The loss's gradient at each hook for one prompt, without the batch axis, from eager attention on the CPU."""
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = hf.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype, **plain).requires_grad_(False)
    with _NeverFloat32() if dtype == torch.float64 else nullcontext():
        return hook_gradients(trace(model, tokens, gradients=True))
