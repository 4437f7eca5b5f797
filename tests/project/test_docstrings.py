"""The examples in the package's docstrings run, and print what they say."""

import ast
import asyncio
import doctest
import importlib
from pathlib import Path

import pytest
import torch
from sae_lens import StandardSAE, StandardSAEConfig
from sae_lens.saes.sae import SAEMetadata

import transformer_lens_vllm
from transformer_lens_vllm import VLLMBridge, edits, harvest, patching, readouts, spans
from transformer_lens_vllm.protocol.sites import FLAGS

PACKAGE = Path(transformer_lens_vllm.__file__).parent
SITE = "blocks.6.hook_resid_post"

pytestmark = [pytest.mark.slow, pytest.mark.download]


def docstrings():
    documented = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
    for path in sorted(PACKAGE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, documented) and ">>>" in (text := ast.get_docstring(node) or ""):
                yield pytest.param(text, id=f"{path.stem}.{getattr(node, 'name', 'module')}")


@pytest.fixture(scope="module")
def gpt2():
    with VLLMBridge.from_pretrained("gpt2") as bridge:
        yield bridge


@pytest.fixture
def names(gpt2, tmp_path, monkeypatch):
    """What the examples take for granted."""
    monkeypatch.chdir(tmp_path)
    texts = ["The capital of France is", "The capital of Italy is"]
    Path("reviews.csv").write_text("\n".join(["body", *texts]))
    tokens = gpt2.to_tokens(texts)
    given = {
        **{name: getattr(harvest, name) for name in harvest.__all__},
        **{name: importlib.import_module(name) for name in ("asyncio", "torch")},
        **{"VLLMBridge": VLLMBridge, "edits": edits, "patching": patching, "readouts": readouts, "bridge": gpt2},
        "spans": spans,
        **{"texts": texts, "prompts": texts, "tokens": tokens, "vector": torch.ones(768)},
        **{"clean_tokens": tokens[:1, :3], "corrupted_tokens": tokens[1:, 3:], "metric": torch.mean},
        **{"batch": next(gpt2.iter_activations(texts, SITE)), "train": torch.Tensor.sum},
        "sae": StandardSAE(StandardSAEConfig(768, 64, device=gpt2.cfg.device, metadata=SAEMetadata(hook_name=SITE))),
    }
    yield given
    if given["bridge"] is not gpt2:
        given["bridge"].close()
    gpt2.reset_hooks(including_permanent=True)
    gpt2.reset_saes()
    vars(gpt2.cfg).update(dict.fromkeys(FLAGS.values(), False))
    if gpt2._weights_processed:
        gpt2.enable_compatibility_mode(no_processing=True)


@pytest.mark.parametrize("text", list(docstrings()))
def test_the_examples_run(text, names, capsys):
    if 'Harvest("out/")' in text:
        names["bridge"].harvest(names["texts"], "out/", SITE, verbose=False)
    for example in doctest.DocTestParser().get_examples(text):
        if example.options.get(doctest.SKIP):
            continue
        capsys.readouterr()
        if pending := eval(compile(example.source, "example", "single", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names):
            asyncio.run(pending)
        assert not example.want or capsys.readouterr().out == example.want
