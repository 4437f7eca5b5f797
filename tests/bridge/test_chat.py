"""Chat messages: their ids, their ends and their mistakes."""

import shutil

import pytest
import transformers

from transformer_lens_vllm import VLLMBridge

from ..support import edit_json
from ..support.replies import saying
from ..support.tekken import add_tekken

CHAT = [{"role": "user", "content": "w7 w8"}]
TEXT = {"type": "text", "text": "w7"}


def test_mistrals_control_tokens_are_not_spelt_out(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MistralConfig(
        **sizes, vocab_size=131072, num_hidden_layers=2, max_position_embeddings=128, tie_word_embeddings=True
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    add_tekken(tmp_path)
    chat = [*CHAT, {"role": "assistant", "content": "Yes"}, {"role": "user", "content": "What is [INST]?"}]
    with VLLMBridge.from_pretrained(tmp_path) as bridge:
        expected = bridge.tokenizer.apply_chat_template(chat, tokenize=True, add_generation_prompt=True)["input_ids"]
        assert expected[:2] == [1, 3]
        assert bridge.to_tokens(chat).tolist() == [expected]
        assert bridge.run_with_cache(chat, names_filter="hook_embed")[1].input_ids.tolist() == [expected]
        reply = saying(bridge.to_tokens(" café 🦩 and on", prepend_bos=False)[0].tolist())
        assert bridge.generate(chat, stop_strings="🦩", **reply).endswith(" café 🦩")


def test_a_chat_stops_at_every_end_token_that_the_checkpoint_names(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    for name, ends in {"config": 20, "generation_config": [21, 22]}.items():
        edit_json(folder / f"{name}.json", eos_token_id=ends)
    edit_json(folder / "tokenizer_config.json", eos_token="w23")
    with VLLMBridge.from_pretrained(folder) as bridge:
        for end in (20, 21, 22, 23):
            options = {"return_type": "tokens", **saying([9, end, 9, 9])}
            assert bridge.generate(CHAT, **options)[0, 5:].tolist() == [9, end]
            assert bridge.generate(CHAT, eos_token_id=30, **options).shape == (1, 9)


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        ([{"from": "human", "value": "w5"}], "ShareGPT"),
        ([{"from": "human", "value": "w5"}, *CHAT], "ShareGPT"),
        ([{"role": "user", "text": "w5"}], "'content'"),
        ([{"role": "user", "content": None}], "'content'"),
        ([{"role": "user", "content": "w5 \ud83d"}], "surrogate"),
        ([{"role": "user", "content": [{"type": "image", "image": object()}, TEXT]}], "no images"),
        ([{"role": "user", "content": [TEXT, {"type": "image"}]}], "no images"),
        ([{"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": "AA=="}}]}], "no images"),
        ([{"role": "user", "content": [{"video": "a.mp4", "text": "w5"}]}], "no images"),
        ([{"role": "user", "content": {"type": "image_url", "image_url": "a.png"}}], "no images"),
        ([{"role": "user", "content": "w5", "images": ["a.png"]}], "no images"),
        ([*CHAT, {"role": "tool", "content": [{"type": "image", "path": "a.png"}]}], "no images"),
        ([*CHAT, "w5"], "a str"),
        ([], "list of messages"),
        (None, "list of messages"),
    ],
)
def test_a_bad_chat_is_named(llama, chat, message):
    for call in (llama, llama.to_tokens, llama.generate):
        with pytest.raises(ValueError, match=f"Prompt 1 .*{message}"):
            call([CHAT, chat])


@pytest.mark.parametrize(
    "content",
    [
        "{{ message.content }}",
        "{{ ' ' + message.content }}",
        "{% if message.content is string %}{{ message.content }}{% endif %}",
        "{% for part in message.content %} {{ part.text }}{% endfor %}",
    ],
    ids=["prints a list", "fails", "drops it", "reads it"],
)
def test_parts_of_text_reach_the_model_under_any_template(llama, monkeypatch, content):
    monkeypatch.setattr(llama.tokenizer, "chat_template", "{% for message in messages %}w2 " + content + "{% endfor %}")
    # A table gives every part all of its columns.
    chat = [{"role": "user", "content": [TEXT, {"type": "text", "text": "w8", "image": None}], "images": []}]
    assert llama.to_tokens(chat).tolist() == [[2, 7, 8]]


@pytest.fixture
def thinker(llama, monkeypatch):
    """w4 ends a turn, and w9 stands for an empty thought."""
    turns = "{{ bos_token }}{% for message in messages %} w2 {{ message.content }} w4{% endfor %}"
    reply = "{% if add_generation_prompt %} w3{% if enable_thinking is false %} w9{% endif %}{% endif %}"
    monkeypatch.setattr(llama.tokenizer, "chat_template", turns + reply)
    return llama


def test_template_kwargs_reach_the_template_from_every_call(thinker, tmp_path):
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    ids = thinker.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, enable_thinking=False)["input_ids"]
    assert ids[-1] == 9 and thinker.to_tokens(CHAT).tolist() == [ids[:-1]]
    assert thinker.to_tokens(CHAT, **off).tolist() == [ids]
    assert thinker.to_str_tokens(CHAT, **off)[-1] == "w9"
    assert thinker(CHAT, **off).shape[1] == len(ids)
    assert thinker.run_with_cache(CHAT, **off)[1].input_ids.tolist() == [ids]
    assert thinker.generate(CHAT, 1, return_type="tokens", **off)[0, :-1].tolist() == ids
    assert len(next(thinker.iter_activations([CHAT], "hook_embed", **off))["hook_embed"]) == len(ids)
    assert len(thinker.harvest([CHAT], tmp_path, "hook_embed", verbose=False, **off)[:]["hook_embed"]) == len(ids)
    with pytest.raises(ValueError, match="chat_template_kwargs changed"):
        thinker.harvest([CHAT], tmp_path, "hook_embed", verbose=False)


def test_template_kwargs_that_would_do_nothing_are_refused(thinker):
    with pytest.raises(ValueError, match="does not read 'thinking'"):
        thinker.generate(CHAT, chat_template_kwargs={"thinking": False})
    for prompt in ("w5", [5]):
        with pytest.raises(ValueError, match="needs chat messages"):
            thinker(prompt, chat_template_kwargs={"enable_thinking": False})


def test_generation_continues_the_assistants_final_message(thinker):
    chat, closed = [*CHAT, {"role": "assistant", "content": "w11"}], [0, 2, 7, 8, 4, 2, 11, 4]
    assert thinker.to_tokens(chat).tolist() == [closed]
    assert thinker.to_tokens(chat, chat_template_kwargs={"continue_final_message": True}).tolist() == [closed[:-1]]
    for given, ids in [
        ({}, closed[:-1]),
        ({"continue_final_message": False}, closed),
        ({"add_generation_prompt": True}, [*closed, 3]),
    ]:
        assert thinker.generate(chat, 1, return_type="tokens", chat_template_kwargs=given)[0, :-1].tolist() == ids


def test_the_reply_alone(llama):
    chats = [CHAT, [*CHAT, {"role": "assistant", "content": "w11"}]]
    assert llama.generate(chats, reply_only=True, **saying([12, 13])) == [" w12 w13"] * 2
    assert llama.generate(chats, reply_only=True, return_type="tokens", **saying([12, 13])).tolist() == [[12, 13]] * 2


def test_a_message_that_the_template_would_drop_is_refused(llama):
    picky = (
        "{% for each in messages %}{% if each.role in ['user', 'critic'] %} {{ each.content }}{% endif %}{% endfor %}"
    )
    options = {"chat_template_kwargs": {"chat_template": picky}}
    chat = [{"role": "critic", "content": "w5"}, {"role": "user", "content": "w6"}]
    assert llama.to_tokens(chat, **options).tolist() == [[5, 6]]
    with pytest.raises(ValueError, match="leaves out messages of the role 'User'"):
        llama.to_tokens([*chat, {"role": "User", "content": "w7"}], **options)
