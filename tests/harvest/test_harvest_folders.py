"""Folders, patterns and lists of files as the input."""

import gzip
import json

import datasets
import pandas as pd
import pytest

from transformer_lens_vllm.cli import main
from transformer_lens_vllm.harvest import Texts
from transformer_lens_vllm.harvest.corpus.rows import Blank

CARD = "---\nlicense: mit\n---\n"


def filled(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def record(text):
    return json.dumps({"text": text}) + "\n"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "names",
    [
        ["alice.txt", "turing_test.txt"],
        ["night_train.txt", "turing_test.txt"],
        ["a.txt", "dev/b.txt", "z/deep/eval-1.txt"],
        ["10.txt", "2.txt", "B.TXT", "train.txt"],
    ],
)
def test_a_file_name_does_not_decide_whether_it_is_read(tmp_path, names):
    filled(tmp_path, {name: f"{name}\n\nend" for name in reversed(names)})
    expected = [line for name in names for line in (name, "end")]
    assert list(Texts(tmp_path)) == list(Texts(tmp_path, "text")) == list(Texts(tmp_path / "*")) == expected


def test_each_file_is_read_as_it_is_alone(llama, tmp_path):
    contents = {"a.txt": "w5\n\nw6".encode("utf-16"), "b.csv": "id;Body\n1;\n2;w7\n"}
    filled(tmp_path, {**contents, "c/d.jsonl.gz": gzip.compress(b'{"body": [8, 9]}')})
    pd.DataFrame({"body": ["w10"]}).to_parquet(tmp_path / "e.parquet")
    texts = Texts(tmp_path, "body")
    assert list(texts) == ["w5", "w6", Blank.ROW, "w7", [8, 9], "w10"]
    (batch,) = llama.iter_activations(texts, "hook_embed")
    assert (batch.rows.tolist(), batch.token_ids.tolist()) == ([0, 1, 3, 4, 5], [0, 5, 0, 6, 0, 7, 8, 9, 0, 10])
    assert [texts.place_of(row) for row in (1, 3, 5)] == [
        f"Line 3 of {tmp_path / 'a.txt'}",
        f"Line 3 of {tmp_path / 'b.csv'}",
        f"Row 0 (from 0) of {tmp_path / 'e.parquet'}",
    ]


def test_patterns_and_lists(tmp_path, monkeypatch):
    monkeypatch.chdir(filled(tmp_path, {"b.txt": "b", "a[1].txt": "a", "c.md": "c", "sub/d.txt": "d"}))
    assert list(Texts("*.txt")) == ["a", "b"]
    assert list(Texts("**/*.txt")) == ["a", "b", "d"]
    assert list(Texts(".", format="text")) == list(Texts("**", format="text")) == ["a", "b", "c", "d"]
    assert list(Texts(["sub", "a[1].txt"])) == ["d", "a"]
    with pytest.raises(FileNotFoundError, match=r"no files to read in \*.csv"):
        Texts("*.csv")
    with pytest.raises(ValueError, match=r"c\.md"):
        Texts(".")


@pytest.mark.parametrize("pattern", ["", "*"])
@pytest.mark.parametrize("extra", [".hidden.txt", ".git/HEAD", "README.md", "LICENSE", "__MACOSX/._a.txt"])
def test_extras_are_left_out_by_name(tmp_path, extra, pattern):
    filled(tmp_path, {"a.txt": "a", extra: "extra"})
    with pytest.warns(UserWarning, match=extra.split("/")[0]):
        assert list(Texts(tmp_path / pattern)) == ["a"]


def test_broken_links_and_loops_are_named(tmp_path):
    filled(tmp_path, {"a.txt": "a"})
    (tmp_path / "b.txt").symlink_to("gone")
    with pytest.raises(FileNotFoundError, match=r"b\.txt"):
        Texts(tmp_path)
    (tmp_path / "again").symlink_to(tmp_path)
    with pytest.raises(ValueError, match="again links"):
        Texts(tmp_path)


def test_a_harvest_inside_its_input_resumes(llama, tmp_path):
    filled(tmp_path, {"a.txt": "w5", "b.jsonl": record("w6")})
    llama.harvest(Texts(tmp_path), tmp_path / "out", "hook_embed", verbose=False)
    with pytest.warns(UserWarning, match="Left out .*out"):
        assert llama.harvest(Texts(tmp_path), tmp_path / "out", "hook_embed", verbose=False).n_prompts == 2


@pytest.mark.parametrize(
    ("train", "other", "extras"),
    [
        ("train.jsonl", "test.jsonl", {}),
        ("wiki.train.jsonl", "wiki.valid.jsonl", {}),
        ("train/a.jsonl", "dev/b.jsonl", {}),
        ("data/train-00000-of-00001.jsonl", "data/held_out-00000-of-00001.jsonl", {"README.md": CARD}),
        ("x.jsonl", "y.jsonl", {"README.md": "---\nconfigs:\n- config_name: default\n  data_files: x.jsonl\n---\n"}),
        ("x.jsonl", "make.py", {"README.md": CARD}),
        ("train.jsonl", "make.py", {}),
    ],
)
def test_a_dataset_gives_its_training_split_and_names_the_rest(tmp_path, train, other, extras):
    filled(tmp_path, {train: record("kept"), other: record("other"), **extras})
    with pytest.warns(UserWarning, match=other):
        assert list(Texts(tmp_path)) == ["kept"]


def test_folders_that_only_the_datasets_library_reads(tmp_path):
    filled(tmp_path / "array", {"a.json": json.dumps([{"text": "a"}, {"text": "b"}], indent=1)})
    datasets.Dataset.from_dict({"text": ["a", "b"]}).save_to_disk(tmp_path / "saved")
    filled(tmp_path / "arrow", {"a.arrow": next(tmp_path.glob("saved/*.arrow")).read_bytes()})
    for name in ("array", "saved", "arrow"):
        assert list(Texts(tmp_path / name)) == ["a", "b"]


@pytest.mark.parametrize(
    ("contents", "stray"),
    [
        ({"train.txt": "a", "test.txt": "b", "alice.txt": "c"}, "alice.txt"),
        ({"README.md": CARD, "alice.txt": "a", "turing_test.txt": "b"}, "alice.txt"),
        ({"README.md": CARD, "a.txt": "a", "b.txt": "b", "c.jsonl": record("c")}, "c.jsonl"),
    ],
)
def test_a_file_in_no_split_is_refused(tmp_path, contents, stray):
    with pytest.raises(ValueError, match=f"leave out .*{stray}"):
        list(Texts(filled(tmp_path, contents)))


def test_the_command_takes_several_files_and_names_the_one_at_fault(tmp_path, capsys):
    filled(tmp_path, {"a.txt": "fine", "b.jsonl": record("fine") + record("cut \ud83d")})
    for inputs in ([tmp_path], [tmp_path / "a.txt", tmp_path / "b.jsonl"]):
        assert main(["harvest", str(tmp_path), *map(str, inputs), str(tmp_path / "out"), "--hook", "hook_embed"]) == 1
        assert f"Line 2 of {tmp_path / 'b.jsonl'} holds the lone surrogate" in capsys.readouterr().err
