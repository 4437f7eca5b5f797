"""Reading rows, and making prompts of them."""

import csv
import gzip
import json
from itertools import chain

import datasets
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from transformer_lens_vllm.cli import main
from transformer_lens_vllm.harvest import Texts
from transformer_lens_vllm.harvest.corpus.prompts import RowPrompt, fitted, grouped, packed
from transformer_lens_vllm.harvest.corpus.rows import Blank

PROMPTS = ["The cat sat", "Café, naïve; ok", 'He said "hi"\nand left']
CSV = 'id,text\n1,The cat sat\n2,"Café, naïve; ok"\n3,"He said ""hi""\nand left"\n'
SEMICOLONS = 'id;text\n1;The cat sat\n2;"Café, naïve; ok"\n3;"He said ""hi""\nand left"\n'
JSON_LINES = "".join(json.dumps({"Text": text}, ensure_ascii=False) + "\n" for text in PROMPTS)
BOS = 0


def saved(folder, name, content):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [("a.csv", CSV, PROMPTS), ("a.jsonl", JSON_LINES, PROMPTS), ("a.txt", "\n Café\n \nb, c", [" Café", "b, c"])],
    ids=["csv", "jsonl", "txt"],
)
def test_encodings_and_line_ends(tmp_path, name, content, expected, line_end, encoding):
    assert list(Texts(saved(tmp_path, name, content.replace("\n", line_end).encode(encoding)))) == expected


@pytest.mark.parametrize(
    "content",
    [
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS + ";\n\n",
        "My prompts,\nSaved on Monday, by me\n\n" + CSV,
        CSV.replace("id,text\n", "id, TEXT \n\n"),
        CSV.replace("\n2,", "\nid,text\n2,"),
        'text\nThe cat sat\nCafé, naïve; ok\n"He said ""hi""\nand left"\n',
        'text\tid\nThe cat sat\t1\nCafé, naïve; ok\t2\n"He said ""hi""\nand left"\t3',
    ],
)
def test_tables_as_people_save_them(tmp_path, content):
    assert list(Texts(saved(tmp_path, "a.csv", content))) == PROMPTS


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")).filter(str.strip), max_size=5),
    st.sampled_from(",;\t|"),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, texts, delimiter):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    assert list(Texts(path)) == texts


def test_parquet_datasets_and_compressed_files(tmp_path):
    folder = tmp_path / "files"
    folder.mkdir()
    parquet.write_table(pyarrow.table({"TEXT": PROMPTS, "ids": [[1, 2], None, [3]]}), folder / "train.parquet")
    splits = {"train": PROMPTS, "test": ["other"]}
    splits = {name: datasets.Dataset.from_dict({"text": texts}) for name, texts in splits.items()}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    compressed = saved(tmp_path, "a.jsonl.gz", gzip.compress(JSON_LINES.encode()))
    for source in (folder / "train.parquet", folder, tmp_path / "saved", compressed):
        assert list(Texts(source)) == PROMPTS
    assert list(Texts(folder / "train.parquet", "ids")) == [[1, 2], Blank.ROW, [3]]
    assert list(Texts(tmp_path / "saved", split="test")) == ["other"]
    assert list(Texts(saved(tmp_path, "a.dat", CSV.encode("cp1252")), format="csv", encoding="cp1252")) == PROMPTS
    with pytest.raises(ValueError, match="splits"):
        list(Texts(tmp_path / "saved", split="validation"))


def test_rows_without_text_keep_the_others_numbered(llama, tmp_path):
    texts = Texts(saved(tmp_path, "a.csv", "label,text\na,w5\n\nb,\nc,w6\n"))
    (batch,) = llama.iter_activations(texts, "hook_embed")
    assert batch.rows.tolist() == [0, 2]
    assert texts.place_of(2).startswith("Line 5 ")


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", CSV.encode("cp1252"), [], "Line 3 of"),
        ("a.txt", "ab".encode("utf-16-le"), [], "UTF-16"),
        ("a.csv", "", [], "empty"),
        ("a.csv", "```csv\ntext\nHello\n```\n", [], "Markdown"),
        ("a.csv", "id,text\n", [], "no prompts"),
        ("a.csv", CSV, ["--column", "body"], "no header with a column 'body'"),
        ("a.csv", "id,kind,body\n1,text,Hello\n2,code,x\n", [], "may be data"),
        ("a.csv", "id,text\n1,Hello, you\n", [], "Put quotes"),
        ("a.csv", 'id,text\n1,"Hello\n2,you\n', [], "line 2 of"),
        ("a.csv", "TEXT,Text\na,b\n", [], "several columns"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', [], "Line 2 of"),
        ("a.jsonl", '{"text": 5}', [], "holds 5"),
        ("a.json", '[{"text": "a"}]', [], "array"),
        ("a.parquet", CSV, [], "Parquet"),
        ("a.xlsx", "PK", [], "--format"),
        ("a.txt", "a", ["--column", "body"], "no `column`"),
    ],
)
def test_the_command_names_the_cause_before_it_loads_a_model(tmp_path, capsys, name, content, options, message):
    source = saved(tmp_path, name, content)
    assert main(["harvest", str(tmp_path), str(source), str(tmp_path / "out"), "--hook", "hook_embed", *options]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


bodies = st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=20), max_size=8)


@given(bodies, st.integers(2, 9), st.booleans())
def test_packing_loses_and_doubles_nothing(bodies, length, with_bos):
    rows = [RowPrompt(row, [BOS] * with_bos + body) for row, body in enumerate(bodies)]
    contexts = list(packed(rows, length, BOS))
    assert [token for _, ids, *_ in contexts for token in ids if token != BOS] == list(chain(*bodies))
    assert all(len(ids) == length for _, ids, *_ in contexts[:-1])
    assert all(0 < len(ids) <= length and (ids[0] == BOS) == with_bos for _, ids, *_ in contexts)


@given(bodies, st.integers(2, 9))
def test_splitting_keeps_each_row_whole_and_apart(bodies, limit):
    pieces = list(fitted([RowPrompt(row, [BOS, *body]) for row, body in enumerate(bodies)], limit, "split", BOS))
    assert all(1 < len(ids) <= limit and ids[0] == BOS for _, ids, *_ in pieces)
    for row, body in enumerate(bodies):
        assert [token for piece in pieces if piece.row == row for token in piece.ids[1:]] == body


@given(bodies, st.integers(1, 30), st.integers(1, 4))
def test_groups_keep_the_order_and_the_limits(items, most_size, most_items):
    groups = list(grouped(items, len, most_size, most_items))
    assert list(chain(*groups)) == items
    assert all(len(group) == 1 or (sum(map(len, group)) <= most_size and len(group) <= most_items) for group in groups)
