"""`edits.save` and `edits.load`."""

import pickle
import re

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from transformer_lens_vllm import edits

from ..support import FIXTURES, assert_close, random_tokens, random_vector, relative_error

SITE = "blocks.1.hook_resid_pre"
U, V, W = random_vector(3, 128)
X = random_vector(2, 6, 128, seed=1)
TOKENS = random_tokens(2, 9)

positions = st.sampled_from([None, "prompt", 0, -1, [3, -1], slice(1, None), slice(-4, 5, 2)])
numbers = st.floats(-3, 3)
vectors = st.sampled_from([U, V.double(), W.bfloat16(), X[0, 0], torch.stack([U, V], 1)[:, 1]])
plain_edits = st.one_of(
    st.builds(edits.Add, vectors, numbers, positions, st.booleans()),
    st.builds(edits.Set, vectors | numbers, positions),
    st.builds(edits.Scale, vectors | numbers | st.just(U > 0), positions),
    st.builds(edits.ProjectOut, vectors, positions),
    st.builds(edits.Clamp, vectors, numbers, st.none() | st.just(3.0), st.none() | vectors, numbers, positions),
    st.builds(edits.Clamp, vectors, max=numbers),
)
any_edits = st.recursive(plain_edits, lambda inner: st.builds(edits.When, vectors, numbers, inner), max_leaves=3)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("edits") / "my steer.safetensors"


@given(st.lists(any_edits | st.builds(edits.PerPrompt, st.tuples(any_edits, st.none() | any_edits)), max_size=3))
def test_any_edits_come_back_the_same(file, saved):
    hooks = [(f"blocks.{layer}.hook_resid_pre", edit) for layer, edit in enumerate(saved)]
    edits.save(file, hooks)
    for (name, edit), (loaded_name, loaded) in zip(hooks, edits.load(file), strict=True):
        assert (loaded_name, type(loaded)) == (name, type(edit))
        assert torch.equal(loaded(X), edit(X))


def test_loaded_edits_steer_a_bridge_alike(llama, file):
    learned = edits.Add(V.clone().requires_grad_(), torch.tensor(2.0, requires_grad=True), "generated")
    hooks = [([SITE, "blocks.2.hook_mlp_out"], learned), (SITE, edits.ProjectOut(llama.W_U[:, 5]))]
    hooks.append(("blocks.0.attn.hook_z", edits.Edit("scale", 0.0, None, part=(1,))))
    edits.save(str(file), hooks)
    loaded = edits.load(str(file))
    edits.save(file, [(SITE, edits.Set(U))])
    ours, expected = (llama.score(TOKENS, TOKENS, fwd_hooks=each) for each in (loaded, hooks))
    assert not ours.requires_grad
    assert_close(ours, expected)


def test_a_shared_tensor_is_saved_once(file):
    edits.save(file, [(SITE, edits.PerPrompt([edits.Add(V, scale) for scale in range(100)]))])
    assert len(load_file(file)) == 1


def test_version_1_stays_readable():
    [(name, when), (_, per_prompt)] = edits.load(FIXTURES / "edits-version-1.safetensors")
    x = torch.tensor([[[1.0, 5.0], [1.0, 5.0], [-1.0, 5.0]]] * 2)
    assert name == SITE and when(x)[0].tolist() == [[1, 5], [1, 2], [-1, 5]]
    assert per_prompt(x)[:, -1].tolist() == [[-1, 5], [2, 5]]


def test_pickles_of_released_edits_still_load():
    pickled = pickle.dumps(edits.Add(V, 2.0), protocol=0).replace(b"edits.kinds\n", b"edits\n")
    assert b"transformer_lens_vllm.edits\nAdd" in pickled and torch.equal(pickle.loads(pickled)(X), X + 2 * V)


class Doubling(edits.Add):
    def __call__(self, x, hook=None):
        return 2 * x


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ([(SITE, lambda x, hook: x)], "Python code"),
        ([(SITE, edits.PerPrompt([Doubling(V)]))], "Python code"),
        ([(lambda name: True, edits.Add(V))], "by name"),
        ([edits.Add(V)], "pairs"),
        ((SITE, edits.Add(V)), "pairs"),
        ([(SITE, edits.Add(V, torch.nan))], "finite"),
    ],
)
def test_what_cannot_be_saved_leaves_the_file_as_it_was(file, hooks, message):
    edits.save(file, [(SITE, edits.Set(U))])
    with pytest.raises((TypeError, ValueError), match=message):
        edits.save(file, hooks)
    assert torch.equal(edits.load(file)[0][1].value, U)


def test_missing_folders_and_files_are_named(tmp_path):
    for call in (edits.load, lambda path: edits.save(path, [(SITE, edits.Add(V))])):
        with pytest.raises(OSError, match="absent"):
            call(tmp_path / "absent" / "steer.safetensors")


def write_control_vector(path, directions, architecture="controlvector"):
    """With the keys that repeng writes."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_string("controlvector.model_hint", "llama")
    writer.add_uint32("controlvector.layer_count", len(directions))
    for layer, direction in directions.items():
        writer.add_tensor(f"direction.{layer}", np.asarray(direction))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_a_control_vector_is_added_to_the_output_of_its_block(llama, tiny, file, dtype):
    directions = {3: U.to(dtype), 1: V.to(dtype)}
    write_control_vector(file, directions)
    model = AutoModelForCausalLM.from_pretrained(tiny("llama"))
    for layer, direction in directions.items():
        model.model.layers[layer].register_forward_hook(lambda module, args, x, add=direction: x + add.float())
    logits = llama(TOKENS, fwd_hooks=edits.load(file))
    assert_close(logits, model(TOKENS).logits)
    assert relative_error(logits, llama(TOKENS)) > 0.1


def with_metadata(path, **changes):
    edits.save(path, [(SITE, edits.Add(V))])
    with safe_open(path, framework="pt") as saved:
        metadata, tensors = saved.metadata(), {"0": saved.get_tensor("0").clone()}
    save_file(tensors, path, metadata | changes)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(b""), "neither safetensors nor GGUF"),
        (lambda path: torch.save(V, path), "neither safetensors nor GGUF"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: save_file({"vector": V}, path), "not written by edits.save"),
        (lambda path: with_metadata(path, version="2"), "Upgrade"),
        (lambda path: with_metadata(path, hooks="[]"), "checksum"),
        (lambda path: write_control_vector(path, {1: V}, "llama"), "no control vector"),
        (lambda path: write_control_vector(path, {}), "no control vector"),
        (lambda path: write_control_vector(path, {-1: V}), "direction.-1"),
        (lambda path: write_control_vector(path, {1: V, 2: V[:64]}), "direction.2"),
        (lambda path: write_control_vector(path, {1: V * torch.nan}), "finite"),
        (lambda path: path.write_bytes(b"GGUF" + bytes(2**26)), "too large"),
    ],
)
def test_other_files_are_refused_by_name(file, write, message):
    write(file)
    with pytest.raises(ValueError, match=f"{re.escape(str(file))}.*{message}"):
        edits.load(file)


@settings(max_examples=200)
@given(st.data(), st.booleans())
def test_a_damaged_file_never_gives_another_edit(file, data, cuts):
    edits.save(file, [(SITE, edits.When(U[:4], 0.5, edits.Add(V[:4], 2.0, slice(1, 3))))])
    whole = bytearray(file.read_bytes())
    place = data.draw(st.integers(0, len(whole) - 1))
    whole[place] ^= 1 << data.draw(st.integers(0, 7))
    file.write_bytes(whole[:place] if cuts else whole)
    with pytest.raises(ValueError, match=re.escape(str(file))):
        edits.load(file)


def test_a_damaged_control_vector_is_refused_at_once(file):
    write_control_vector(file, {1: V[:8]})
    whole = file.read_bytes()
    # One bit makes a string an array, whose length is then read from its letters.
    kind = whole.index(b"model_hint") + len("model_hint")
    for damaged in [*(whole[:size] for size in range(4, len(whole))), whole[:kind] + b"\x09" + whole[kind + 1 :]]:
        file.write_bytes(damaged)
        with pytest.raises(ValueError, match=re.escape(f"{file} is a damaged GGUF")):
            edits.load(file)
