"""Tables as the input, saved or in memory, and rows that cannot run."""

import datasets
import numpy as np
import pandas as pd
import pyarrow
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from transformer_lens_vllm.harvest import Texts
from transformer_lens_vllm.harvest.corpus.rows import Blank

from ..support import assert_close

RESID = "blocks.1.hook_resid_post"
CHAT = [{"role": "user", "content": "w8"}]
TABLE = {"w1": [1, 2, 3, 4], "Text": ["w5 w6", "", None, "w7"]}


@given(
    st.lists(st.lists(st.sampled_from([*' a,;\t"\n', "\r\n"])).map("".join), max_size=4),
    st.sampled_from([None, "label", "City, State", 'a"; b']),
    st.sampled_from(",;\t"),
    st.booleans(),
)
@example(["a", ""], None, ",", False)
@example(["", " a"], "City, State", ",", False)
@example(["a\r\nb"], None, "\t", True)
def test_row_indexes_whatever_pandas_writes(tmp_path_factory, texts, other, delimiter, index):
    texts, path = [*texts, "last"], tmp_path_factory.getbasetemp() / "pandas.csv"
    pd.DataFrame({**({other: ""} if other else {}), "text": texts}).to_csv(path, sep=delimiter, index=index)
    assert list(Texts(path)) == [text if text.strip() else Blank.ROW for text in texts]


def test_one_column_with_a_comma_in_its_name_or_a_blank_line(tmp_path):
    (tmp_path / "a.csv").write_text('"City, State"\n Austin, TX\n\nReno\n')
    with pytest.warns(UserWarning, match="Line 3 of .* is blank"):
        assert list(Texts(tmp_path / "a.csv", "City, State")) == [" Austin, TX", "Reno"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: pd.DataFrame(TABLE, index=[9, 3, 3, 0]),
        lambda: pd.DataFrame(TABLE).convert_dtypes(),
        lambda: pyarrow.table(TABLE),
        lambda: datasets.Dataset.from_dict(TABLE).with_format("torch"),
        lambda: datasets.Dataset.from_dict(TABLE).to_iterable_dataset().map(dict),
    ],
    ids=["pandas", "nullable", "arrow", "dataset", "streamed"],
)
def test_a_table_gives_its_text_column(llama, llama_oracle, tmp_path, make):
    (batch,) = llama.iter_activations(make(), RESID)
    assert (batch.rows.tolist(), batch.token_ids.tolist()) == ([0, 3], [0, 5, 6, 0, 7])
    harvest = llama.harvest(make(), tmp_path, RESID, verbose=False)
    assert harvest[:]["row"].tolist() == [0, 0, 0, 3, 3]
    assert_close(harvest.prompt(0)[RESID], llama_oracle.run_with_cache("w5 w6")[1][RESID][0])


@pytest.mark.parametrize("rows", [["w5 w6", "w7"], [[5, 6], [7]], [CHAT, CHAT * 2]], ids=["text", "ids", "chats"])
def test_a_column_runs_as_its_list(llama, rows):
    dataset = datasets.Dataset.from_dict({"text": rows})
    (expected,) = llama.iter_activations(rows, RESID)
    frame = dataset.to_pandas().set_axis([7, 0])
    for texts in (dataset, dataset["text"], frame, frame["text"]):
        (batch,) = llama.iter_activations(texts, RESID)
        assert (batch.rows.tolist(), batch.token_ids.tolist()) == ([0, 1], expected.token_ids.tolist())


@pytest.mark.parametrize("table", [pd.DataFrame({"w5": ["w6"]}), pd.DataFrame(np.ones((2, 2), int))])
def test_a_table_without_a_text_column_is_refused(llama, table):
    with pytest.raises(ValueError, match="DataFrame has no column 'text'"):
        llama.iter_activations(table, RESID)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("w5 \ud83d", "lone surrogate"),
        ([{"role": "user", "content": "\udc80"}], "lone surrogate"),
        ([{"from": "human", "value": "w5"}], r"message 0 has the keys \['from', 'value'\]"),
        ([{"role": "user", "text": "w5"}], "'content'"),
        ([*CHAT, {"role": "assistant", "content": None}], "message 1 has no text"),
        ([*CHAT, "w5"], "message 1 is a str"),
        ([5, [6]], "flat list"),
    ],
)
def test_a_row_that_cannot_run_is_named(llama, row, message):
    with pytest.raises(ValueError, match=f"Row 2 .*{message}"):
        list(llama.iter_activations(["w5", CHAT, row], RESID))


def test_a_bad_row_is_found_before_anything_is_written(llama, tmp_path):
    with pytest.raises(ValueError, match="Row 9000 "):
        llama.harvest(["w5"] * 9000 + ["\ud83d"], tmp_path / "out", "hook_embed", verbose=False)
    assert not (tmp_path / "out").exists()


def test_a_chat_that_the_template_refuses_is_named(llama, monkeypatch):
    check = "{% if messages[0].role != 'user' %}{{ raise_exception('Users speak first') }}{% endif %}"
    monkeypatch.setattr(llama.tokenizer, "chat_template", check + llama.tokenizer.chat_template)
    with pytest.raises(ValueError, match=r"Row 1 .*Users speak first"):
        list(llama.iter_activations([CHAT, [{"role": "system", "content": "w5"}], CHAT], RESID))
