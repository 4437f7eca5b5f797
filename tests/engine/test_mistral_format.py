"""Checkpoints with Mistral's own `params.json` and `consolidated.safetensors`, against their Hugging Face twins."""

import json

import pytest
import transformers
from einops import rearrange
from safetensors.torch import save_file

from transformer_lens_vllm import VLLMBridge
from transformer_lens_vllm.authoring.tiny import random_model
from transformer_lens_vllm.cli import main

from ..support import assert_close
from ..support.families import assert_matches_hugging_face, boot
from ..support.tekken import add_tekken

PARAMS = {"dim": 128, "n_layers": 2, "head_dim": 64, "hidden_dim": 128, "n_heads": 4, "n_kv_heads": 2, "norm_eps": 1e-5}
PARAMS |= {"rope_theta": 1e6, "sliding_window": 8, "max_position_embeddings": 256}
NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{letter}_proj": f"attention.w{letter}" for letter in "qkvo"},
    **{f"mlp.{name}_proj": f"feed_forward.w{number}" for number, name in enumerate(("gate", "down", "up"), 1)},
}


def save_twins(folder, d_vocab):
    config = transformers.MistralConfig(
        vocab_size=d_vocab,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        rms_norm_eps=1e-5,
        rope_theta=1e6,
        sliding_window=8,
    )
    model, weights = random_model(config), {}
    model.save_pretrained(folder / "twin")
    for name, weight in model.state_dict().items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # Mistral rotates neighbouring dimensions together.
            weight = rearrange(weight, "(head two pair) d_model -> (head pair two) d_model", two=2, pair=32)
        for theirs, own in NAMES.items():
            name = name.replace(theirs, own)
        weights[name] = weight.contiguous()
    (folder / "own").mkdir()
    save_file(weights, folder / "own" / "consolidated.safetensors")
    (folder / "own" / "params.json").write_text(json.dumps(PARAMS | {"vocab_size": d_vocab}))
    return model, folder / "own", folder / "twin"


@pytest.mark.filterwarnings("error:No overlay is known")
def test_every_hook_and_gradient_is_the_twins(tmp_path):
    _, own, twin = save_twins(tmp_path, 512)
    with boot(own) as bridge:
        assert bridge.coverage.overlay == "mistral"
        assert_matches_hugging_face(bridge, str(twin))


@pytest.mark.slow
def test_text_goes_through_its_own_tokenizer(tmp_path):
    model, own, _ = save_twins(tmp_path, 131072)
    add_tekken(own)
    with VLLMBridge.from_pretrained(own) as bridge:
        tokens = bridge.to_tokens("A café in Paris")
        assert tokens[0, 0] == 1 and bridge.to_string(tokens[0, 1:]) == "A café in Paris"
        assert_close(bridge("A café in Paris"), model(tokens.cpu()).logits)
        assert bridge.n_params_total == model.num_parameters()


def test_the_check_says_that_it_has_nothing_to_compare_with(tmp_path, capsys):
    assert main(["check-overlay", str(save_twins(tmp_path, 512)[1])]) != 0
    assert "Hugging Face cannot load Mistral's own format" in capsys.readouterr().err
