"""`VLLMBridge.connect`, against a real server's process."""

import asyncio
import ctypes
import json
import os
import socket
import struct
import subprocess
import sys
import time
from typing import Any

import httpx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from transformer_lens_vllm import VLLMBridge, edits, patching, readouts
from transformer_lens_vllm.harvest import Harvest
from transformer_lens_vllm.protocol.ops import CallbackOp
from transformer_lens_vllm.transport import rank_messages, web, wire
from transformer_lens_vllm.transport.client import Client
from transformer_lens_vllm.transport.messages import PREFIX, HasUpload, ReadWeight, Request, RunJob
from transformer_lens_vllm.transport.web import WebCarrier

from ..support import HAS_GPU, ROOT, assert_close, random_tokens, random_vector, relative_error
from ..support.generation import GREEDY
from ..support.saes import random_sae
from ..support.serving import have_ended, running_server, wait_until

pytestmark = pytest.mark.slow
PRE, POST, PATTERN = "blocks.1.hook_resid_pre", "blocks.3.hook_resid_post", "blocks.2.attn.hook_pattern"
V, TOKENS = random_vector(128), random_tokens(2, 6)
STEER = [(PRE, edits.Add(V, 0.3))]


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    import peft
    import transformers

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tiny("llama")), config)
    model.save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
    return model, folder


@pytest.fixture(scope="module")
def server(tiny):
    limits = ["--hook-timeout", 4, "--max-upload-bytes", 3_000_000, "--max-capture-bytes", 200_000_000]
    options = ["--vllm", "block_size=32", "--max-body-bytes", 3_000_000]
    with running_server(tiny("llama"), "--api-key", "one", "--api-key", "two", *limits, *options) as server:
        yield server


@pytest.fixture
def remote(server):
    with VLLMBridge.connect(server.url, api_key="one") as bridge:
        yield bridge


@pytest.mark.timeout(1800)
def test_parity_edits_hooks_generation_gradients_and_weights_pass_from_a_client_with_no_vllm(tiny):
    with (
        running_server(tiny("llama"), "--vllm", "block_size=32", "--allow-weight-edits") as llama,
        running_server(tiny("gpt2"), "--allow-weight-edits") as gpt2,
    ):
        environment = os.environ | {"TESTS_SERVERS": json.dumps({"llama": llama.url, "gpt2": gpt2.url})}
        names = """
            bridge/test_parity bridge/test_hooks edits/test_edits generation/test_generate gradients/test_gradients
            weights/test_weights weights/test_weight_tensors weights/test_own_results
        """.split()
        files = [f"tests/{name}.py" for name in names]
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not local", *files]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-8000:]
        assert int(done.stdout.rpartition(" passed")[0].split()[-1]) > 220


def test_readouts_scores_sweeps_saes_and_async_calls_equal_a_local_bridges(remote, llama):
    sae = random_sae(POST)
    named = {
        "probe": readouts.Linear(POST, V),
        "sae": readouts.Features(POST, sae, top_k=4),
        "lens": readouts.TopTokens(PRE),
    }

    async def concurrently(bridge):
        caches = await asyncio.gather(*(bridge.arun_with_cache(row[None], names_filter=POST) for row in TOKENS))
        steps = [step async for step in bridge.astream(TOKENS[:1], PATTERN, readouts=named, **GREEDY)]
        return [cache[POST] for _, cache in caches] + [x for step in steps for x in step.activations.values()]

    def results(bridge):
        yield bridge.run_with_saes(TOKENS, saes=[sae.to(bridge.cfg.device)])
        with bridge.hooks(STEER):
            yield from bridge.run_with_cache(["w5 w6", "w7"], readouts=named, return_type=None)[1].values()
            yield bridge.score(["w5 w6", "w7"], [" w8 w9", " w10"])
            yield bridge.generate(TOKENS, 20, stop_when=named["probe"].above(0.0), **GREEDY)
            yield bridge.top_activations(TOKENS.tolist(), named["sae"], k=3).values
            yield from asyncio.run(concurrently(bridge))
        yield patching.get_act_patch_resid_pre(bridge, TOKENS.flip(1), bridge.run_with_cache(TOKENS)[1], torch.std)

    with torch.no_grad():
        for ours, expected in zip(list(results(remote)), list(results(llama)), strict=True):
            assert_close(ours, expected)
    assert "".join(remote.generate_stream("w5", 6, 2, **GREEDY)) == llama.generate("w5", 6, **GREEDY)


def test_a_large_result_that_comes_in_parts_equals_a_local_bridges(remote, llama):
    lengths = torch.randint(1, 200, (260,), generator=torch.Generator().manual_seed(0)).tolist()
    prompts = [random_tokens(length, seed=seed).tolist() for seed, length in enumerate(lengths)]
    names = ["blocks.0.hook_resid_pre", "blocks.0.attn.hook_z"]

    def results(bridge):
        yield from bridge.run_with_cache(prompts, names_filter=names, return_type=None)[1].values()
        yield from (batch[names[1]] for batch in bridge.iter_activations(prompts, names, batch_tokens=10**5))

    before = remote.step_counts.direct
    for ours, expected in zip(list(results(remote)), list(results(llama)), strict=True):
        assert_close(ours, expected)
    assert remote.step_counts.direct >= before + 2 * sum(lengths) // 4096


def test_every_stream_has_its_last_rows(remote):
    async def stream():
        return [step.activations[PRE] async for step in remote.astream(TOKENS[:1], PRE, max_new_tokens=8, **GREEDY)]

    assert {len(asyncio.run(stream())) for _ in range(20)} == {8}


def test_a_harvest_names_the_checkpoint_as_a_local_one_does(remote, llama, tmp_path):
    for name, bridge in {"remote": remote, "local": llama}.items():
        bridge.harvest(["w5 w6", "w7"], tmp_path / name, POST, verbose=False)
    ours, expected = (json.loads((tmp_path / name / "manifest.json").read_text()) for name in ("remote", "local"))
    assert ours["settings"] == expected["settings"] and "checkpoint" in ours["settings"]["digests"]
    assert_close(*(Harvest(tmp_path / name)[0][POST] for name in ("remote", "local")))


def test_an_adapter_is_named_and_never_located(tiny, adapter):
    (model, folder), request = adapter, {"prompt": TOKENS[0].tolist(), "max_tokens": 0, "echo": True, "logprobs": 0}
    # On a GPU, vLLM's LoRA runs in half precision alone.
    tolerance = 0.03 if HAS_GPU else 1e-4
    with running_server(tiny("llama"), "--lora", f"tuned={folder}") as server, VLLMBridge.connect(server.url) as remote:
        assert_close(remote(TOKENS, lora="tuned"), model(TOKENS).logits, tolerance)
        assert relative_error(remote(TOKENS), model(TOKENS).logits) > 0.1
        with pytest.raises(ValueError, match="--lora"):
            remote(TOKENS, lora=folder)
        reply = httpx.post(f"{server.url}/v1/completions", json=request | {"model": "tuned"}).json()
    expected = model(TOKENS).logits[0, :-1].log_softmax(-1).gather(1, TOKENS[0, 1:, None])[:, 0]
    assert_close(torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"][1:]), expected, tolerance)


def test_weight_edits_need_the_servers_consent(server, remote, llama_oracle):
    with pytest.raises(NotImplementedError, match="--allow-weight-edits"):
        remote.blocks[1].mlp.W_out.data -= 1
    assert httpx.post(f"{server.url}{PREFIX}/WriteWeights", headers={"x-api-key": "one"}).status_code == 404
    assert_close(remote.W_out, llama_oracle.W_out)
    assert_close(remote(TOKENS), llama_oracle(TOKENS))


def test_a_wrong_url_or_key_says_so(server, remote):
    assert VLLMBridge.connect(f"{server.url}/v1/", "two").cfg.d_model == 128
    for url, key, error, message in [
        (server.url, None, PermissionError, "api_key"),
        (server.url, "three", PermissionError, "api_key"),
        (server.url, "one\r\nX: y", ValueError, "printable"),
        (server.url.removeprefix("http://"), "one", ValueError, "http://"),
        (f"{server.url}/elsewhere", "one", ConnectionError, "no `tl-vllm serve`"),
    ]:
        with pytest.raises(error, match=message):
            VLLMBridge.connect(url, key)
    with_hooks = RunJob(example_specs(remote)[1], 1)
    with pytest.raises(PermissionError), WebCarrier(server.url, "three").exchange(with_hooks, None):
        pytest.fail("the WebSocket opened")
    remote.close()
    with pytest.raises(RuntimeError, match="closed"):
        remote(TOKENS)


def test_keys_share_no_prefixes_or_uploads_and_each_keeps_its_own(server, remote, llama_oracle):
    tokens, weights = random_tokens(1, 150, seed=3), [random_vector(128, 2500, seed=seed) for seed in range(3)]
    probes = [readouts.Linear(POST, weight) for weight in weights]

    def n_run(bridge):
        before = bridge.step_counts.tokens
        bridge(tokens, positions=[-1])
        return bridge.step_counts.tokens - before

    def uploaded(key):
        return [Client(WebCarrier(server.url, key)).ask(HasUpload(probe._op.weights.key)) for probe in probes]

    with VLLMBridge.connect(server.url, "two") as other:
        assert [n_run(remote), n_run(remote), n_run(other)] == [150, 150 % 32, 150]
    x = llama_oracle.run_with_cache(TOKENS)[1][POST]
    for number in (0, 1, 2, 0):
        assert_close(remote.run_with_cache(TOKENS, readouts={"a": probes[number]})[1]["a"], x @ weights[number])
    assert (uploaded("one"), uploaded("two")) == ([True, False, True], [False] * 3)
    with pytest.raises(ValueError, match="--max-upload-bytes"):
        remote.run_with_cache(TOKENS, readouts=dict(zip("abc", probes, strict=True)))


def test_a_call_past_a_limit_is_told_its_flag(remote):
    large, looks = edits.Add(torch.zeros(12, 500, 128)), (POST, lambda x, hook: None)
    calls = [
        ("--max-capture-bytes", lambda: remote(random_tokens(400, 500))),
        ("--max-capture-bytes", lambda: remote(random_tokens(60, 500), None, fwd_hooks=[(PATTERN, looks[1])])),
        ("--max-upload-bytes", lambda: remote.run_with_cache(TOKENS, readouts={"a": wide})),
        ("--max-body-bytes", lambda: remote(random_tokens(12, 500), fwd_hooks=[(PRE, large)])),
        ("--max-body-bytes", lambda: remote(random_tokens(12, 500), fwd_hooks=[(PRE, large), looks])),
        ("--max-prompts", lambda: remote([[5]] * 70_000, return_type=None)),
    ]
    wide = readouts.Linear(POST, torch.ones(128, 6000))
    for flag, call in calls:
        with pytest.raises(ValueError, match=flag):
            call()
    assert remote(TOKENS).shape == (2, 6, 320)


def test_a_hook_that_hangs_fails_its_own_call_alone(server, remote, llama_oracle):
    def hang(x, hook):
        time.sleep(5)
        return x * 0

    with pytest.raises(TimeoutError, match="--hook-timeout"):
        remote(TOKENS, fwd_hooks=[(PRE, hang)])
    assert_close(remote(TOKENS), llama_oracle(TOKENS))


def test_a_hook_may_read_weights(remote, llama_oracle):
    seen = []
    remote(TOKENS, fwd_hooks=[(PRE, lambda x, hook: seen.append(remote.blocks[2].attn.W_O))])
    assert_close(seen[0], llama_oracle.W_O[2])


@pytest.mark.parametrize("hooks", [[], [(PRE, lambda x, hook: None)]], ids=["http", "websocket"])
def test_a_cancelled_call_frees_its_work(server, remote, hooks):
    async def cancel():
        call = asyncio.ensure_future(remote.agenerate(random_tokens(32, 4), 500, fwd_hooks=hooks, **GREEDY))
        await asyncio.to_thread(wait_until, lambda: server.metric("vllm:num_requests_running"))
        call.cancel()
        await asyncio.wait([call])

    before = remote.step_counts.tokens
    asyncio.run(cancel())
    server.wait_until_idle()
    assert remote.step_counts.tokens - before < 32 * 400


@pytest.mark.parametrize("n_tokens", [64, 1], ids=["in pieces", "scheduled"])
def test_a_large_job_holds_up_neither_a_small_one_nor_a_hook(server, remote, llama_oracle, n_tokens):
    async def race():
        prompts = random_tokens(20_000, n_tokens)
        start = remote.arun_with_cache if n_tokens > 1 else remote.agenerate
        options = {"names_filter": POST, "pos_slice": -1, "return_type": None} if n_tokens > 1 else GREEDY
        before, large = remote.step_counts.tokens, asyncio.ensure_future(start(prompts, **options))
        await asyncio.to_thread(wait_until, lambda: large.done() or remote.step_counts.tokens > before)
        for hooks in ([], [(PRE, lambda x, hook: x * 2)]):
            assert_close(remote(TOKENS, fwd_hooks=hooks), llama_oracle.run_with_hooks(TOKENS, hooks))
        assert remote.step_counts.tokens - before < 20_000 * max(n_tokens, 10) / 2 and not large.done()
        large.cancel()

    asyncio.run(race())
    server.wait_until_idle()


def example_specs(bridge):
    hooks = [(PRE, edits.PerPrompt([edits.When(V, 0.0, edits.Clamp(V, 1.0, positions=[1, 3])), None]))]
    probe, generation = readouts.Linear(POST, V), {"logprobs": 1, "stop_strings": "w5", "return_cache": True}
    specs, backend = [], bridge._context.backend
    backend.submit = lambda spec, *args, submit=backend.submit: (specs.append(spec), submit(spec, *args))[1]
    bridge.run_with_cache(TOKENS, names_filter=[POST, PATTERN], fwd_hooks=hooks, pos_slice=[2, 0])
    bridge.run_with_cache(TOKENS, return_type="loss", readouts={"a": probe, "b": readouts.TopTokens(PRE)})
    bridge.generate(TOKENS, 3, fwd_hooks=STEER, names_filter=POST, stop_when=probe.above(9.0), **generation)
    bridge.score(["w5 w6", "w7"], [" w8 w9", " w10"])
    bridge(TOKENS, position_ids=torch.arange(6), logit_tokens=[1, 2], fwd_hooks=[(PATTERN, edits.Scale(0.5))])
    return specs


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(len(value), 3)):
            yield from places(value[key], (*path, key))


ODD = [0, 1, 2, 3, 7, -1, 600, 2**31, 2**40, 2**64 - 1, -(2**63), 0.0, 1e-300, 1e300, float("nan"), float("inf")]
ODD += [None, True, False, "", "mean", "loss", "set", "matmul", "cuda:7", POST, PATTERN, "unembed.hook_out"]
ODD += [[], [0], [1, 1], [0, 600, None], {}, torch.ones(1, 1, 128), torch.ones(0, 0), torch.ones(3).long()]


def test_no_job_gives_a_server_error_or_harms_the_next(server, remote, llama_oracle):
    encodings = [b"".join(wire.pieces(RunJob(spec, 0))) for spec in example_specs(remote)]
    statuses = []

    @settings(max_examples=800)
    @given(st.sampled_from(encodings), st.randoms(use_true_random=True))
    def send(data, random):
        message = wire.parse(data, Any)
        *path, last = random.choice(list(places(message))[1:])
        holder = message
        for key in path:
            holder = holder[key]
        alike = [each for each in ODD if type(each) is type(holder[last])]
        holder[last] = random.choice(alike if alike and random.random() < 0.8 else ODD)
        data = b"".join(wire.pieces(message))
        if random.random() < 0.1:
            at = random.randrange(len(data))
            data = data[:at] + random.randbytes(random.randrange(3)) + data[at + random.choice([1, len(data)]) :]
        reply = http.post("/Upload" if random.random() < 0.03 else "/RunJob", content=data)
        assert reply.status_code < 500, reply.text
        statuses.append(reply.status_code)

    with httpx.Client(base_url=server.url + PREFIX, headers={"Authorization": "Bearer one"}, timeout=60) as http:
        send()
        for name in ("nothing", "\0", "../x"):
            assert http.post("/ReadWeight", content=b"".join(wire.pieces(ReadWeight(name)))).status_code == 422
    assert statuses.count(200) > 80 and statuses.count(422) > 80
    assert_close(remote(TOKENS), llama_oracle(TOKENS))


@pytest.mark.parametrize("answer", [torch.ones(12, 3), torch.ones(12, 128).long(), "text", [True]], ids=range(4))
def test_an_answer_that_is_not_the_hooks_rows_fails_the_job_alone(server, remote, llama_oracle, answer):
    spec = replace(example_specs(remote)[1], writes={PRE: [CallbackOp(0)]})
    client = Client(WebCarrier(server.url, "one"))
    with pytest.raises(ValueError, match="must answer with"):
        client.ask(RunJob(spec, 1), lambda reply: answer)
    assert_close(remote(TOKENS), llama_oracle(TOKENS))


def test_the_server_takes_no_request_that_is_meant_for_ranks(server, remote, llama_oracle):
    kinds = [kind for kind in Request.__subclasses__() if kind.__module__ == rank_messages.__name__]
    write = rank_messages.WriteShard("blocks.1.mlp.W_out", torch.zeros_like(llama_oracle.W_out[1]), False)
    body = b"".join(wire.pieces(write))
    with httpx.Client(base_url=server.url + PREFIX, headers={"Authorization": "Bearer one"}) as http:
        assert {http.post(f"/{kind.__name__}", content=body).status_code for kind in kinds} == {404}
        assert http.post("/ReadWeight", content=body).status_code == 422
    assert_close(remote(TOKENS), llama_oracle(TOKENS))


def test_a_request_that_is_not_counted_must_be_small(server):
    client = Client(WebCarrier(server.url, "one"))
    with pytest.raises(ValueError, match="65,536 bytes"):
        client.ask(HasUpload("0" * 2**16))
    assert client.ask(HasUpload("0")) is False


def test_a_job_is_refused_in_the_same_words_as_by_a_local_backend(remote, llama):
    spec = example_specs(remote)[1]
    errors = []
    for bridge in (remote, llama):
        with pytest.raises(ValueError, match="its first layer") as caught:
            bridge._context.backend.submit(replace(spec, first_layer=99), (), True).result()
        errors.append(str(caught.value))
    assert errors[0] == errors[1]
    with pytest.raises(ValueError, match="64 bits"):
        remote._context.backend.submit(replace(spec, first_layer=2**70), (), True).result()


def drop_all_packets(stream):
    """From now on this socket hears nothing, as if its peer's host had vanished."""
    so_attach_filter, return_nothing = 26, ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
    stream.setsockopt(socket.SOL_SOCKET, so_attach_filter, struct.pack("HL", 1, ctypes.addressof(return_nothing)))


@pytest.mark.parametrize("n_callbacks", [0, 1], ids=["http", "websocket"])
def test_a_host_that_vanishes_ends_the_call(server, remote, monkeypatch, n_callbacks):
    assert web._PROBES["TCP_KEEPIDLE"] + web._PROBES["TCP_KEEPINTVL"] * web._PROBES["TCP_KEEPCNT"] < 60
    monkeypatch.setattr(web, "_PROBES", dict.fromkeys(web._PROBES, 1))
    monkeypatch.setattr(web, "_UNACKNOWLEDGED", {"TCP_USER_TIMEOUT": 2000})
    spec = example_specs(remote)[2]
    spec = replace(spec, captures=[], generation=replace(spec.generation, streams=True, stop_when=None))
    spec = replace(spec, generation=replace(spec.generation, max_new_tokens=500, stop_strings=(), stop_tokens=set()))
    opened = []
    with pytest.raises(ConnectionError, match="cannot be reached"):
        Client(WebCarrier(server.url, "one")).ask(
            RunJob(spec, n_callbacks), lambda reply: drop_all_packets(opened[0]), opened.append
        )


def test_calls_fail_and_no_front_end_is_left_once_the_engine_is_killed(server, remote):
    """It ends this module's server."""
    front_ends = server.front_ends()
    request = {"prompt": [5], "max_tokens": 500, "n": 500, "ignore_eos": True, "stream": True}
    with httpx.stream("POST", f"{server.url}/v1/completions", json=request, headers={"x-api-key": "one"}) as stream:
        with pytest.raises(ConnectionError):
            remote(TOKENS, fwd_hooks=[(PRE, lambda x, hook: server.process.kill())])
        assert b"engine has ended" in stream.read()
    wait_until(lambda: have_ended(front_ends))
