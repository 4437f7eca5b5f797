"""No token is handed out that was sampled from unusable logits, or after a rank failed to apply an edit."""

import asyncio

import pytest
import torch

from transformer_lens_vllm import VLLMBridge, edits, readouts

from ..support import random_tokens, random_vector

PRE, V = "blocks.1.hook_resid_pre", random_vector(128)
PROMPT, NO_TOKEN = random_tokens(1, 7), "No token can be sampled"
GREEDY = {"max_new_tokens": 6, "do_sample": False, "stop_at_eos": False}


def poison(positions=None):
    return [(PRE, edits.Scale(torch.nan, positions))]


async def streamed_until(error, message, bridge, fwd_hooks):
    tokens = []
    with pytest.raises(error, match=message):
        async for step in bridge.astream(PROMPT, fwd_hooks=fwd_hooks, **GREEDY):
            tokens.append(step.token)
    return tokens


def assert_streams_stop_in_time(bridge):
    plain = bridge.generate(PROMPT, **GREEDY)[0, 7:].tolist()
    assert asyncio.run(streamed_until(ValueError, NO_TOKEN, bridge, poison(8))) == plain[:2]
    outside = [("embed.hook_in", edits.Set(9999.0, 8))]
    tokens = asyncio.run(streamed_until(RuntimeError, "outside 0 to 319", bridge, outside))
    # The error may overtake the tokens of a step that is still on its way.
    assert tokens == plain[: len(tokens)] and len(tokens) <= 2
    assert bridge.generate(PROMPT, **GREEDY)[0, 7:].tolist() == plain


def test_an_overflow_in_float16_fails_its_own_call_alone(tiny):
    # The first overflows in the stream. The second leaves the stream finite, and some logits +inf.
    overflows = [(PRE, edits.Add(V, 3e4)), ("unembed.hook_in", edits.Set(V.sign() * 6e4))]

    async def together(bridge):
        calls = [bridge.agenerate(PROMPT, fwd_hooks=hooks, **GREEDY) for hooks in ([], *([x] for x in overflows))]
        return await asyncio.gather(*calls, return_exceptions=True)

    with VLLMBridge.from_pretrained(tiny("llama"), dtype="float16") as bridge:
        plain, *errors = asyncio.run(together(bridge))
        assert torch.equal(plain, bridge.generate(PROMPT, **GREEDY))
    assert all(isinstance(error, ValueError) and NO_TOKEN in str(error) for error in errors), errors


@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 5}, {"top_p": 0.5}, {"do_sample": False, "freq_penalty": 1.0}],
    ids=str,
)
def test_every_sampler_names_the_prompt(llama, options):
    hooks = [(PRE, edits.PerPrompt([None, edits.Scale(torch.nan, 9), None]))]
    with pytest.raises(ValueError, match="prompt 1 after 3 new tokens"):
        llama.generate(PROMPT.repeat(3, 1), 6, stop_at_eos=False, fwd_hooks=hooks, **options)


def test_a_penalty_that_overflows_is_noticed(llama):
    with pytest.raises(ValueError, match=NO_TOKEN):
        llama.generate(random_tokens(1, 30), repetition_penalty=1e-42, **GREEDY)


def test_logits_that_choose_no_token_may_be_nan(llama):
    plain = llama.generate(PROMPT, **GREEDY)
    tokens, cache = llama.generate(PROMPT, fwd_hooks=poison(12), return_cache=True, names_filter=PRE, **GREEDY)
    assert torch.equal(tokens, plain) and cache[PRE][0, 12].isnan().all()
    always = readouts.Linear(PRE, V).above(-1e9)
    assert torch.equal(llama.generate(PROMPT, fwd_hooks=poison(9), stop_when=always, **GREEDY), plain[:, :8])
    assert llama(PROMPT, fwd_hooks=poison()).isnan().all()


def test_a_stream_stops_in_time(llama):
    assert_streams_stop_in_time(llama)


@pytest.mark.slow
@pytest.mark.usefixtures("ranks")
def test_a_stream_stops_in_time_in_a_pipeline(tiny):
    """The edit of the ids fails on the first stage, and the last one samples."""
    with VLLMBridge.from_pretrained(tiny("llama"), pipeline_parallel_size=2, enforce_eager=True) as bridge:
        assert_streams_stop_in_time(bridge)


def test_a_failing_edit_reaches_each_of_its_own_calls_and_no_other(llama):
    """They would share a prefix that lacks the edit, and they share steps with a call that edits the same hook."""
    prompt, failing = random_tokens(1, 100, seed=5), [("embed.hook_in", edits.Set(9999.0, 0))]
    sound = {"fwd_hooks": [("embed.hook_in", edits.Add(1.0, 0))], **GREEDY, "max_new_tokens": 100}

    async def together():
        calls = [llama.agenerate(prompt, fwd_hooks=failing, **GREEDY) for _ in range(4)]
        return await asyncio.gather(llama.agenerate(PROMPT, **sound), *calls, return_exceptions=True)

    tokens, *errors = asyncio.run(together())
    assert all(isinstance(each, RuntimeError) for each in errors)
    assert isinstance(tokens, torch.Tensor) and torch.equal(tokens, llama.generate(PROMPT, **sound))
