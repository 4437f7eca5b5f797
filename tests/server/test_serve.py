"""The OpenAI routes of a real server, through the `openai` package, against Hugging Face."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import openai
import pytest
import torch
import transformers

from transformer_lens_vllm import VLLMBridge, edits
from transformer_lens_vllm.cli import main
from transformer_lens_vllm.transport import wire
from transformer_lens_vllm.transport.messages import DescribeModel, path_of

from ..support import (
    ROOT,
    TINY_CONFIGS,
    assert_close,
    boot_oracle,
    byte_tokenizer,
    random_tokens,
    random_vector,
    save_tiny_model,
)
from ..support.ranks import workers
from ..support.serving import decoded, encoded, have_ended, running_server, wait_until
from ..support.weight_edits import assert_gradients_follow_an_edit

pytestmark = pytest.mark.slow
PROMPT, PRE, POST = random_tokens(12).tolist(), "blocks.1.hook_resid_pre", "blocks.3.hook_resid_post"
PRESET, CHAT = [(PRE, edits.Add(random_vector(128), 0.5))], [{"role": "user", "content": "Hello"}]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The tiny Llama, with a tokenizer that spells any text, and a default of its own for sampling."""
    folder = Path(save_tiny_model(TINY_CONFIGS["llama"](), tmp_path_factory.mktemp("bytes"), byte_tokenizer))
    transformers.GenerationConfig(do_sample=True, top_k=2, eos_token_id=0).save_pretrained(folder)
    edits.save(folder / "calm.edits", PRESET)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    limits = ["--max-body-bytes", 10_000, "--max-prompts", 64, "--max-waiting", 2, "--max-capture-bytes", 10**6]
    names = [
        "--api-key",
        "one",
        "--api-key",
        "two",
        "--served-model-name",
        "tiny",
        "--preset",
        f"calm={folder}/calm.edits",
    ]
    parsers = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"]
    with running_server(folder, *names, *limits, *parsers, "--api-server-count", 2) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="one", max_retries=0) as client:
        yield client


def test_echo_gives_the_oracles_log_probabilities(client, llama_oracle):
    options = {"model": "tiny", "prompt": PROMPT, "max_tokens": 4, "temperature": 0, "echo": True, "logprobs": 2}
    choice = client.completions.create(**options).choices[0]
    # From vLLM 0.36 on, a reply that has the ids echoes no log-probabilities.
    new = client.completions.create(**options, extra_body={"return_token_ids": True}).choices[0].token_ids
    tokens = torch.tensor([PROMPT + new])
    expected = llama_oracle(tokens)[0, :-1].log_softmax(-1)
    assert new == expected[-4:].argmax(-1).tolist()
    assert_close(torch.tensor(choice.logprobs.token_logprobs[1:]), expected.gather(1, tokens[0, 1:, None])[:, 0])


def test_a_stream_joins_to_the_reply(client):
    options = {"model": "tiny", "messages": [{"role": "user", "content": "w5 w6"}], "max_tokens": 8, "seed": 1, "n": 2}
    texts, options["extra_body"] = ["", ""], NO_THINKING | {"top_k": 0}
    for chunk in client.chat.completions.create(**options, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert texts == [choice.message.content for choice in client.chat.completions.create(**options).choices]
    assert texts[0] != texts[1]


def test_only_health_needs_no_key(server):
    assert httpx.get(f"{server.url}/health").status_code == 200
    for path in ("/metrics", "/v1/models", "/openapi.json"):
        assert httpx.get(server.url + path).status_code == 401
        assert httpx.get(server.url + path, headers={"Authorization": "Bearer one"}).status_code == 200
    url = server.url + path_of(DescribeModel)
    body = b"".join(wire.pieces(DescribeModel()))
    assert httpx.post(url, content=body).status_code == 401
    assert httpx.post(url, content=body, headers={"Authorization": "Bearer one"}).status_code == 200


@pytest.mark.parametrize("field", ["use_beam_search", "temprature"])
def test_a_field_that_would_do_nothing_is_refused_and_the_next_request_runs(client, field):
    options = {"model": "tiny", "prompt": PROMPT, "max_tokens": 1}
    with pytest.raises(openai.UnprocessableEntityError, match=field):
        client.completions.create(**options, extra_body={field: True})
    assert client.completions.create(**options).usage.completion_tokens == 1


@pytest.mark.parametrize(
    ("change", "status", "flag"),
    [
        ({"prompt": "w5 " * 4000}, 413, "--max-body-bytes"),
        ({"prompt": [PROMPT] * 5, "n": 13}, 422, "--max-prompts"),
        ({"max_tokens": 400, "n": 5, "extra_body": {"lens": {"capture": [POST]}}}, 422, "--max-capture-bytes"),
    ],
)
def test_a_request_past_a_limit_is_told_its_flag_and_the_next_runs(client, change, status, flag):
    options = {"model": "tiny", "prompt": PROMPT, "max_tokens": 1}
    with pytest.raises(openai.APIStatusError, match=flag) as refusal:
        client.completions.create(**options | change)
    assert refusal.value.status_code == status
    assert client.completions.create(**options).usage.completion_tokens == 1


def test_a_keys_requests_count_against_that_key_alone(client):
    options = {"model": "tiny", "prompt": PROMPT, "max_tokens": 1}
    long = {"max_tokens": None, "n": 64, "stream": True, "extra_body": {"ignore_eos": True}}
    with client.completions.create(**options | long) as one, client.completions.create(**options | long) as two:
        with pytest.raises(openai.RateLimitError, match="--max-waiting"):
            client.completions.create(**options)
        assert client.with_options(api_key="two").completions.create(**options).usage.completion_tokens == 1
        assert sum(bool(chunk.choices[0].finish_reason) for stream in (one, two) for chunk in stream) == 128


def test_limits_and_metrics_hold_across_front_ends(server):
    def post(key, **options):
        request = {"prompt": PROMPT, "max_tokens": 20, "top_k": 0, "ignore_eos": True} | options
        return httpx.stream(
            "POST", f"{server.url}/v1/completions", json=request, headers={"x-api-key": key}, timeout=60
        )

    def sample(key="one"):
        with post(key) as reply:
            return reply.status_code, reply.read()

    before = server.metric("vllm:generation_tokens_total")
    for number in range(2):
        with server.only_front_end(number):
            assert sample()[0] == 200
    assert server.metric("vllm:generation_tokens_total") == before + 40
    with ExitStack() as streams:
        with server.only_front_end(0):
            for _ in range(2):
                streams.enter_context(post("one", max_tokens=None, n=64, stream=True))
        with server.only_front_end(1):
            assert (sample("one")[0], sample("two")[0], sample("three")[0]) == (429, 200, 401)
    server.wait_until_idle()


@pytest.mark.parametrize("fields", [{"store": False}, {"metadata": {"a": "b"}, "service_tier": "auto"}, {"best_of": 1}])
def test_fields_that_change_no_token_are_served(client, fields):
    def reply(part, extra):
        messages = [{"role": "user", "content": [{"type": "text", "text": "Hello", **part}]}]
        options = {"model": "tiny", "messages": messages, "max_tokens": 4, "temperature": 0}
        return client.chat.completions.create(**options, extra_body=extra).choices[0].message

    assert reply({"annotations": []}, fields) == reply({}, {})


@pytest.fixture(scope="module")
def claude(server):
    anthropic = pytest.importorskip("anthropic", exc_type=ImportError)
    with anthropic.Anthropic(base_url=server.url, api_key="one", max_retries=0) as client:
        yield client


@pytest.mark.parametrize("way", ["plain", "preset", "lens"])
def test_responses_and_messages_give_the_edited_models_reply(client, claude, llama, way):
    model, extra = "calm" if way == "preset" else "tiny", NO_THINKING | {"temperature": 0}
    if way == "lens":
        extra["lens"] = {"edits": [{"hook": PRE, "op": "add", "value": encoded(random_vector(128)), "scale": 0.5}]}
    tokenizer = byte_tokenizer()
    prompt = torch.tensor([tokenizer.encode("user: Hello\nassistant:")])
    plain, edited = (
        tokenizer.decode(llama.generate(prompt, 16, do_sample=False, fwd_hooks=hooks, reply_only=True)[0])
        for hooks in ([], PRESET)
    )
    assert plain != edited
    # vLLM holds back bytes that make no character yet.
    expected = (model, (plain if way == "plain" else edited).rstrip("\ufffd"))

    options = {"model": model, "input": "Hello", "max_output_tokens": 16, "extra_body": extra}
    response = client.responses.create(**options)
    assert (response.model, response.output_text) == expected
    events = list(client.responses.create(**options, stream=True))
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert (events[-1].response.model, "".join(deltas)) == expected

    options = {"model": model, "messages": CHAT, "max_tokens": 16, "extra_body": extra}
    message = claude.messages.create(**options)
    assert (message.model, message.content[0].text) == expected
    with claude.messages.stream(**options) as stream:
        message = stream.get_final_message()
    assert (message.model, message.content[0].text) == expected
    assert claude.messages.count_tokens(model=model, messages=CHAT).input_tokens == prompt.numel()


def test_a_clients_own_tools_and_their_results_are_text(client, claude):
    schema = {"type": "object", "properties": {}}
    call = {"type": "function_call", "call_id": "a", "name": "now", "arguments": "{}"}
    items = [*CHAT, call, {"type": "function_call_output", "call_id": "a", "output": "noon"}]
    tools = [{"type": "function", "name": "now", "parameters": schema}]
    assert client.responses.create(model="calm", input=items, tools=tools, max_output_tokens=2).usage.output_tokens
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "now", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "noon"}]}
    tools = [{"name": "now", "input_schema": schema}]
    assert claude.messages.create(model="calm", messages=[*CHAT, use, result], tools=tools, max_tokens=2).usage


def beyond_text(url):
    """By route: changes to a request, and what their refusal says. `url` is the server's own."""
    picture = {"type": "input_image", "image_url": url, "detail": "auto"}
    image = {"type": "image", "source": {"type": "url", "url": url}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [image]}
    late = {"edits": [{"hook": PRE, "op": "set", "value": 0, "positions": 400}]}
    both = [({"lens": {"capture": [POST]}}, "only `edits`"), ({"lens": late}, "position 400"), ({"seeed": 1}, "seeed")]
    responses = [
        ({"input": [{"role": "user", "content": [picture]}]}, "no images"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_url": url}]}]}, "no images"),
        ({"input": [{"type": "function_call_output", "call_id": "a", "output": [picture]}]}, "no images"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"tools": [{"type": "mcp", "server_label": "a", "server_url": url}]}, "runs no tools"),
        ({"tools": [{"type": "code_interpreter", "container": {"type": "auto"}}]}, "runs no tools"),
        ({"previous_response_id": "resp_a"}, "previous_response_id"),
        ({"background": True}, "background"),
    ]
    messages = [
        ({"messages": [{"role": "user", "content": [image]}]}, "no images"),
        ({"messages": [{"role": "user", "content": [result]}]}, "no images"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "runs no tools"),
        ({"mcp_servers": [{"type": "url", "name": "a", "url": url}]}, "mcp_servers"),
    ]
    return {"responses": responses + both, "messages": messages + both, "messages/count_tokens": messages[:3]}


@pytest.mark.parametrize("stream", [False, True])
def test_responses_and_messages_name_no_download_or_tool_of_the_servers(server, stream):
    for route, refusals in beyond_text(f"{server.url}/health").items():
        usual = {"input": "a", "max_output_tokens": 2} if route == "responses" else {"messages": CHAT, "max_tokens": 2}
        for change, message in refusals:
            request = usual | {"model": "tiny", "stream": stream} | change
            reply = httpx.post(f"{server.url}/v1/{route}", json=request, headers={"x-api-key": "one"}, timeout=60)
            assert reply.status_code == 422 and message in reply.text, (route, change, reply.text)


def test_sampling_has_the_checkpoints_defaults(client, llama_oracle):
    def first_tokens(**extra):
        options = {"model": "tiny", "prompt": PROMPT, "max_tokens": 1, "n": 40, "seed": 0}
        reply = client.completions.create(**options, extra_body={"return_token_ids": True, **extra})
        return {choice.token_ids[0] for choice in reply.choices}

    assert first_tokens() == set(llama_oracle(torch.tensor([PROMPT]))[0, -1].topk(2).indices.tolist())
    assert len(first_tokens(top_k=0)) > 10


def test_models_tokens_and_metrics(server, client, folder):
    assert {model.id: model.max_model_len for model in client.models.list()} == {"tiny": 512, "calm": 512}
    key, before = {"Authorization": "Bearer one"}, server.metric("vllm:generation_tokens_total")
    reply = httpx.post(f"{server.url}/tokenize", json={"model": "calm", "prompt": "Hello"}, headers=key)
    assert reply.json()["tokens"] == transformers.AutoTokenizer.from_pretrained(folder).encode("Hello")
    assert httpx.post(f"{server.url}/tokenize", json={"prompt": "Hello"}).status_code == 401
    client.completions.create(model="calm", prompt=PROMPT, max_tokens=3, n=2, extra_body={"ignore_eos": True})
    assert server.metric("vllm:generation_tokens_total") == before + 6
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="other", prompt=PROMPT)


def test_tools_reasoning_and_structured_outputs(client, folder):
    schema = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
    schema |= {"additionalProperties": False}
    # The random model would write white space for ever.
    spaces = {str(token): -100 for token in byte_tokenizer().encode(" \n\t\r")}
    options = {"model": "calm", "messages": CHAT, "max_tokens": 40, "logit_bias": spaces, "extra_body": NO_THINKING}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema, "strict": True}}]
    named = {"type": "function", "function": {"name": "weather"}}
    wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}
    text = client.chat.completions.create(**options, response_format=wanted).choices[0].message.content
    assert json.loads(text)["city"] in ("Oslo", "Lima")
    options |= {"max_tokens": 120, "logit_bias": dict.fromkeys(spaces, -5) | {"0": 20}}
    message = client.chat.completions.create(**options, tools=tools, tool_choice=named).choices[0].message
    assert json.loads(message.tool_calls[0].function.arguments)["city"] in ("Oslo", "Lima")

    letter, end = byte_tokenizer().encode("a</think>")
    forcing = {"logit_bias": {str(letter): 100, str(end): 99}, "frequency_penalty": 2, "temperature": 0}
    extra = {"allowed_token_ids": [letter, end], "lens": {"capture": [POST]}}
    reply = client.chat.completions.create(model="tiny", messages=CHAT, max_tokens=6, **forcing, extra_body=extra)
    (choice,) = reply.choices
    assert set(choice.message.reasoning) == {"a"} and "a" in choice.message.content
    assert len(decoded(choice.lens["activations"][POST])) == reply.usage.total_tokens


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/tokenize"])
@pytest.mark.parametrize("kind", ["image_url", "text"])
def test_a_message_cannot_name_a_download(server, path, kind):
    part = {"type": kind, "text": "a", "uuid": "a", "image_url": {"url": f"{server.url}/health"}}
    request = {"model": "tiny", "messages": [{"role": "user", "content": [part]}]}
    reply = httpx.post(server.url + path, json=request, headers={"Authorization": "Bearer one"})
    assert reply.status_code == 422 and "no images" in reply.text


def run_tool(name, *arguments, cwd, **variables):
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(cwd / "cache"), "XDG_DATA_HOME": str(cwd / "data")}
    command = [sys.executable, "-m", name, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | offline | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


def test_lm_eval_scores_a_preset_as_the_bridge_does(server, folder, llama, tmp_path, monkeypatch):
    """By the manual's recipe, with a tokenizer that has a BOS and, like GPT-2's, does not add it."""
    pytest.importorskip("lm_eval")
    rows = [
        {"question": question, "options": ["yes", "not at all"], "label": 0} for question in ("Is it?", "And this?")
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"task": "local", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "question", "doc_to_choice": "options", "doc_to_target": "label"}
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    page = ROOT / "docs/evaluations.md"
    recipe = page.read_text().partition("## With a harness")[2].replace("gpt2", str(folder))
    monkeypatch.chdir(tmp_path)
    for code in re.findall(r"```python\n(.*?)```", recipe, re.DOTALL):
        exec(code, {"bridge": llama})
    model = re.search(r"--model_args (\S+)", recipe)[1].replace("http://127.0.0.1:8000", server.url)
    options = [
        "--model_args",
        model,
        "--tasks",
        "local",
        "--include_path",
        ".",
        "--output_path",
        "out",
        "--log_samples",
    ]
    run_tool("lm_eval", "--model", "local-completions", *options, cwd=tmp_path, OPENAI_API_KEY="one")
    (samples,) = tmp_path.glob("out/*/samples_*.jsonl")
    scores = [
        float(each[0]) for line in samples.read_text().splitlines() for each in json.loads(line)["filtered_resps"]
    ]
    pairs = [(row["question"], f" {option}") for row in rows for option in row["options"]]
    with VLLMBridge.connect(server.url, api_key="one") as bridge:
        assert bridge.to_tokens("Is")[0, 0] == bridge.tokenizer.bos_token_id
        expected = bridge.score(*map(list, zip(*pairs, strict=True)), fwd_hooks=PRESET)
    assert_close(torch.tensor(scores), expected.sum(-1))


def test_inspect_gets_a_presets_own_replies(server, llama, tmp_path):
    logs = pytest.importorskip("inspect_ai.log")
    (tmp_path / "task.py").write_text(
        "from inspect_ai import Task, task\nfrom inspect_ai.dataset import Sample\n"
        "from inspect_ai.model import GenerateConfig\nfrom inspect_ai.scorer import includes\n"
        f"config = GenerateConfig(max_tokens=8, temperature=0, max_connections=1, extra_body={NO_THINKING})\n"
        "@task\ndef local():\n    return Task([Sample('Hello', target='a')], scorer=includes(), config=config)\n"
    )
    options = ["--model", "vllm/calm", "--model-base-url", f"{server.url}/v1", "--display", "none"]
    run_tool("inspect_ai._cli.main", "eval", "task.py", *options, cwd=tmp_path, VLLM_API_KEY="one")
    log, tokenizer = logs.read_eval_log(next(tmp_path.glob("logs/*"))), byte_tokenizer()
    assert log.status == "success", log.error
    prompt = torch.tensor([tokenizer.encode("user: Hello\nassistant:")])
    reply = llama.generate(prompt, 8, do_sample=False, fwd_hooks=PRESET, reply_only=True)[0]
    assert log.samples[0].output.completion.strip() == tokenizer.decode(reply, skip_special_tokens=True).strip()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "needs a key"),
        (["--preset", "a=missing.safetensors"], "missing.safetensors"),
        (["--sae", "a=."], "cfg.json"),
        (["--preset", "a=b", "--lora", "a=c"], "Two models"),
        (["--api-server-count", "0"], "at least 1"),
        (["--hook-timeout", "0"], "above 0"),
    ],
)
def test_a_bad_start_is_refused_before_the_model_loads(flags, message, capsys):
    assert main(["serve", "no/model", "--port", "0", *flags]) == 1
    assert message in capsys.readouterr().err


def test_sigterm_lets_running_work_end_and_refuses_more(server, client, llama_oracle):
    """It ends this module's server."""
    front_ends = server.front_ends()
    tokens, options = random_tokens(1, 4), {"model": "tiny", "prompt": PROMPT, "extra_body": {"ignore_eos": True}}

    def stop_server(x, hook):
        server.process.terminate()
        wait_until(lambda: httpx.get(f"{server.url}/health").status_code == 503)
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            client.completions.create(**options)
        return x * 2

    with client.completions.create(**options, max_tokens=400, stream=True) as stream:
        logits = VLLMBridge.connect(server.url, "two")(tokens, fwd_hooks=[(PRE, stop_server)])
        assert [chunk.choices[0].finish_reason for chunk in stream] == [None] * 399 + ["length"]
    assert_close(logits, llama_oracle.run_with_hooks(tokens, [(PRE, lambda x, hook: x * 2)]))
    assert server.process.wait(60) == 0 and have_ended(front_ends)


@pytest.mark.alone
def test_two_ranks_serve_and_the_server_ends_when_one_dies(tiny, llama_oracle):
    sharing = "import pytest, tests.support.ranks; tests.support.ranks.prepare_ranks(pytest.MonkeyPatch())"
    with running_server(
        tiny("llama"), "--vllm", "tensor_parallel_size=2", "--allow-weight-edits", before=sharing
    ) as server:
        bridge, tokens = VLLMBridge.connect(server.url), torch.tensor([PROMPT])
        hooks = [*PRESET, ("blocks.2.attn.hook_z", lambda z, hook: z.flip(2))]
        assert_close(bridge(tokens, fwd_hooks=hooks), llama_oracle.run_with_hooks(tokens, hooks))
        assert_close(bridge.W_in, llama_oracle.W_in)
        other, inner = VLLMBridge.connect(server.url), []
        nested = [("blocks.2.attn.hook_q", lambda q, hook: inner.append(other(tokens, fwd_hooks=hooks)))]
        for logits in (bridge(tokens, fwd_hooks=hooks + nested), *inner):
            assert_close(logits, llama_oracle.run_with_hooks(tokens, hooks))
        assert_gradients_follow_an_edit(bridge, boot_oracle(tiny("llama")))
        bridge.reset_weights()
        request = {"prompt": PROMPT, "max_tokens": 3, "return_token_ids": True, "lens": {"capture": [POST]}}
        assert httpx.post(f"{server.url}/v1/completions", json=request, headers={"Origin": "null"}).status_code == 403
        (choice,) = httpx.post(f"{server.url}/v1/completions", json=request, timeout=60).json()["choices"]
        expected = llama_oracle.run_with_cache(torch.tensor([PROMPT + choice["token_ids"]]))[1][POST][0]
        assert_close(decoded(choice["lens"]["activations"][POST]), expected)
        workers(server.process.pid)[0].kill()
        wait_until(lambda: httpx.get(f"{server.url}/health").status_code == 503, 60)
        assert server.process.wait(90) == 1 and "engine has died" in server.log
        with pytest.raises(ConnectionError, match="cannot be reached"):
            bridge(tokens)
