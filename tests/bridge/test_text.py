"""Tokens: TransformerLens' rules, and the ids that really run."""

import asyncio
import shutil

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from transformer_lens_vllm import VLLMBridge

from ..support import assert_close, boot_oracle

CHAT = [{"role": "user", "content": "w7 w8"}]


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.parametrize("name", ["gpt2-small", "pythia-70m"])
def test_short_names_tokens_and_config_are_transformer_lens(name):
    oracle, texts = boot_oracle(name), ["Hello there, world", " hi"]
    with VLLMBridge.from_pretrained(name) as bridge:
        for options in ({}, {"prepend_bos": True}, {"prepend_bos": False}, {"padding_side": "left"}):
            assert torch.equal(bridge.to_tokens(texts, **options).cpu(), oracle.to_tokens(texts, **options))
            assert bridge.to_str_tokens(texts, **options) == oracle.to_str_tokens(texts, **options)
        tokens = oracle.to_tokens(texts)
        assert bridge.to_string(tokens) == oracle.to_string(tokens)
        assert bridge.to_string(tokens[0, 1]) == oracle.to_string(tokens[0, 1])
        assert bridge.to_str_tokens(tokens[0]) == oracle.to_str_tokens(tokens[0])
        assert bridge.to_single_token(" the") == oracle.to_single_token(" the")
        assert bridge.get_token_position(" there", texts[0]) == oracle.get_token_position(" there", texts[0])
        assert vars(bridge.cfg).keys() >= {"n_layers", "d_head"}
        for key in "n_layers n_heads d_model d_head d_mlp d_vocab n_ctx dtype default_prepend_bos model_name".split():
            assert getattr(bridge.cfg, key) == getattr(oracle.cfg, key), key


@pytest.mark.parametrize(
    ("prompt", "prepend_bos", "ids"),
    [
        ("w7 w8", None, [0, 7, 8]),
        ("w7 w8", False, [7, 8]),
        ("<s> w7", True, [0, 7]),
        (CHAT, None, [0, 2, 7, 8, 3]),
        (CHAT, True, [0, 2, 7, 8, 3]),
    ],
)
def test_every_entry_point_runs_the_ids_that_to_tokens_shows(llama, llama_oracle, prompt, prepend_bos, ids):
    options = {"prepend_bos": prepend_bos}
    generation = {"max_new_tokens": 1, "return_type": "tokens", **options}
    assert llama.to_tokens(prompt, **options).tolist() == [ids]
    assert len(llama.to_str_tokens(prompt, **options)) == len(ids)

    async def awaited():
        await llama.arun_with_cache(prompt, **options)
        await llama.agenerate(prompt, **generation)
        assert len([step async for step in llama.astream(prompt, max_new_tokens=1, **options)]) == 1

    with llama.record("hook_embed") as recorder:
        llama(prompt, **options)
        llama.run_with_cache(prompt, **options)
        llama.run_with_hooks(prompt, **options)
        llama.generate(prompt, **generation)
        asyncio.run(awaited())
    assert len(recorder) == 7
    for recording in recorder.collect().values():
        assert_close(recording.activations["hook_embed"][: len(ids)], llama_oracle.W_E[ids])


def test_token_helpers_refuse_what_is_not_there(llama):
    with pytest.raises(AssertionError, match="2 tokens"):
        llama.to_single_token("w5 w6")
    with pytest.raises(AssertionError, match="does not occur"):
        llama.get_token_position("w9", "w5 w6")
    assert llama.get_token_position("w5", "w5 w6 w5", mode="last") == 3


COLUMNS = {
    "series": lambda rows: pd.Series(rows, index=[7, 0]),
    "numpy": lambda rows: np.array(rows, dtype=None if isinstance(rows[0], str) else object),
    "dataset": lambda rows: datasets.Dataset.from_dict({"prompt": rows})["prompt"],
    "arrow": lambda rows: pa.table({"prompt": rows})["prompt"],
    "read from parquet": lambda rows: pa.table({"prompt": rows}).to_pandas()["prompt"],
}


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_a_column_is_a_batch(llama, column):
    texts, chats, ids = ["w5 w6", "w7"], [CHAT, CHAT * 2], [[5, 6], [7]]
    for rows in (texts, chats, ids):
        assert_close(llama(column(rows)), llama(rows))
    for rows in (texts, chats):
        assert torch.equal(llama.to_tokens(column(rows)), llama.to_tokens(rows))
        assert llama.to_str_tokens(column(rows)) == llama.to_str_tokens(rows)
        assert llama.generate(column(rows), 2, do_sample=False) == llama.generate(rows, 2, do_sample=False)


@pytest.mark.parametrize(
    ("prompts", "error", "message"),
    [
        (["w5", "w6 \udc80"], ValueError, "Prompt 1 .*surrogate"),
        (pd.Series([None, "w5"]), TypeError, "Prompt 0 .*in a list of strings"),
        (pd.DataFrame({"w5": ["w6"]}), TypeError, "DataFrame.*column"),
    ],
)
def test_bad_text_is_named(llama, prompts, error, message):
    for call in (llama, llama.to_tokens):
        with pytest.raises(error, match=message):
            call(prompts)


@pytest.mark.parametrize(("family", "settings"), [("gpt2", None), ("llama", None), ("gpt2", "{}")])
def test_without_tokenizer_files_ids_run_and_text_is_refused(tiny, tmp_path, family, settings):
    folder = shutil.copytree(tiny(family), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"))
    if settings:
        (folder / "tokenizer_config.json").write_text(settings)
    with VLLMBridge.from_pretrained(folder) as bridge:
        assert_close(bridge([5, 6]), boot_oracle(tiny(family))(torch.tensor([[5, 6]])))
        assert bridge.generate([5, 6], 1).shape == (1, 3)
        for call in (bridge, bridge.to_tokens, bridge.generate):
            with pytest.raises(ValueError, match=r"token ids only.*tokenizer files"):
                call("w5")


def test_a_tilde_is_the_home_folder(tiny, tmp_path, monkeypatch, llama):
    for name in ("model", "words"):
        (tmp_path / name).symlink_to(tiny("llama"))
    monkeypatch.setenv("HOME", str(tmp_path))
    with VLLMBridge.from_pretrained("~/model", tokenizer="~/words") as bridge:
        assert_close(bridge("w5 w6"), llama("w5 w6"))
