"""Streaming activations, harvesting them to disk, and reading them back."""

import errno
import gc
import itertools
import json
import pickle
import resource
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file
from torch.utils.data import DataLoader

from transformer_lens_vllm import VLLMBridge, edits
from transformer_lens_vllm.harvest import Harvest, Texts

from ..support import FIXTURES, ROOT, assert_close, random_tokens, random_vector

RESID, Z, SCALE = "blocks.1.hook_resid_post", "blocks.0.attn.hook_z", "blocks.2.ln1.hook_scale"
NAMES = [RESID, Z, SCALE]
SMALL = {"batch_tokens": 40, "shard_tokens": 100, "verbose": False}
FORMAT_1 = FIXTURES / "harvest-format-1"


def corpus(n_rows, seed=0):
    rows = random_tokens(n_rows, 24, seed=seed).tolist()
    return [" ".join(f"w{token}" for token in row[: 1 + row[0] % 24]) for row in rows]


TEXTS = corpus(40)


def assert_same_harvest(ours, expected):
    ours, expected = ours[:], expected[:]
    assert ours.keys() == expected.keys()
    for name, x in expected.items():
        if x.is_floating_point():
            assert_close(ours[name], x, 1e-5, name)
        else:
            assert torch.equal(ours[name], x), name


def assert_matches(harvest, model, texts, tolerance=1e-4):
    assert harvest.n_prompts == len(texts)
    pooled = {None: lambda x: x, "last": lambda x: x[-1:], "mean": lambda x: x.float().mean(dim=0, keepdim=True)}
    for row, text in enumerate(texts):
        prompt = harvest.prompt(row)
        _, cache = model.run_with_cache(text, names_filter=harvest.hook_names)
        assert prompt.token_ids.tolist() == model.to_tokens(text)[0].tolist()
        assert prompt.rows.tolist() == [row]
        for name in harvest.hook_names:
            assert_close(prompt[name], pooled[harvest.manifest.settings.pool](cache[name][0]), tolerance, name)


@pytest.mark.parametrize("pool", [None, "last", "mean"])
def test_a_harvest_reads_back_as_run_with_cache(llama, llama_oracle, tmp_path, pool):
    llama.harvest(TEXTS, tmp_path, NAMES, pool=pool, **SMALL)
    harvest = Harvest(tmp_path)
    assert len(harvest.manifest.shards) > 3
    assert len(harvest) == (harvest.n_prompts if pool else harvest.n_tokens)
    assert_matches(harvest, llama, TEXTS)
    assert_matches(harvest, llama_oracle, TEXTS)


def test_bfloat16_in_compatibility_mode(tiny, tmp_path):
    names = [*NAMES, "blocks.1.ln1.hook_out", "unembed.hook_in"]
    with VLLMBridge.from_pretrained(tiny("gpt2"), dtype="bfloat16") as bridge:
        bridge.enable_compatibility_mode()
        harvest = bridge.harvest(TEXTS[:5], tmp_path, names, **SMALL)
        assert_matches(harvest, bridge, TEXTS[:5], 2e-2)
        assert (harvest[0][RESID].dtype, harvest[0][SCALE].dtype) == (torch.bfloat16, torch.float32)
        assert harvest.manifest.settings.processing["fold_ln"]
        bridge.enable_compatibility_mode(no_processing=True)
        with pytest.raises(ValueError, match="processing was"):
            bridge.harvest(TEXTS[:5], tmp_path, names, **SMALL)


def test_packed_contexts_run_as_they_are_stored(llama, llama_oracle, tmp_path):
    harvest = llama.harvest(TEXTS, tmp_path, RESID, pack=16, **SMALL)
    items = harvest[: len(harvest) // 16 * 16]
    contexts = items["token_id"].view(-1, 16)
    assert (contexts[:, 0] == 0).all()
    assert [f"w{token}" for token in harvest[:]["token_id"].tolist() if token] == " ".join(TEXTS).split()
    assert_close(items[RESID], llama_oracle.run_with_cache(contexts)[1][RESID].flatten(0, 1))
    (batch,) = llama.iter_activations(["w5 w6", "w7"], RESID, pack=16, prepend_bos=False)
    assert batch.token_ids.tolist() == [5, 6, 0, 7, 0]


@pytest.mark.parametrize(
    ("too_long", "ids", "rows"),
    [
        ("truncate", [0, 9, 0, 2, 3, 0, 8], [0, 1, 2]),
        ("split", [0, 9, 0, 2, 3, 0, 4, 0, 8], [0, 1, 1, 2]),
        ("skip", [0, 9, 0, 8], [0, 2]),
    ],
)
def test_long_rows(llama, too_long, ids, rows):
    (batch,) = llama.iter_activations(["w9", "w2 w3 w4", "w8"], RESID, max_length=3, too_long=too_long)
    assert (batch.token_ids.tolist(), batch.rows.tolist(), len(batch[RESID])) == (ids, rows, len(ids))


def test_two_indices_that_name_one_token_keep_it_once(llama):
    (batch,) = llama.iter_activations([[5], [6, 7, 8]], RESID, positions=[0, -1])
    assert (batch.token_ids.tolist(), batch.positions.tolist(), len(batch[RESID])) == ([5, 6, 8], [0, 0, 2], 3)


def test_a_sample_that_packs_into_a_short_context_does_not_refuse_an_input_that_has_none(llama, tmp_path):
    rows = [[5]] * 300
    assert len(llama.harvest(rows, tmp_path / "whole", RESID, pack=100, positions=99, verbose=False)) == 3
    with pytest.raises(ValueError, match=r"Row 300 .* has no token in 99"):
        llama.harvest([*rows, [6]], tmp_path / "short", RESID, pack=100, positions=99)


def test_a_long_row_is_refused_and_the_harvest_goes_on_once_told_how(llama, tmp_path):
    texts = [*corpus(700), "w5 " * 600, "w6"]
    with pytest.raises(ValueError, match=r"Row 700 .* 601 tokens .* 512"):
        llama.harvest(texts, tmp_path, RESID, shard_tokens=1000, verbose=False)
    assert Harvest(tmp_path, allow_incomplete=True).n_prompts > 0
    harvest = llama.harvest(texts, tmp_path, RESID, too_long="skip", verbose=False)
    assert torch.cat([shard.rows for shard in harvest.shards()]).tolist() == [*range(700), 701]


def test_ids_and_chats_run_as_in_run_with_cache(llama):
    rows = [[5, 6, 7], random_tokens(4), [{"role": "user", "content": "w8"}], "w9"]
    (batch,) = llama.iter_activations(rows, "blocks.1.hook_out")
    expected = [llama.run_with_cache(row, names_filter=RESID)[1][RESID][0] for row in rows]
    assert_close(batch["blocks.1.hook_out"], torch.cat(expected))


def test_the_engine_works_ahead_on_an_endless_input_and_stops_when_told(llama):
    taken = itertools.count()
    before = llama.step_counts.tokens
    batches = llama.iter_activations((f"w{next(taken) % 300 + 1}" for _ in itertools.count()), RESID, batch_tokens=20)
    assert next(batches).rows.tolist() == list(range(10))
    deadline = time.monotonic() + 60
    while llama.step_counts.tokens - before < 60:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert llama("w1").shape[1] == 2
    batches.close()
    assert next(taken) < 2000


@pytest.mark.parametrize("hook", [edits.Add(random_vector(128), positions=-1), lambda x, hook: x * 2])
def test_attached_hooks_apply_to_a_stream(llama, llama_oracle, hook):
    hooks = [("blocks.1.hook_resid_pre", hook)]
    with llama.hooks(hooks):
        batches = llama.iter_activations(TEXTS[:9], RESID, batch_tokens=40)
    with llama_oracle.hooks(hooks):
        expected = [llama_oracle.run_with_cache(text)[1][RESID][0] for text in TEXTS[:9]]
    assert_close(torch.cat([batch[RESID] for batch in batches]), torch.cat(expected))


def test_other_settings_or_input_are_refused(llama, tmp_path):
    first = llama.harvest(TEXTS, tmp_path, RESID, **SMALL)[:]
    before = llama.step_counts.tokens
    for texts, keywords, message in [
        (TEXTS, {"names_filter": Z}, "hooks was"),
        (TEXTS, {"pool": "last"}, "pool was None and is now 'last'"),
        (TEXTS, {"prepend_bos": False}, "prepend_bos was"),
        ([*TEXTS[:-1], "w7"], {}, "another input"),
        (iter(TEXTS[::-1]), {}, "another input"),
        (iter(TEXTS[:-1]), {}, "another input"),
        (iter([*TEXTS, "w7"]), {}, "another input"),
    ]:
        with pytest.raises(ValueError, match=message):
            llama.harvest(texts, tmp_path, **{"names_filter": RESID, **SMALL, **keywords})
    with llama.hooks([(Z, edits.Scale(0.0))]), pytest.raises(ValueError, match="edits was"):
        llama.harvest(TEXTS, tmp_path, RESID, **SMALL)
    with FileLock(tmp_path / ".lock"), pytest.raises(RuntimeError, match="Another harvest"):
        llama.harvest(TEXTS, tmp_path, RESID, **SMALL)
    assert torch.equal(llama.harvest(TEXTS, tmp_path, RESID, **SMALL)[:][RESID], first[RESID])
    assert llama.step_counts.tokens == before


@pytest.mark.parametrize(
    ("texts", "keywords", "message"),
    [
        ("w1 w2", {}, "iterable of prompts"),
        ([], {}, "nothing to harvest"),
        (["w1", None], {}, "Row 1 .* NoneType"),
        ([{"text": "w1"}], {}, "one column"),
        ([[1, 2], [3, 320]], {}, "Row 1 .* outside"),
        ([[1.5]], {}, "integer token ids"),
        ([[1, 2]], {"prepend_bos": True}, "no BOS"),
        (["w1", ""], {"prepend_bos": False}, "Row 1 .* no tokens"),
        (TEXTS, {"names_filter": None}, "Say what to keep"),
        (TEXTS, {"names_filter": "blocks.0.attn.hook_pattern"}, "run_with_cache"),
        (TEXTS, {"pool": "sum"}, "`pool` must"),
        (TEXTS, {"pack": 513}, "pack.*at most 512"),
        (TEXTS, {"pack": 16, "too_long": "skip"}, "Leave out"),
        (TEXTS, {"shard_tokens": 0}, "shard_tokens.*at least 1"),
    ],
)
def test_bad_arguments_are_refused(llama, tmp_path, texts, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        llama.harvest(texts, tmp_path, **{"names_filter": RESID, **keywords})


def test_foreign_folders_and_python_hooks_are_refused(llama, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="not a harvest"):
        llama.harvest(TEXTS, tmp_path, RESID)
    with llama.hooks([(Z, lambda x, hook: x)]), pytest.raises(ValueError, match="Python hook"):
        llama.harvest(TEXTS, tmp_path / "out", RESID)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_the_size_is_estimated_first(llama, tmp_path, capsys):
    harvest = llama.harvest(TEXTS, tmp_path, RESID)
    assert capsys.readouterr().err.startswith(f"Harvesting about {harvest.n_tokens} tokens")


def test_resuming_after_the_disk_refuses_a_write(llama, tmp_path):
    # The long row has a shard of its own, which is over the limit. The shards after it are not.
    texts = [*TEXTS[:20], "w5 " * 400, *TEXTS[20:]]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, limits[1]))
    try:
        with pytest.raises(OSError, match="run this again") as failure:
            llama.harvest(texts, tmp_path / "cut", RESID, **SMALL)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.errno == errno.EFBIG
    with pytest.raises(ValueError, match="not finished"):
        Harvest(tmp_path / "cut")
    assert Harvest(tmp_path / "cut", allow_incomplete=True).n_prompts == 20
    assert not list(tmp_path.glob("cut/*.partial"))
    resumed = llama.harvest(texts, tmp_path / "cut", RESID, **SMALL)
    assert_same_harvest(resumed, llama.harvest(texts, tmp_path / "whole", RESID, **SMALL))


@pytest.mark.slow
def test_the_command_resumes_after_a_kill(llama, tiny, tmp_path, capsys):
    from transformer_lens_vllm.cli import main

    source, out = tmp_path / "corpus.txt", tmp_path / "killed"
    source.write_text("\n".join(corpus(600)))
    arguments = ["harvest", tiny("llama"), str(source), str(out), "--hook", RESID, "--shard-tokens", "200"]
    code = "from transformer_lens_vllm.cli import main; main()"
    with subprocess.Popen([sys.executable, "-c", code, *arguments], cwd=ROOT) as process:
        try:
            while process.poll() is None and not (out / "shard-000003.safetensors").exists():
                time.sleep(0.005)
        finally:
            process.kill()
    assert 0 < Harvest(out, allow_incomplete=True).n_prompts < 600
    written = (out / "shard-000000.safetensors").stat().st_mtime_ns

    assert main(arguments) == 0
    assert "holds 600 prompts" in capsys.readouterr().out
    assert (out / "shard-000000.safetensors").stat().st_mtime_ns == written
    whole = llama.harvest(Texts(source), tmp_path / "whole", RESID, shard_tokens=200, verbose=False)
    assert_same_harvest(Harvest(out), whole)
    assert Harvest(out).manifest == whole.manifest
    assert {path.name for path in out.glob("shard-*")} == {shard.file for shard in whole.manifest.shards}


def test_the_command_names_the_line_of_a_long_row(tiny, tmp_path, capsys):
    from transformer_lens_vllm.cli import main

    source = tmp_path / "corpus.csv"
    source.write_text("My corpus\n\nid;Text\n1;w1\n2;w2 w3 w4\n")
    assert main(["harvest", tiny("llama"), str(source), str(tmp_path / "out"), "--hook", Z, "--max-length", "3"]) == 1
    assert f"Line 5 of {source} has 4 tokens" in capsys.readouterr().err


def test_memory_stays_flat_at_ten_times_the_input(llama, tmp_path):
    names = [f"blocks.0.hook_{name}" for name in ("resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post")]

    def peak(n_rows, folder):
        rows = (random_tokens(256, seed=seed) for seed in range(n_rows))
        gc.collect()
        most = 0
        with ThreadPoolExecutor(1) as thread:
            work = thread.submit(llama.harvest, rows, tmp_path / folder, names, batch_tokens=1024, shard_tokens=4096)
            while not wait([work], timeout=0.01).done:
                most = max(most, psutil.Process().memory_info().rss)
        shutil.rmtree(tmp_path / folder)
        return most, sum(shard.n_bytes for shard in work.result().manifest.shards)

    (small, _), (large, n_bytes) = peak(100, "small"), peak(1000, "large")
    assert large - small < n_bytes / 10


def test_the_reader_is_a_dataset(llama, tmp_path):
    harvest = llama.harvest(TEXTS, tmp_path, NAMES, **SMALL)
    files = [load_file(path) for path in sorted(tmp_path.glob("*.safetensors"))]
    everything = torch.cat([file[Z] for file in files])
    assert torch.equal(harvest[:][Z], everything)
    assert torch.equal(harvest[[300, -1, 2]][Z], everything[[300, -1, 2]])
    harvest[7][Z].zero_()
    assert torch.equal(harvest[7][Z], everything[7])
    assert len(pickle.dumps(harvest)) < everything.nbytes / 10
    items = next(iter(DataLoader(harvest, batch_size=64, shuffle=True)))
    for z, row, position, token in zip(items[Z], items["row"], items["position"], items["token_id"], strict=True):
        assert torch.equal(z, harvest.prompt(row)[Z][position])
        assert token == llama.to_tokens(TEXTS[row])[0, position].item()
    with pytest.raises(IndexError, match="no item"):
        harvest[len(harvest)]


def test_format_1_stays_readable(llama_oracle):
    harvest = Harvest(FORMAT_1)
    assert (harvest.hook_names, len(harvest.manifest.shards)) == ([RESID, SCALE], 2)
    assert harvest[:]["token_id"].tolist() == [0, 5, 6, 0, 7, 0, 8, 9]
    assert_matches(harvest, llama_oracle, ["w5 w6", "w7", "w8 w9"])


def test_damage_and_later_formats_are_refused(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "copy")
    (folder / "shard-000001.safetensors").write_bytes(b"cut")
    with pytest.raises(ValueError, match="shard-000001"):
        Harvest(folder)
    (folder / "manifest.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(ValueError, match="format 3"):
        Harvest(folder)


@pytest.mark.parametrize("name", [RESID, Z])
def test_saelens_store_gets_what_it_gets_from_transformer_lens(llama, llama_oracle, name):
    sae_lens = pytest.importorskip("sae_lens")
    from datasets import Dataset

    def activations(model):
        store = sae_lens.ActivationsStore(
            model=model,
            dataset=Dataset.from_dict({"text": TEXTS}),
            streaming=False,
            hook_name=name,
            hook_head_index=None,
            context_size=16,
            d_in=128,
            n_sequences_in_buffer=8,
            total_training_tokens=256,
            store_batch_size_prompts=4,
            train_batch_size_tokens=32,
            prepend_bos=True,
            normalize_activations="none",
            device=torch.device("cpu"),
            dtype="float32",
        )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return torch.cat([store.next_batch() for _ in range(4)])

    assert_close(activations(llama), activations(llama_oracle))


@pytest.mark.gpu
@pytest.mark.parametrize("pool", [None, "last", "mean"])
def test_harvesting_on_a_gpu(llama, llama_oracle, tmp_path, pool):
    # The stream alone runs inside CUDA graphs, and the other hooks eagerly.
    for folder, names in (("graphs", [RESID]), ("eager", NAMES)):
        harvest = llama.harvest(TEXTS, tmp_path / folder, names, pool=pool, **SMALL)
        assert_matches(harvest, llama_oracle, TEXTS, 1e-3)
    on_device = torch.cat([batch[RESID] for batch in llama.iter_activations(TEXTS, RESID, pool=pool, device="cuda")])
    assert on_device.is_cuda
    assert_close(on_device, harvest[:][RESID], 1e-3)
