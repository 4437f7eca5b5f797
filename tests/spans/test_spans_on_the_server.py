"""Spans and knockouts in the `lens` field, in presets, on a connected bridge and in `tl-vllm harvest`."""

import json
from functools import partial

import httpx
import pytest
import torch

from transformer_lens_vllm import VLLMBridge, edits
from transformer_lens_vllm.cli import main
from transformer_lens_vllm.harvest import Harvest
from transformer_lens_vllm.spans import role, text

from ..support import TINY_CONFIGS, assert_close, random_vector, save_tiny_model
from ..support.pooling import POST, PRE, assert_replies_pool
from ..support.serving import decoded, running_server
from ..support.templates import chat, tokenizer_of

pytestmark = pytest.mark.slow
IDS, SCORES = "embed.hook_in", "blocks.1.attn.hook_attn_scores"
V, TOKENIZER = random_vector(128), tokenizer_of("qwen3")
CHAT = chat("Paris?", "Yes", "Is Paris big?")
REPLY = "<think>a</think>Yes Paris"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has the weights of the tiny Llama."""
    return save_tiny_model(TINY_CONFIGS["llama"](), tmp_path_factory.mktemp("chat"), lambda: TOKENIZER)


@pytest.fixture(scope="module")
def url(model, tmp_path_factory):
    preset = tmp_path_factory.mktemp("presets") / "preset.safetensors"
    edits.save(preset, [(PRE, edits.Add(V, positions=role("user", turn=0)))])
    tools = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with running_server(model, "--served-model-name", "tiny", "--preset", f"first={preset}", *tools) as server:
        yield server.url


def ask(url, lens, route="chat/completions", **options):
    """The reply is always `REPLY`, and then the token that ends a turn."""
    usual = {"model": "tiny", "max_tokens": 40, "structured_outputs": {"choice": [REPLY]}, "lens": lens}
    prompt = {"messages": CHAT} if route.startswith("chat") else {"prompt": "Paris"}
    return httpx.post(f"{url}/v1/{route}", json=usual | prompt | options, timeout=60)


def said(url, positions, stream=False, **options):
    reply = ask(url, {"capture": [{"hook": IDS, "positions": positions}]}, stream=stream, **options)
    assert reply.status_code == 200, reply.text
    lines = [line[6:] for line in reply.text.splitlines() if line.startswith("data: {")] if stream else [reply.text]
    found = [json.loads(line)["choices"][0].get("lens", {}).get("activations") for line in lines]
    return TOKENIZER.decode(torch.cat([decoded(each[IDS]) for each in found if each]))


def test_captures_have_the_tokens_of_their_spans(url):
    for stream in (False, True):
        assert said(url, "role('assistant')", stream) == "Yes" + REPLY
        assert said(url, "role('user', turn=-1) & text('Paris')", stream) == " Paris"
    assert said(url, "role('assistant', turn=-1) - between('<think>', '</think>')") == "Yes Paris"
    assert said(url, "text('Rome')") == ""
    assert said(url, "text('Paris', occurrence=0)", route="completions") == "Paris"


def test_a_tool_call_and_its_result(url):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [
        *chat("Rain?"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "sunny", "tool_call_id": "1"},
    ]
    own = partial(said, url, messages=messages, tools=[{"type": "function", "function": {"name": "f"}}])
    assert own("role('tool')") == "sunny"
    assert '"arguments": {"a": 1}' in own("role('assistant', turn=0)")


def test_edits_knockouts_and_presets(url, llama_oracle):
    knockout = {"op": "mask_attention", "hook": SCORES, "heads": [0, 2]}
    knockout |= {"keys": "text('Paris') & 'prompt'", "queries": "role('assistant')"}
    reply = ask(url, {"edits": [knockout], "capture": [POST, IDS]}, model="first").json()
    found = {name: decoded(x) for name, x in reply["choices"][0]["lens"]["activations"].items()}
    tokens, n_prompt = found[IDS], reply["usage"]["prompt_tokens"]
    names = TOKENIZER.convert_ids_to_tokens(tokens[:n_prompt])
    keys = [place for place, name in enumerate(names) if "Paris" in name]
    queries = [names.index("Yes"), *range(n_prompt, len(tokens))]
    hooks = [
        (PRE, edits.Add(V, positions=[keys[0], keys[0] + 1])),
        (SCORES, edits.MaskAttention(keys, queries, [0, 2])),
    ]
    with torch.no_grad(), llama_oracle.hooks(hooks):
        assert_close(found[POST], llama_oracle.run_with_cache(tokens[None])[1][POST][0])


def test_mistakes_are_refused_and_lose_nothing(url):
    def capture(positions):
        return {"capture": [{"hook": POST, "positions": positions}]}

    steer = {"edits": [{"op": "add", "hook": PRE, "value": 1, "positions": "text('Paris')"}]}
    for lens, options, message in [
        (capture("asistant"), {}, "is not a span"),
        (capture("role('system')"), {}, "has no token in"),
        (capture("text('Yes')"), {"stream": True}, "depends on the whole reply"),
        (capture("role('user')"), {"route": "completions"}, "only /v1/chat/completions"),
        (capture("role('user')"), {"truncate_prompt_tokens": 9}, "other tokens of this request"),
        (steer, {}, "depends on what is generated"),
        ({"edits": [{"op": "mask_attention", "hook": PRE, "keys": 0}]}, {}, "Attach it at"),
    ]:
        reply = ask(url, lens, **options)
        assert reply.status_code == 422 and message in reply.text, reply.text
    assert said(url, "role('user', 0)") == "Paris?"


def test_a_connected_bridge_finds_spans_and_pools_replies(url, llama_oracle):
    with VLLMBridge.connect(url) as bridge:
        cache = bridge.run_with_cache(CHAT, names_filter=[IDS, POST], positions=text("big"), pool="last")[1]
        assert bridge.to_string(cache[IDS]) == "g"
        for pool in ("mean", "max"):
            assert_replies_pool(bridge, llama_oracle, pool)


def test_the_harvest_command(model, tmp_path, capsys):
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"text": each}) + "\n" for each in (chat("a"), CHAT)))
    command = ["harvest", model, str(tmp_path / "chats.jsonl"), str(tmp_path / "out"), "--hook", POST, "--quiet"]
    assert main([*command, "--positions", "assistant"]) != 0
    assert "is not a span" in capsys.readouterr().err
    assert main([*command, "--positions", "role('assistant')", "--missing", "skip", "--pool", "max"]) == 0
    found = Harvest(tmp_path / "out").prompt(0)
    assert (found.rows.tolist(), TOKENIZER.decode(found.token_ids), found[POST].shape) == ([1], "Yes", (1, 128))
