"""The OpenAI routes of a real server, through the `openai` package, against Hugging Face."""

import httpx
import openai
import pytest
import torch

from .serving import running_server
from .support import assert_close, random_tokens

pytestmark = pytest.mark.slow
PROMPT = random_tokens(12).tolist()


@pytest.fixture(scope="module")
def server(tiny):
    limits = ["--max-body-bytes", 10_000, "--max-prompts", 64, "--max-waiting", 2]
    keys = ["--api-key", "one", "--api-key", "two"]
    with running_server(tiny("llama"), "--served-model-name", "tiny", *keys, *limits) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="one", max_retries=0) as client:
        yield client


def test_echo_gives_the_oracles_log_probabilities(client, llama_oracle):
    options = {"model": "tiny", "prompt": PROMPT, "max_tokens": 4, "temperature": 0, "echo": True, "logprobs": 2}
    choice = client.completions.create(**options, extra_body={"return_token_ids": True}).choices[0]
    tokens = torch.tensor([PROMPT + choice.token_ids])
    expected = llama_oracle(tokens)[0, :-1].log_softmax(-1)
    assert choice.token_ids == expected[-4:].argmax(-1).tolist()
    assert_close(torch.tensor(choice.logprobs.token_logprobs[1:]), expected.gather(1, tokens[0, 1:, None])[:, 0])


def test_a_stream_joins_to_the_reply(client):
    options = {"model": "tiny", "messages": [{"role": "user", "content": "w5 w6"}], "max_tokens": 8, "seed": 1, "n": 2}
    texts = ["", ""]
    for chunk in client.chat.completions.create(**options, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert texts == [choice.message.content for choice in client.chat.completions.create(**options).choices]
    assert texts[0] != texts[1]


def test_only_health_needs_no_key(server):
    assert httpx.get(f"{server.url}/health").status_code == 200
    for path in ("/metrics", "/v1/models", "/openapi.json"):
        assert httpx.get(server.url + path).status_code == 401
        assert httpx.get(server.url + path, headers={"Authorization": "Bearer one"}).status_code == 200


@pytest.mark.parametrize("field", ["use_beam_search", "temprature"])
def test_a_field_that_would_do_nothing_is_refused_and_the_next_request_runs(client, field):
    options = {"model": "tiny", "prompt": PROMPT, "max_tokens": 1}
    with pytest.raises(openai.UnprocessableEntityError, match=field):
        client.completions.create(**options, extra_body={field: True})
    assert client.completions.create(**options).usage.completion_tokens == 1


@pytest.mark.parametrize(
    ("change", "status", "flag"),
    [({"prompt": "w5 " * 4000}, 413, "--max-body-bytes"), ({"prompt": [PROMPT] * 5, "n": 13}, 422, "--max-prompts")],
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
