"""Images through `tl-vllm serve`: from a connected bridge, and in OpenAI's chat completions."""

import httpx
import pytest
from PIL import Image

from transformer_lens_vllm import VLLMBridge

from ..support import assert_close
from ..support.images import (
    IMAGE,
    assert_generation_matches,
    assert_pass_matches,
    assert_tower_matches,
    picture,
    ragged_chats,
    said,
    url_of,
)
from ..support.serving import decoded, running_server

pytestmark = pytest.mark.slow
FAMILY = "qwen3_vl"
SITE = "blocks.2.hook_resid_post"
MOST_PIXELS = 2**22


@pytest.fixture(scope="module")
def server(folder):
    flags = (
        "--served-model-name",
        "tiny",
        "--vllm",
        "max_model_len=160",
        "--max-pixels",
        MOST_PIXELS,
        "--dtype",
        "float32",
    )
    with running_server(folder, *flags) as server:
        yield server


def ask(server, *urls, **fields):
    content = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": "Well?"}]
    body = {"model": "tiny", "messages": [{"role": "user", "content": content}], "temperature": 0, **fields}
    return httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=120)


def test_a_connected_bridge(server, oracle):
    with VLLMBridge.connect(server.url) as bridge:
        assert_pass_matches(bridge, oracle, ragged_chats(), 1e-4)
        assert_generation_matches(bridge, oracle, ragged_chats(), 1e-4)
        assert_tower_matches(bridge, oracle, 1e-4)
        with pytest.raises(ValueError, match="--max-pixels"):
            bridge([[said(picture(seed, 64, 64))] for seed in range(1025)], return_type=None)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_chat_completion(server, oracle, seed):
    chat = [said(picture(seed), "Well?")]
    ids = oracle.inputs(chat)["input_ids"][0]
    lens = {"capture": [{"hook": SITE, "positions": "images()"}]}
    reply = ask(server, url_of(picture(seed)), max_tokens=4, ignore_eos=True, return_token_ids=True, lens=lens)
    assert reply.status_code == 200, reply.text
    (choice,) = reply.json()["choices"]
    assert reply.json()["usage"]["prompt_tokens"] == len(ids)
    assert choice["token_ids"] == oracle.greedy(chat, 4)[0].tolist()
    assert_close(decoded(choice["lens"]["activations"][SITE]), oracle.run(chat)[SITE][ids == IMAGE])


def test_a_reply_with_no_limit_ends_with_the_context(server):
    assert ask(server, url_of(picture(0)), ignore_eos=True).json()["usage"]["total_tokens"] == 160


def test_nothing_is_fetched_and_bad_images_are_named(server, tmp_path):
    picture(0).save(tmp_path / "a.png")
    good = url_of(picture(0))
    for urls, fields, message in [
        ([f"{server.url}/health"], {}, "no image is fetched"),
        ([str(tmp_path / "a.png")], {}, "no image is fetched"),
        ([(tmp_path / "a.png").as_uri()], {}, "no image is fetched"),
        ([good, url_of(picture(0), n_bytes=200)], {}, "number 1"),
        ([url_of(picture(0), "TIFF")], {}, "Image 0 is damaged, or is none of"),
        ([url_of(Image.new("1", (4000, 4000)))], {}, "--max-pixels"),
        ([url_of(Image.new("1", (1, 4000)))], {}, "times as long"),
        ([good] * 5, {}, "--max-pixels"),
        ([url_of(picture(0, 64, 64))] * 3, {}, "the limit is 160"),
        ([good], {"chat_template": "{{ 1 }}"}, "chat_template"),
    ]:
        reply = ask(server, *urls, max_tokens=1, **fields)
        assert reply.status_code == 422 and message in reply.text, reply.text
    assert ask(server, good, max_tokens=1).status_code == 200
