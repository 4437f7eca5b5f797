"""Gemma 4 reads its token embedding twice: as the stream, and to make an input for each block."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from transformer_lens_vllm import edits
from transformer_lens_vllm.harvest import Harvest

from ..support import assert_close, random_tokens, random_vector
from ..support.families import boot, save_family

PROMPT = random_tokens(1, 9)
FINAL = "ln_final.hook_out"
GREEDY = {"do_sample": False, "stop_at_eos": False, "return_cache": True}


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "transformers"])
def test_hook_embed_is_before_both_readers_and_the_first_blocks_input_is_not(backend, tmp_path):
    folder = save_family("gemma4", tmp_path)
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    vector = random_vector(model.config.hidden_size).requires_grad_()
    adders = {
        "hook_embed": lambda: model.model.embed_tokens.register_forward_hook(lambda _, __, x: x + vector),
        "blocks.0.hook_resid_pre": lambda: model.model.layers[0].register_forward_pre_hook(
            lambda _, args: (args[0] + vector, *args[1:])
        ),
    }
    with boot(folder, model_impl=backend) as bridge:
        for site, add_vector in adders.items():
            with bridge.hooks(fwd_hooks=[(site, edits.Add(vector.detach()))]):
                tokens, cache = bridge.generate(PROMPT, 4, names_filter=FINAL, **GREEDY)
                logits = bridge(tokens)
            loss = bridge.run_with_hooks(tokens, fwd_hooks=[(site, edits.Add(vector))], return_type="loss")
            with add_vector():
                expected = model(tokens.cpu(), labels=tokens.cpu(), output_hidden_states=True)
            assert_close(logits, expected.logits, what=site)
            assert_close(cache[FINAL], expected.hidden_states[-1], what=site)
            assert_close(*(torch.autograd.grad(each, vector)[0] for each in (loss, expected.loss)), what=site)


@pytest.mark.slow
def test_an_earlier_releases_harvest_under_an_edit_of_the_embedding_opens_and_is_not_resumed(tmp_path):
    out = tmp_path / "out"
    with boot(save_family("gemma4", tmp_path / "model")) as bridge:
        bridge.add_hook("hook_embed", edits.Add(random_vector(bridge.cfg.d_model)))
        for _ in range(2):
            bridge.harvest(PROMPT.tolist(), out, names_filter=FINAL)
        manifest = json.loads((out / "manifest.json").read_text())
        del manifest["settings"]["digests"]["embedding_rule"]
        (out / "manifest.json").write_text(json.dumps(manifest))
        with pytest.raises(ValueError, match="missed this model's per-layer"):
            bridge.harvest(PROMPT.tolist(), out, names_filter=FINAL)
    assert Harvest(out).n_prompts == 1
