"""The `lens` field, presets and named SAEs on a real server, against TransformerLens."""

import asyncio
import json
import random
import re
import resource
import signal
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import httpx
import openai
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from transformer_lens_vllm import edits

from ..support import assert_close, random_tokens, random_vector
from ..support.saes import random_sae
from ..support.serving import decoded, encoded, have_ended, running_server, wait_until

pytestmark = pytest.mark.slow
PRE, POST, PATTERN = "blocks.1.hook_resid_pre", "blocks.3.hook_resid_post", "blocks.2.attn.hook_pattern"
RESULT, LOGITS = "blocks.2.attn.hook_result", "unembed.hook_out"
V, W = random_vector(128), random_vector(128, 3, seed=1) / 10
PROMPT, KEY = random_tokens(7).tolist(), {"Authorization": "Bearer one"}
PRESET = [("blocks.2.hook_resid_pre", edits.Add(random_vector(128, seed=2), 0.5))]
COUNTING = """
import gc, os, resource, signal
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
def count(*_):
    owners = [each for each in gc.get_objects() if type(each).__name__ == "CaptureBuffers"]
    os.write(1, b"live buffers: %d\\n" % sum(len(each.buffers) for each in owners))
# Triton's compiler takes SIGUSR1 for itself.
signal.signal(signal.SIGRTMIN + 3, count)
gc.disable()
"""
PROBE = {"kind": "linear", "hook": POST, "weight": encoded(W)}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    edits.save(folder / "calm.safetensors", PRESET)
    random_sae(POST).save_model(folder / "sae")
    named = ["--preset", f"calm={folder}/calm.safetensors", "--sae", f"top={folder}/sae", "--served-model-name", "tiny"]
    options = ["--api-key", "one", "--vllm", "max_num_seqs=32", "--api-server-count", 2]
    with running_server(tiny("llama"), *named, *options, before=COUNTING) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="one", max_retries=0) as client:
        yield client


def body(lens, **options):
    usual = {"model": "tiny", "prompt": PROMPT, "max_tokens": 5, "temperature": 0, "ignore_eos": True}
    return usual | {"return_token_ids": True, "lens": lens} | options


def complete(client, lens, stream=False, **options):
    given = body(lens, **options)
    return client.completions.create(model=given["model"], prompt=given["prompt"], stream=stream, extra_body=given)


def activations(choice):
    return {name: decoded(x) for name, x in choice.lens["activations"].items()}


def expected_of(oracle, tokens, hooks=()):
    """Logits and every hook, as `[pos, ...]`."""
    with torch.no_grad(), oracle.hooks(list(hooks)):
        logits, cache = oracle.run_with_cache(torch.tensor([tokens]))
    return logits[0], {name: x[0].transpose(0, 1) if name == PATTERN else x[0] for name, x in cache.items()}


def test_front_ends_draw_their_own_samples(server):
    """It comes first, while their generators are as they were forked."""
    samples = []
    for number in range(2):
        with server.only_front_end(number):
            reply = httpx.post(f"{server.url}/v1/completions", json=body(None, temperature=2), headers=KEY, timeout=60)
        samples.append(reply.json()["choices"][0]["token_ids"])
    assert samples[0] != samples[1]


EDITS = {
    "add": ({"op": "add", "value": encoded(V), "scale": 0.4}, edits.Add(V, 0.4)),
    "lists": ({"op": "add", "value": V.tolist(), "norm_match": True}, edits.Add(V, norm_match=True)),
    "generated": ({"op": "add", "value": encoded(V), "positions": "generated"}, edits.Add(V, positions=slice(7, None))),
    "set": ({"op": "set", "value": encoded(V), "positions": [1, -1]}, edits.Set(V, [1, 6])),
    "scale": ({"op": "scale", "value": 2, "positions": {"start": -3, "step": 2}}, edits.Scale(2.0, slice(4, None, 2))),
    "project": ({"op": "project_out", "value": encoded(V)}, edits.ProjectOut(V)),
    "clamp": (
        {"op": "clamp", "value": encoded(V), "min": 1, "read": W[:, 0].tolist(), "bias": 0.5},
        edits.Clamp(V, 1.0, read=W[:, 0], bias=0.5),
    ),
    "when": (
        {"op": "add", "value": encoded(V), "when": {"direction": W[:, 1].tolist(), "above": 0}},
        edits.When(W[:, 1], 0.0, edits.Add(V)),
    ),
}


@pytest.mark.parametrize(("given", "edit"), EDITS.values(), ids=EDITS)
def test_each_edit_steers_the_reply_and_its_capture(client, llama_oracle, given, edit):
    (choice,) = complete(client, {"edits": [{"hook": PRE, **given}], "capture": [POST]}).choices
    logits, expected = expected_of(llama_oracle, PROMPT + choice.token_ids, [(PRE, edit)])
    assert choice.token_ids == logits[6:-1].argmax(-1).tolist()
    assert_close(activations(choice)[POST], expected[POST])


def test_each_choice_has_its_own_captures_and_readouts(client, llama_oracle):
    capture = [PATTERN, LOGITS, {"hook": PRE, "positions": [8, 0]}, {"hook": "blocks.0.hook_out", "positions": -1}]
    readouts = {
        "probe": PROBE | {"bias": [1, 2, 3], "positions": "generated"},
        "sae": {"kind": "features", "sae": "top", "top_k": 4},
        "lens": {"kind": "top_tokens", "hook": POST, "k": 2, "positions": "prompt"},
    }
    prompts, lens = [PROMPT, PROMPT[:4]], {"capture": capture, "readouts": readouts}
    reply = complete(client, lens, prompt=prompts, n=2, temperature=1, seed=0, model="calm")
    assert reply.model == "calm" and len({tuple(choice.token_ids) for choice in reply.choices}) == 4
    for choice in reply.choices:
        prompt, ours = prompts[choice.index // 2], activations(choice)
        logits, expected = expected_of(llama_oracle, prompt + choice.token_ids, PRESET)
        n, features = len(prompt), random_sae(POST).encode(expected[POST]).topk(4)
        assert_close(ours[PATTERN], expected[PATTERN])
        assert_close(ours[LOGITS], logits)
        assert_close(ours[PRE], expected[PRE][[0, 8]])
        assert_close(ours["blocks.0.hook_out"], expected[PRE][[n - 1]])
        assert_close(ours["probe"], expected[POST][n:] @ W + torch.tensor([1, 2, 3]))
        assert_close(ours["sae.values"], features.values)
        assert torch.equal(ours["sae.indices"], features.indices)
        assert torch.equal(ours["lens.indices"], logits[:n].topk(2).indices)
        assert choice.lens["positions"][PRE] == [0, 8] and PATTERN not in choice.lens["positions"]


@pytest.mark.parametrize("usage", [False, True])
def test_each_chunk_of_a_chat_has_the_rows_of_its_own_token(client, llama_oracle, usage):
    lens = {"capture": [POST], "readouts": {"probe": PROBE | {"positions": "generated"}}}
    options = {"n": 3, "seed": 0, "stream": True, "stream_options": {"include_usage": usage}}
    # The newer field overrides the older.
    options |= {"max_completion_tokens": 6, "max_tokens": 0}
    extra = {"lens": lens, "return_token_ids": True, "ignore_eos": True}
    messages = [{"role": "user", "content": "w5 w6"}]
    chunks = list(client.chat.completions.create(model="calm", messages=messages, **options, extra_body=extra))
    assert [chunk.usage is not None for chunk in chunks] == [False] * 21 + [True] * usage
    assert {chunk.model for chunk in chunks} == {"calm"}
    for index in range(3):
        own = [choice for chunk in chunks for choice in chunk.choices if choice.index == index][1:]
        prompt, rows = chunks[0].prompt_token_ids, list(map(activations, own))
        expected = expected_of(llama_oracle, prompt + [choice.token_ids[0] for choice in own], PRESET)[1][POST]
        assert [len(each[POST]) for each in rows] == [len(prompt) + 1, 1, 1, 1, 1, 1]
        assert_close(torch.cat([each[POST] for each in rows]), expected)
        assert_close(torch.cat([each["probe"] for each in rows]), expected[len(prompt) :] @ W)


@pytest.mark.parametrize("stream", [False, True])
def test_rows_end_where_the_reply_does(client, llama_oracle, stream):
    def run(lens=None, **options):
        reply = complete(client, {"readouts": {"probe": PROBE}} | (lens or {}), stream, **{"max_tokens": 12} | options)
        choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
        tokens = [token for choice in choices for token in choice.token_ids]
        assert (
            "stop" in options or "echo" in options or "".join(each.text for each in choices).endswith(f"w{tokens[-1]}")
        )
        return tokens, torch.cat([activations(choice)["probe"] for choice in choices]), choices[-1]

    free, rows, _ = run()
    assert_close(rows, expected_of(llama_oracle, PROMPT + free)[1][POST] @ W)
    highest = int(rows[7:-2, 1].argmax())
    stop_when = {"readout": "probe", "above": float(rows[7 + highest, 1]) - 1e-3, "index": 1}
    tokens, own, last = run({"stop_when": stop_when})
    assert (tokens, last.finish_reason, last.stop_reason) == (free[: highest + 1], "stop", "stop_when")
    assert_close(own, rows[: 8 + highest])
    tokens, own, last = run(stop=f" w{free[3]} w")
    assert last.finish_reason == "stop" and len(tokens) <= 5
    assert_close(own, rows[: 7 + len(tokens)])
    assert_close(run(max_tokens=0, echo=True)[1], rows[:7])


def test_a_hook_behind_a_flag_needs_only_its_name(client, llama_oracle):
    (choice,) = complete(client, {"capture": [RESULT]}).choices
    z = expected_of(llama_oracle, PROMPT + choice.token_ids)[1]["blocks.2.attn.hook_z"]
    assert_close(activations(choice)[RESULT], torch.einsum("phd,hdm->phm", z, llama_oracle.W_O[2]))


def test_the_schema_describes_the_field(server):
    schemas = httpx.get(f"{server.url}/openapi.json", headers=KEY).json()["components"]["schemas"]
    assert all("lens" in schemas[name]["properties"] for name in ("LensCompletionRequest", "LensChatRequest"))
    assert set(schemas["Lens"]["properties"]) == {"edits", "capture", "readouts", "stop_when"}
    assert "activations" in schemas["LensResult"]["properties"]


BAD = {
    "misspelt field": ({"captures": [POST]}, "captures"),
    "misspelt hook": ({"capture": ["blocks.3.hook_resid_pots"]}, POST),
    "twice": ({"capture": [POST, {"hook": POST, "positions": 0}]}, "twice"),
    "beyond": ({"capture": [{"hook": POST, "positions": 12}]}, "position 12"),
    "nothing": ({"edits": [{"hook": PRE, "op": "set", "value": 0, "positions": {"start": 50}}]}, "selects none"),
    "width": ({"edits": [{"hook": PRE, "op": "add", "value": [1, 2]}]}, r"\(128,\)"),
    "ragged": ({"edits": [{"hook": PRE, "op": "add", "value": [[1], [1, 2]]}]}, "rows of one length"),
    "short data": ({"edits": [{"hook": PRE, "op": "add", "value": encoded(V) | {"shape": [129]}}]}, "512 bytes"),
    "another op's field": ({"edits": [{"hook": PRE, "op": "set", "value": 0, "scale": 2}]}, "scale"),
    "logits": ({"edits": [{"hook": LOGITS, "op": "scale", "value": 2}]}, "logit_bias"),
    "a path": ({"readouts": {"a": {"kind": "features", "sae": "/tmp"}}}, "--sae"),
    "no readout": ({"stop_when": {"readout": "probe", "above": 0}}, "not among"),
    "index": ({"readouts": {"a": PROBE}, "stop_when": {"readout": "a", "above": 0, "index": 3}}, "from 0 to 2"),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("lens", "message"), BAD.values(), ids=BAD)
def test_a_bad_lens_is_refused_before_any_stream_begins(client, lens, message, stream):
    with pytest.raises((openai.BadRequestError, openai.UnprocessableEntityError), match=message):
        complete(client, lens, stream)


numbers = st.sampled_from([0, 1, -1, 2, 0.5, 1e38, -1e300, 2**70])
indices = st.integers(-9, 14) | st.sampled_from([2**31 - 1, 2**64])
hooks = st.sampled_from([PRE, POST, PRE, POST, PATTERN, RESULT, LOGITS, "embed.hook_in", "blocks.0.ln1.hook_scale", ""])
shapes = st.sampled_from([(128,), (128,), (128, 2), (), (0,), (4, 1), (2, 128), (1, 12, 128), (1, 1, 1, 1, 1)])
tensors = st.builds(lambda shape, x: encoded(torch.full(shape, x)), shapes, st.floats(width=32)) | numbers
tensors |= st.recursive(numbers | st.none(), lambda inner: st.lists(inner, max_size=2), max_leaves=4)
slices = st.fixed_dictionaries({}, optional=dict.fromkeys(["start", "stop", "step"], indices))
positions = {"positions": indices | st.lists(indices, max_size=3) | slices | st.sampled_from(["prompt", "generated"])}


def having(required, **optional):
    given = {name: st.just(each) if isinstance(each, str) else each for name, each in required.items()}
    return st.fixed_dictionaries(given, optional=optional)


edit = {"hook": hooks, "value": tensors}
shared = {"when": having({"direction": tensors, "above": numbers}), **positions}
any_edit = (
    having({**edit, "op": "add"}, scale=numbers, norm_match=st.booleans(), **shared)
    | having({**edit, "op": st.sampled_from(["set", "scale", "project_out"])}, **shared)
    | having({**edit, "op": "clamp", "min": numbers}, max=numbers, read=tensors, bias=numbers, **shared)
)
any_readout = (
    having({"kind": "linear", "hook": hooks, "weight": tensors}, bias=tensors, **positions)
    | having({"kind": "features", "sae": "top"}, hook=hooks, top_k=indices, **positions)
    | having({"kind": "top_tokens", "hook": hooks}, k=indices, **positions)
)
readouts = st.dictionaries(st.sampled_from(["a", "a.values", POST, ""]), any_readout, min_size=1, max_size=2)
any_lens = (
    having({"edits": st.lists(any_edit, min_size=1, max_size=2)})
    | having({"capture": st.lists(hooks | having({"hook": hooks}, **positions), min_size=1, max_size=2)})
    | having({"readouts": readouts}, stop_when=having({"readout": "a", "above": numbers}, index=indices))
)


def test_no_lens_gives_a_server_error_or_harms_the_next_request(server, client):
    before, statuses = activations(complete(client, {"capture": [POST]}).choices[0])[POST], []

    @settings(max_examples=400)
    @given(any_lens, st.booleans())
    def send(lens, stream):
        reply = http.post("/v1/completions", json=body(lens, stream=stream))
        assert reply.status_code < 500 and '"code": 5' not in reply.text, reply.text
        statuses.append(reply.status_code)

    with httpx.Client(base_url=server.url, headers=KEY, timeout=60) as http:
        send()
    assert statuses.count(200) > 40 and statuses.count(422) > 40
    assert_close(activations(complete(client, {"capture": [POST]}).choices[0])[POST], before, 1e-5)


def test_a_large_request_does_not_hold_up_a_small_one_and_ends_with_its_client(server, client):
    with complete(client, {"readouts": {"probe": PROBE}}, stream=True, n=1000, max_tokens=500, temperature=1):
        wait_until(lambda: server.metric("vllm:num_requests_running") == 24)
        assert n_live_buffers(server) >= 1000
        n_finished = server.metric("vllm:request_success_total")
        assert len(complete(client, {"capture": [POST]}).choices[0].token_ids) == 5
        assert server.metric("vllm:request_success_total") == n_finished + 1
    server.wait_until_idle()


def n_live_buffers(server):
    n_reports = server.log.count("live buffers:")
    server.process.send_signal(signal.SIGRTMIN + 3)
    wait_until(lambda: server.log.count("live buffers:") > n_reports)
    return int(re.findall(r"live buffers: (\d+)", server.log)[-1])


def test_each_of_many_streams_equals_its_run_alone(server, client):
    lens = {"capture": [POST], "readouts": {"probe": PROBE}}
    usual = [body(lens, prompt=random_tokens(5, seed=seed).tolist(), max_tokens=60, logprobs=1) for seed in range(24)]
    stop = client.post("/completions", body=usual[0], cast_to=object)["choices"][0]["text"].split()[20]
    requests = [usual[0] | {"stop": stop}, *usual[1:]]

    async def chunks_of(http, request):
        lines = (await http.post("/v1/completions", json=request | {"stream": True})).text.splitlines()
        return [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]

    async def run():
        async with httpx.AsyncClient(base_url=server.url, headers=KEY, timeout=300) as http:
            return await asyncio.gather(*(chunks_of(http, request) for request in requests))

    streams = asyncio.run(run())
    for request, chunks in zip(requests, streams, strict=True):
        alone = client.post("/completions", body=request, cast_to=object)["choices"][0]
        assert [token for chunk in chunks for token in chunk["token_ids"]] == alone["token_ids"]
        assert "".join(chunk["text"] for chunk in chunks) == alone["text"]
        logprobs = [each for chunk in chunks for each in chunk["logprobs"]["token_logprobs"]]
        assert_close(torch.tensor(logprobs), torch.tensor(alone["logprobs"]["token_logprobs"]))
        for name, x in alone["lens"]["activations"].items():
            rows = [decoded(chunk["lens"]["activations"][name]) for chunk in chunks]
            assert list(map(len, rows[1:])) == [len(chunk["token_ids"]) for chunk in chunks[1:]]
            assert_close(torch.cat(rows), decoded(x))


def test_200_mixed_requests_with_disconnects_each_equal_their_run_alone(server):
    def request(number):
        choose = random.Random(number).choice
        steer = {"hook": PRE, "op": "add", "value": encoded(random_vector(128, seed=number)), "scale": 0.3}
        lens = {"edits": choose([[], [steer]]), "capture": [choose([POST, PATTERN])], "readouts": {"probe": PROBE}}
        prompt = random_tokens(choose([3, 40, 150]), seed=number % 7).tolist()
        return body(lens, prompt=prompt, model=choose(["tiny", "calm"]), max_tokens=choose([1, 3, 6]))

    async def send(http, number):
        return (await http.post("/v1/completions", json=request(number))).json()["choices"][0]

    async def leave(http, number):
        long = request(number) | {"max_tokens": 350, "stream": True}
        async with http.stream("POST", "/v1/completions", json=long) as reply:
            assert (await anext(reply.aiter_lines())).startswith("data: {")

    async def run(at_once):
        async with httpx.AsyncClient(base_url=server.url, headers=KEY, timeout=300, limits=httpx.Limits()) as http:
            if not at_once:
                return [await send(http, number) if number % 4 else None for number in range(200)]
            return await asyncio.gather(*((send if number % 4 else leave)(http, number) for number in range(200)))

    alone = asyncio.run(run(at_once=False))
    for ours, expected in zip(asyncio.run(run(at_once=True)), alone, strict=True):
        assert (ours and ours["token_ids"]) == (expected and expected["token_ids"])
        for name, x in ours["lens"]["activations"].items() if ours else ():
            assert_close(decoded(x), decoded(expected["lens"]["activations"][name]))
    server.wait_until_idle()
    # It comes back with no garbage collection, which this server has turned off.
    wait_until(lambda: n_live_buffers(server) == 0)


def test_more_connections_and_prompts_than_the_usual_caps_are_served(server, client):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with server.only_front_end(0), ExitStack() as cleanup:
        host = server.url.removeprefix("http://")
        connections = [cleanup.enter_context(closing(HTTPConnection(host, timeout=60))) for _ in range(1100)]
        for each in connections:
            each.connect()
        for each in connections:
            each.request("GET", "/version", headers=KEY)
        assert {each.getresponse().status for each in connections} == {200}
    assert len(complete(client, None, prompt=[[5]] * 1100, max_tokens=1).choices) == 1100


def test_a_front_end_that_dies_fails_its_own_calls_and_then_the_server_ends(server):
    """It ends this module's server."""
    front_ends, streams = server.front_ends(), []
    with ExitStack() as cleanup:
        for number, n in enumerate((1000, 1)):
            request = body(None, stream=True, max_tokens=500, n=n, temperature=1)
            stream = httpx.stream("POST", f"{server.url}/v1/completions", json=request, headers=KEY, timeout=60)
            with server.only_front_end(number):
                streams.append(cleanup.enter_context(stream))
        front_ends[0].kill()
        with pytest.raises(httpx.TransportError):
            streams[0].read()
        assert b'"finish_reason":"length"' in streams[1].read()
    # Sooner than --drain-timeout, which the dead one's 1,000 choices would outlast.
    assert server.process.wait(45) == 1 and "front end's process has died" in server.log
    assert have_ended(front_ends)
