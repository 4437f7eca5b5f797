"""Decoders that transformers has no code for. They are vLLM's Mistral, each with one change to its blocks."""

from functools import partial
from pathlib import Path

import torch
from vllm.model_executor.models.mistral import MistralForCausalLM

from transformer_lens_vllm._utils.wrapping import wrap
from transformer_lens_vllm.authoring.tiny import save_tiny

from . import edit_json
from .families import CONFIGS

_CONFIG_CODE = """
from transformers import MistralConfig


class HomeMadeConfig(MistralConfig):
    model_type = "home_made"
"""


class Plain(MistralForCausalLM):
    def __init__(self, *, vllm_config, prefix=""):
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.change(list(self.model.layers))

    def change(self, blocks):
        pass


class DoubledMLP(Plain):
    """No module gives what the MLP adds to the stream."""

    def change(self, blocks):
        def doubled(forward, positions, hidden_states, residual, **kwargs):
            hidden_states, residual = forward(positions, hidden_states, residual, **kwargs)
            return hidden_states + hidden_states.roll(1, dims=-1), residual

        for block in blocks:
            block.forward = partial(doubled, block.forward)


class ReadsEarlierBlocks(Plain):
    """As in Kimi K3, each block is also handed what those before it wrote."""

    def change(self, blocks):
        written = []

        def block_forward(forward, positions, hidden_states, residual, earlier):
            output = forward(positions, hidden_states + earlier.mean(dim=0), residual)
            written.append(output[0].clone())
            return output

        def hand_on(block, args, kwargs):
            if block is blocks[0]:
                written[:] = [torch.zeros_like(args[1])]
            return args[:3], {"earlier": torch.stack(written)}

        for block in blocks:
            wrap(block, "forward", block_forward)
            block.register_forward_pre_hook(hand_on, with_kwargs=True)


def save_odd_model(kind, folder):
    """The folder, and the options that boot it."""
    save_tiny(CONFIGS["mistral"](), folder)
    config = Path(folder) / "config.json"
    changes = {
        "model_type": "home_made",
        "architectures": [f"{kind.__name__}ForCausalLM"],
        "auto_map": {"AutoConfig": "home_made.HomeMadeConfig"},
    }
    edit_json(config, **changes)
    (config.parent / "home_made.py").write_text(_CONFIG_CODE)
    classes = {changes["architectures"][0]: f"{__name__}:{kind.__name__}"}
    return str(folder), {"trust_remote_code": True, "model_class_overrides": classes}
