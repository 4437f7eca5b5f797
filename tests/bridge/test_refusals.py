"""One table of refusals, through a local bridge, a connected one and the OpenAI routes."""

import json
import re
from dataclasses import dataclass, field

import httpx
import pytest
import torch
from vllm import SamplingParams

from transformer_lens_vllm import VLLMBridge, edits, readouts

from ..support import D_VOCAB, assert_close, random_tokens, random_vector
from ..support.adapters import DTYPE, TOLERANCE, make_adapter
from ..support.serving import encoded, running_server

pytestmark = pytest.mark.slow
PRE, RESULT, Q_INPUT = "blocks.1.hook_resid_pre", "blocks.2.attn.hook_result", "blocks.2.hook_q_input"
PROMPT, V = random_tokens(7).tolist(), random_vector(128)
CHAT, ERRORS = [{"role": "user", "content": "w5"}], (ValueError, IndexError, NotImplementedError, RuntimeError)


@dataclass
class Ask:
    """One generation, as any route can be asked for it."""

    prompt: list = field(default_factory=lambda: PROMPT)
    # The hook, the `op`, its value, and any positions.
    edit: tuple | None = None
    capture: str | None = None
    probe: torch.Tensor | None = None
    adapted: bool = False
    sampling: dict = field(default_factory=dict)
    template_kwargs: dict | None = None

    def arguments(self, lora):
        params = SamplingParams(**{"max_tokens": 4, "temperature": 0, "ignore_eos": True} | self.sampling)
        given = {"sampling_params": params, "lora": lora if self.adapted else None}
        if self.edit:
            hook, op, value, positions = self.edit
            kind = {"add": edits.Add, "set": edits.Set, "project_out": edits.ProjectOut}[op]
            given["fwd_hooks"] = [(hook, kind(value, positions=positions))]
        if self.capture:
            given["names_filter"] = self.capture
        if self.probe is not None:
            given["readouts"] = {"probe": readouts.Linear(PRE, self.probe)}
        return given | {"chat_template_kwargs": self.template_kwargs}

    def request(self):
        lens = {"capture": [self.capture] if self.capture else []}
        if self.edit:
            hook, op, value, positions = self.edit
            lens["edits"] = [{"hook": hook, "op": op, "value": encoded(torch.as_tensor(value)), "positions": positions}]
        if self.probe is not None:
            lens["readouts"] = {"probe": {"kind": "linear", "hook": PRE, "weight": encoded(self.probe)}}
        body = {"model": "tuned" if self.adapted else "tiny", "max_tokens": 4, "temperature": 0, "ignore_eos": True}
        body |= self.sampling | {"lens": lens, "return_token_ids": True}
        if self.prompt and isinstance(self.prompt[0], dict):
            return "chat/completions", body | {"messages": self.prompt, "chat_template_kwargs": self.template_kwargs}
        return "completions", body | {"prompt": self.prompt}


def saying(content, **more):
    return [{"role": "user", "content": content, **more}]


NO_TOKEN, BASE_WEIGHTS = "No token can be sampled", "computed from the base weights"
REFUSALS = {
    "id outside the vocabulary": (Ask([5, D_VOCAB]), f"{D_VOCAB}"),
    "prompt over the limit": (Ask([5] * 513), "512"),
    "image": (Ask(saying([{"type": "image_url", "image_url": {"url": "data:,"}}])), "no images"),
    "image beside the content": (Ask(saying("w5", images=["AA=="])), "no images"),
    "message with no content": (Ask(saying(None, text="w5")), "'content'"),
    "option that the template ignores": (Ask(CHAT, template_kwargs={"thinks": False}), "does not read 'thinks'"),
    "misspelt hook": (Ask(capture="blocks.1.hook_resid_pri"), "hook_resid_pre"),
    "hook that the model lacks": (Ask(capture="hook_pos_embed"), "no learned position embedding"),
    "edit of another width": (Ask(edit=(PRE, "add", V[:100], None)), "100"),
    "edit of no direction": (Ask(edit=(PRE, "project_out", V * 0, None)), "needs a direction"),
    "edit beyond the end": (Ask(edit=(PRE, "add", V, 50)), "50"),
    "edit of the logits": (Ask(edit=("unembed.hook_out", "add", 1.0, None)), "logit"),
    "probe of another width": (Ask(probe=V[:100]), "width 100"),
    "probe of NaN": (Ask(probe=V * torch.nan), "not finite"),
    "id set outside the vocabulary": (Ask(edit=("embed.hook_in", "set", 9999.0, None)), "outside 0 to 319"),
    "the same in a reply": (Ask(edit=("embed.hook_in", "add", 9999.0, "generated")), "outside 0 to 319"),
    "the same in a chat": (Ask(CHAT, edit=("embed.hook_in", "add", -9999.0, 0)), "outside 0 to 319"),
    "NaN vector": (Ask(edit=(PRE, "add", V * torch.nan, None)), NO_TOKEN),
    "infinite vector in a reply": (Ask(edit=(PRE, "add", V * torch.inf, "generated")), NO_TOKEN),
    "every token ruled out": (
        Ask(sampling={"allowed_token_ids": [5], "stop_token_ids": [5], "min_tokens": 2}),
        f"{NO_TOKEN}|min_tokens",
    ),
    "head results of an adapter": (Ask(capture=RESULT, adapted=True), BASE_WEIGHTS),
    "edit of those": (Ask(edit=(RESULT, "set", 0.0, None), adapted=True), BASE_WEIGHTS),
    "edit of its heads' inputs": (Ask(edit=(Q_INPUT, "add", V, None), adapted=True), BASE_WEIGHTS),
    "bad words": (Ask(sampling={"bad_words": ["w5"]}), "bad_words"),
    "too many log-probabilities": (Ask(sampling={"logprobs": 21}), "20"),
}


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, make_adapter(tiny("llama"), folder, 0)


@pytest.fixture(scope="module")
def server(tiny, adapter):
    folder = adapter[0]
    edits.save(folder / "late.edits", [(PRE, edits.Add(V, positions="generated"))])
    names = ["--served-model-name", "tiny", "--lora", f"tuned={folder}", "--preset", f"late={folder}/late.edits"]
    with running_server(tiny("llama"), "--dtype", DTYPE, *names) as server:
        yield server


@pytest.fixture(scope="module", params=["local", "connected"])
def route(request, tiny, adapter):
    """A bridge, and what it calls the adapter."""
    if request.param == "local":
        bridge, lora = VLLMBridge.from_pretrained(tiny("llama"), dtype=DTYPE, enable_lora=True), adapter[0]
    else:
        bridge, lora = VLLMBridge.connect(request.getfixturevalue("server").url), "tuned"
    with bridge:
        bridge.set_use_attn_result(True)
        bridge.set_use_split_qkv_input(True)
        yield bridge, lora


@pytest.fixture(scope="module")
def next_token(llama_oracle):
    return int(llama_oracle(torch.tensor([PROMPT]))[0, -1].argmax())


def post(server, ask, **more):
    path, body = ask.request()
    return httpx.post(f"{server.url}/v1/{path}", json=body | more, timeout=120)


@pytest.mark.parametrize(("ask", "message"), REFUSALS.values(), ids=REFUSALS)
def test_a_bridge_refuses(route, next_token, ask, message):
    bridge, lora = route
    with pytest.raises(ERRORS, match=message):
        bridge.generate(ask.prompt, return_cache=bool(ask.capture) or ask.probe is not None, **ask.arguments(lora))
    assert bridge.generate(PROMPT, 1, do_sample=False)[0, -1] == next_token


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
@pytest.mark.parametrize(("ask", "message"), REFUSALS.values(), ids=REFUSALS)
def test_the_openai_routes_refuse(server, next_token, ask, message, stream):
    reply = post(server, ask, stream=stream)
    if stream and reply.status_code == 200:
        *chunks, error = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]
        # Only a token that the edit has yet to reach may come first.
        n_tokens = sum(len(choice.get("token_ids") or ()) for chunk in chunks for choice in chunk["choices"])
        assert n_tokens <= (ask.edit is not None and ask.edit[3] == "generated")
    else:
        assert reply.status_code in (400, 422), reply.text
        error = reply.json()
    assert re.search(message, error["error"]["message"]), error
    assert post(server, Ask()).json()["choices"][0]["token_ids"][0] == next_token


def test_echo_scores_several_prompts_under_an_adapter(server, adapter):
    # So many that some share a step.
    prompts = [random_tokens(length, seed=length).tolist() for length in range(40, 56)]
    reply = post(server, Ask(prompts, adapted=True), echo=True, logprobs=1, max_tokens=1)
    for prompt, choice in zip(prompts, reply.json()["choices"], strict=True):
        expected = adapter[1](torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
        assert_close(torch.tensor(choice["logprobs"]["token_logprobs"][1:-1]), expected, TOLERANCE)


def test_a_harness_cannot_score_an_edit_that_comes_after_its_answer(server):
    scoring = {"echo": True, "logprobs": 1, "max_tokens": 1}
    for reply in (
        post(server, Ask(), model="late", **scoring),
        post(server, Ask(edit=(PRE, "add", V, -1)), **scoring),
    ):
        assert reply.status_code == 422 and "too late" in reply.text
    assert post(server, Ask(edit=(PRE, "add", V, -2)), **scoring).status_code == 200
    assert post(server, Ask(), model="late").status_code == 200
