"""A norm, an embedding or a hook point that is called by itself runs its hooks, as in TransformerLens."""

import pytest
import torch

from transformer_lens_vllm import VLLMBridge, edits

from ..support import assert_close, boot_oracle, random_tokens, random_vector, word_tokenizer
from ..support.families import save_family

X, TOKENS = random_vector(2, 5, 128), random_tokens(2, 5)
NORM_HOOKS = ("hook_in", "hook_scale", "hook_normalized", "hook_out")
CALLS = [
    *((module, f"{module}.{leaf}") for module in ("ln_final", "blocks.0.ln1", "blocks.1.ln2") for leaf in NORM_HOOKS),
    ("blocks.1.ln2", "blocks.1.hook_resid_mid"),
    ("unembed", "unembed.hook_in"),
    ("unembed", "unembed.hook_out"),
    ("embed", "hook_embed"),
    ("embed", "embed.hook_in"),
]


def called(model, module, hooks, x=X):
    with model.hooks(hooks):
        return model.get_submodule(module)((TOKENS if module == "embed" else x).to(model.cfg.device))


def shifted(x, hook):
    return x + 1 if x.is_floating_point() else x // 2


@pytest.mark.parametrize(("module", "name"), CALLS)
def test_a_modules_hooks_run(llama, llama_oracle, module, name):
    expected = called(llama_oracle, module, [(name, shifted)])
    assert_close(called(llama, module, [(name, shifted)]), expected)
    assert (called(llama, module, []).cpu() - expected).norm() > 0.01 * expected.norm()


@pytest.mark.parametrize("name", ["ln_final.hook_out", "unembed.hook_in"])
def test_the_final_states_hook_runs_once_through_both_modules(llama, name):
    with llama.hooks([(name, edits.Add(X[0, 0], positions=-1))]):
        logits, cache = llama.run_with_cache(TOKENS, names_filter="blocks.3.hook_resid_post")
        assert_close(llama.unembed(llama.ln_final(cache["resid_post", 3])), logits)


def test_a_frozen_scale_and_a_backward_hook_shape_the_gradient(llama, llama_oracle):
    def gradient(model):
        x = X.to(model.cfg.device, copy=True).requires_grad_()
        frozen = [("ln_final.hook_scale", lambda scale, hook: scale.detach())]
        with model.hooks(frozen, [("ln_final.hook_normalized", lambda gradient, hook: (gradient + 1,))]):
            return torch.autograd.grad(model.unembed(model.ln_final(x))[..., 7].sum(), x)[0]

    assert_close(gradient(llama), gradient(llama_oracle))


def test_edits_in_place_spare_the_input_and_other_shapes_take_edits_of_every_position(llama):
    x = X.to(llama.cfg.device, copy=True)
    called(llama, "unembed", [("unembed.hook_in", lambda x, hook: x.zero_())], x)
    assert torch.equal(x.cpu(), X)
    assert_close(
        called(llama, "unembed", [("unembed.hook_in", edits.Add(X[0, 0]))], X[1]), llama.unembed(x[1] + x[0, 0])
    )
    assert_close(called(llama, "unembed", [("unembed.hook_in", edits.Set(0, "generated"))]), llama.unembed(x))
    with pytest.raises(ValueError, match=r"axes \[batch, pos"):
        called(llama, "unembed", [("unembed.hook_in", edits.Scale(0.0, positions=-1))], X[1])


def test_a_point_that_is_called_runs_the_hooks_of_each_of_its_names(llama):
    with llama.hooks([("blocks.1.hook_in", shifted), ("blocks.1.hook_resid_pre", edits.Scale(2.0))]):
        assert_close(llama.blocks[1].hook_resid_pre(X), 2 * (X + 1))


@pytest.mark.parametrize("family", ["gemma2", "granite"])
def test_an_embedding_has_its_familys_factor(family, tmp_path):
    folder = save_family(family, tmp_path)
    word_tokenizer().save_pretrained(folder)
    oracle = boot_oracle(folder)
    with VLLMBridge.from_pretrained(folder) as bridge:
        for hooks in ([], [("hook_embed", shifted)]):
            assert_close(called(bridge, "embed", hooks), called(oracle, "embed", hooks))
        assert_close(bridge(bridge.embed(TOKENS)), bridge(TOKENS))
