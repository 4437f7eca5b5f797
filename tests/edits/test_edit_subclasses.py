"""An edit whose methods were replaced does here what it does on TransformerLens."""

import pytest

from transformer_lens_vllm import edits

from ..support import assert_close, random_tokens, random_vector

PRE, V, TOKENS = "blocks.1.hook_resid_pre", random_vector(128), random_tokens(2, 6)


class AtThird(edits.Add):
    def resolve(self, n_prompt, n_total):
        return edits.Add(V, positions=2).resolve(n_prompt, n_total)


class OfUnitLength(edits.Add):
    def _unit_if_needed(self, value):
        return value / value.norm()


def with_its_own_method():
    edit = edits.Add(V)
    edit.resolve = edits.Add(V, positions=2).resolve
    return edit


@pytest.mark.parametrize(
    "chain",
    [
        [AtThird(V)],
        [edits.PerPrompt([AtThird(V), edits.Add(V)])],
        [with_its_own_method()],
        [edits.Add(V), OfUnitLength(V)],
    ],
    ids=["resolve", "per prompt", "instance", "shared tensor"],
)
def test_a_replaced_method_acts(llama, llama_oracle, chain):
    hooks = [(PRE, edit) for edit in chain]
    assert_close(llama(TOKENS, fwd_hooks=hooks), llama_oracle.run_with_hooks(TOKENS, fwd_hooks=hooks))


def test_its_own_positions_count_in_each_prompt_and_through_a_generation(llama):
    def cached(edit):
        options = {"do_sample": False, "return_cache": True, "names_filter": PRE, "fwd_hooks": [(PRE, edit)]}
        return llama.generate(["w5 w6 w7", "w8"], 3, False, **options)[1][PRE]

    assert_close(cached(AtThird(V)), cached(edits.Add(V, positions=2)))


def test_inside_per_prompt_it_is_not_shown_single_positions_in_place_of_the_whole_sequence(llama):
    hooks = [(PRE, edits.PerPrompt([OfUnitLength(V), None]))]
    with pytest.raises(NotImplementedError, match="use_past_kv_cache=False"):
        llama.generate(TOKENS, 2, use_past_kv_cache=False, fwd_hooks=hooks)


def test_a_file_does_not_hold_it_as_its_base(tmp_path):
    for edit in (OfUnitLength(V), with_its_own_method()):
        with pytest.raises(TypeError, match="Python code"):
            edits.save(tmp_path / "edits.safetensors", [(PRE, edit)])
