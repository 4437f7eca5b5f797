"""The bridge as a guest in the user's process."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from transformer_lens_vllm import VLLMBridge

from ..support import HAS_GPU, ROOT, STARTUP, assert_close, random_tokens

PRE = "blocks.1.hook_resid_pre"
MIB = 2**20


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """These tests judge what a collection frees, so they do without conftest's."""
    gc.unfreeze()


def memory_in_use():
    gc.collect()
    return psutil.Process().memory_info().rss + (torch.cuda.memory_allocated() if HAS_GPU else 0)


def memory_at_rest(tiny):
    """Closing a bridge also frees what earlier tests left in the heap, which would hide the growth and the fall."""
    VLLMBridge.from_pretrained(tiny("gpt2")).close()
    return memory_in_use()


def run_script(folder, source):
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    # When garbage is collected matters to these scripts, so they keep Python's default.
    folders = [each for each in sys.path if each != str(STARTUP)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *folders])}
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, env=environment, timeout=600)
    assert done.returncode == 0, done.stderr[-12000:]
    return done


def test_memory_comes_back_after_close_and_after_a_failed_boot(tiny, tmp_path, llama):
    wrong = tmp_path / "wrong.toml"
    wrong.write_text('schema = 1\nextends = "llama"\nblock.attn = "input_layernorm"\n')
    options, closed = {"kv_cache_memory_bytes": 600 * MIB}, []
    start, children, threads = memory_at_rest(tiny), psutil.Process().children(), threading.active_count()
    for family in ("gpt2", "llama", "gpt_neox"):
        # The bridge and the error both stay referenced, as in a notebook.
        closed.append(VLLMBridge.from_pretrained(tiny(family), **options))
        closed[-1]("w5")
        assert memory_in_use() - start > 500 * MIB
        closed[-1].close()
        with pytest.raises(ValueError, match="boot check") as failure:
            VLLMBridge.from_pretrained(tiny("llama"), overlay=wrong, **options)
        closed.append(failure)
        assert memory_in_use() - start < 300 * MIB
    assert psutil.Process().children() == children
    assert threading.active_count() <= threads + 1


@pytest.mark.slow
@pytest.mark.download
def test_a_real_models_weights_come_back_too(tiny):
    start = memory_at_rest(tiny)
    for _ in range(2):
        with VLLMBridge.from_pretrained("gpt2") as bridge:
            bridge("Hello")
            assert memory_in_use() - start > 450 * MIB
        assert memory_in_use() - start < 250 * MIB


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama"])
def test_nothing_keeps_a_closed_bridges_modules(tiny, family):
    modules = weakref.WeakSet()
    with VLLMBridge.from_pretrained(tiny(family)) as bridge:
        with torch.nn.modules.module.register_module_forward_pre_hook(lambda module, args: modules.add(module)):
            bridge.run_with_cache("w5")
        assert any(list(module.parameters()) for module in modules)
    gc.collect()
    assert not any(list(module.parameters()) for module in modules)


def test_memory_comes_back_after_the_engine_died(tiny):
    def fail(module, args):
        if type(module).__name__ == "LlamaMLP":
            raise torch.OutOfMemoryError("no room")

    start = memory_at_rest(tiny)
    bridge = VLLMBridge.from_pretrained(tiny("llama"), kv_cache_memory_bytes=600 * MIB)
    with torch.nn.modules.module.register_module_forward_pre_hook(fail), pytest.raises(RuntimeError) as death:
        bridge.generate("w5", 2)
    bridge.close()
    assert memory_in_use() - start < 300 * MIB
    assert "died (OutOfMemoryError: no room)" in str(death.value) and "in fail" in str(death.value.__cause__)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_an_error_and_leaves_the_engine_alone(llama, tiny):
    def in_child(answers):
        for call in (lambda: llama([[0, 5]]), lambda: llama.step_counts, lambda: VLLMBridge.from_pretrained(folder)):
            try:
                call()
            except RuntimeError as error:
                answers.put(str(error))
        llama.close()

    folder, expected, context = tiny("gpt2"), llama("w5"), multiprocessing.get_context("fork")
    child = context.Process(target=in_child, args=(answers := context.Queue(),), daemon=True)
    child.start()
    try:
        assert all("forked" in answers.get(timeout=30) for _ in range(3))
        child.join(30)
        assert child.exitcode == 0
    finally:
        child.kill()
        child.join()
    assert torch.equal(llama("w5"), expected)


def test_threads_that_boot_at_once_leave_the_process_as_it_was(tiny, llama):
    def boot_after(seconds):
        time.sleep(seconds)
        return VLLMBridge.from_pretrained(folder)

    folder, before = tiny("llama"), (sys.modules["__main__"], dict(os.environ), torch.set_num_threads)
    with ThreadPoolExecutor(2) as threads:
        bridges = list(threads.map(boot_after, (0, 0.2)))
    assert (sys.modules["__main__"], dict(os.environ), torch.set_num_threads) == before
    for bridge in bridges:
        with bridge:
            assert_close(bridge("w5 w6"), llama("w5 w6"))


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/own", {"pod/memory.max": 300, "pod/memory.current": 280, "pod/own/memory.max": "max"}),
        ("4:memory:/hidden", {"memory/memory.limit_in_bytes": 300, "memory/memory.usage_in_bytes": 280}),
    ],
    ids=["v2", "v1"],
)
def test_a_capture_over_the_containers_limit_is_refused(llama, tmp_path, monkeypatch, membership, files):
    for name, size in files.items():
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{size * MIB if size != 'max' else size}\n")
        path.with_name("memory.stat").write_text(f"inactive_file {30 * MIB}\ntotal_inactive_file {30 * MIB}\n")
    (tmp_path / "membership").write_text(f"3:cpu:/\n{membership}\n")
    monkeypatch.setattr("transformer_lens_vllm._utils.memory._GROUPS", tmp_path)
    monkeypatch.setattr("transformer_lens_vllm._utils.memory._MEMBERSHIP", tmp_path / "membership")
    # On a GPU, idle pinned pages count as free too.
    with pytest.raises(MemoryError, match="on cpu" if HAS_GPU else r"on cpu, where 50\.0 MiB are free"):
        llama.run_with_cache(random_tokens(100, 500), device="cpu", return_type=None)
    assert llama.run_with_cache("w5", device="cpu")[1][PRE].isfinite().all()


def test_a_dropped_bridge_shuts_its_engine_down(tiny):
    before = set(threading.enumerate())
    VLLMBridge.from_pretrained(tiny("gpt2"))("w5")
    (engine,) = [thread for thread in set(threading.enumerate()) - before if thread.name == "tl-vllm-engine"]
    gc.collect()
    engine.join(60)
    assert not engine.is_alive()


@pytest.mark.slow
def test_a_script_may_end_while_a_dropped_bridge_shuts_down(tiny, tmp_path):
    done = run_script(
        tmp_path,
        f"""
        import gc, time
        from transformer_lens_vllm import VLLMBridge
        VLLMBridge.from_pretrained({tiny("llama")!r})("w5")
        gc.collect()
        time.sleep(0.02)
        """,
    )
    assert "terminate called" not in done.stderr


def interrupt_after(seconds):
    threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)).start()


def test_two_hundred_calls_some_interrupted(llama):
    tokens = random_tokens(8, 60)
    first = llama.run_with_cache(tokens, device="cpu")[1]
    kept = {name: value.clone() for name, value in first.items()}
    for call in range(200):
        if call == 40:
            settled = memory_in_use()
        if call % 10:
            cache = llama.run_with_cache(tokens.roll(call), device="cpu", return_type=None)[1]
            continue
        # In turn: in the middle of the engine's work, and inside a hook that would never return.
        stuck = [(PRE, lambda x, hook: time.sleep(600))] if call % 20 else []
        with pytest.raises(KeyboardInterrupt):
            interrupt_after(0.002 * call + 0.01)
            while True:
                llama.generate(tokens, 400, stop_at_eos=False, return_cache=True, names_filter=PRE, fwd_hooks=stuck)
    # Each cache is 20 MiB, so keeping one in ten would show.
    assert memory_in_use() - settled < 150 * MIB
    assert all(torch.equal(first[name], kept[name]) for name in kept)
    assert_close(cache[PRE], llama.run_with_cache(tokens.roll(199))[1][PRE], 1e-5)


@pytest.mark.slow
def test_plain_vllm_and_hugging_face_behave_as_if_we_were_not_there(tiny, tmp_path):
    done = run_script(
        tmp_path,
        f"""
        import gc, os, random
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        import torch, transformers
        transformers.logging.disable_progress_bar()
        model = transformers.AutoModelForCausalLM.from_pretrained({tiny("llama")!r})
        ids = torch.tensor([[0, 5, 6]])
        expected = model(ids).logits
        import transformer_lens
        torch.manual_seed(3), random.seed(3)
        draws = torch.rand(1).item(), random.random()
        environment, threads, bases = dict(os.environ), torch.get_num_threads(), type(model.model).__mro__

        from transformer_lens_vllm import VLLMBridge
        torch.manual_seed(3), random.seed(3)
        bridge = VLLMBridge.from_pretrained({tiny("llama")!r}, model_impl="transformers")
        reply = bridge.generate(ids, 4, do_sample=False, stop_at_eos=False)[0, 3:].tolist()
        assert (torch.rand(1).item(), random.random()) == draws
        assert not (changed := dict(os.environ).items() ^ environment.items()), changed
        assert (torch.get_num_threads(), type(model.model).__mro__) == (threads, bases)
        assert torch.equal(model(ids).logits, expected)
        assert torch.equal(transformers.AutoModelForCausalLM.from_pretrained({tiny("llama")!r})(ids).logits, expected)
        print("so far, silence", flush=True)

        from vllm import LLM, SamplingParams
        def plain():
            memory = {{"kv_cache_memory_bytes": 2**26, "gpu_memory_utilization": 0.01}}
            return LLM({tiny("llama")!r}, dtype="float32", enforce_eager=True, **memory)
        def continuation(llm):
            params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
            return list(llm.generate({{"prompt_token_ids": ids[0].tolist()}}, params)[0].outputs[0].token_ids)
        beside = plain()
        assert continuation(beside) == reply
        assert beside.apply_model(lambda model: "forward" in vars(model.model.layers[0])) == [False]
        beside.llm_engine.engine_core.shutdown()
        del beside
        gc.collect()
        assert bridge.generate(ids, 4, do_sample=False, stop_at_eos=False)[0, 3:].tolist() == reply
        after = plain()
        bridge.close()
        assert continuation(after) == reply
        """,
    )
    assert done.stdout.startswith("so far, silence")


@pytest.mark.slow
def test_a_script_with_no_main_guard_and_a_worker_process_runs_once_and_quietly(tiny, tmp_path):
    done = run_script(
        tmp_path,
        f"""
        from transformer_lens_vllm import VLLMBridge
        print("started")
        bridge = VLLMBridge.from_pretrained({tiny("gpt2")!r}, distributed_executor_backend="mp")
        print(bridge.run_with_hooks("w5", fwd_hooks=[("hook_embed", lambda x, hook: 2 * x)]).shape)
        """,
    )
    assert done.stdout.splitlines() == ["started", "torch.Size([1, 2, 320])"]
    assert "Loading the weights" not in done.stderr


@pytest.mark.slow
def test_a_notebook_with_a_hook_defined_in_a_cell(tiny):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))

    cells = [
        f"from transformer_lens_vllm import VLLMBridge\nbridge = VLLMBridge.from_pretrained({tiny('gpt2')!r})",
        "seen = []\ndef hook(x, hook):\n    seen.append(x.shape[1])\n    print('in the hook')",
        "bridge.run_with_hooks('w5 w6', fwd_hooks=[('hook_embed', hook)]);",
        "await bridge.agenerate('w5', 2, stop_at_eos=False, fwd_hooks=[('hook_embed', hook)])",
        "assert seen == [3, 2, 1]",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.execute(notebook, timeout=300, cwd=ROOT)
    assert "Reading the config" in str(notebook.cells[0].outputs)
    assert notebook.cells[2].outputs[0].text == "in the hook\n"
