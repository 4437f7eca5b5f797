"""`generate(sampling_params=...)`, with vLLM's own class."""

import pytest
import torch
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from ..support import assert_close, random_tokens
from ..support.encoding import llama_on_both_backends  # noqa: F401
from ..support.generation import GREEDY


def test_stop_tokens_and_allowed_tokens(llama):
    greedy = llama.generate(prompt := random_tokens(1, 5, seed=4), **GREEDY)
    third = greedy[0, 7].item()
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, stop_token_ids=[third])
    assert torch.equal(llama.generate(prompt, sampling_params=params), greedy[:, :8])
    params = SamplingParams(temperature=0, max_tokens=5, min_tokens=5, stop_token_ids=[third])
    assert third not in llama.generate(prompt, sampling_params=params)[0, 5:].tolist()
    params = SamplingParams(max_tokens=3, n=2, seed=1, allowed_token_ids=[9])
    assert llama.generate("w5", sampling_params=params) == ["w5 w9 w9 w9"] * 2


def test_a_grammar_and_the_prompts_logprobs(llama, llama_oracle):
    grammar, texts = StructuredOutputsParams(choice=["w7w8"]), ["w5 w6 w7", "w8"]
    params = SamplingParams(temperature=0, logprobs=0, prompt_logprobs=2, structured_outputs=grammar)
    tokens, of_reply, of_prompt = llama.generate(texts, sampling_params=params, return_type="tokens")
    assert tokens[:, 4:].tolist() == [[7, 8, 0]] * 2
    # The grammar leaves one token at each step.
    assert of_reply.values.tolist() == [[0.0] * 3] * 2
    assert not of_prompt.values[0, :1].any() and not of_prompt.values[1, :3].any()
    for row, start in enumerate([0, 2]):
        own = tokens[row, start:].cpu()
        expected = llama_oracle(own[None])[0, :-1].log_softmax(-1)
        assert_close(of_prompt.values[row, start + 1 :], expected.gather(1, own[1:, None])[:-3, 0])
        assert_close(of_prompt.top_values[row, start + 1 :], expected[:-3].topk(2).values)


BAD_CALLS = {
    "stop outside": ({"sampling_params": SamplingParams(stop_token_ids=[999], min_tokens=1)}, ValueError, "at most"),
    "bias as text": ({"sampling_params": SamplingParams(logit_bias={3: "a"})}, TypeError, "logit_bias"),
    "long list": ({"sampling_params": SamplingParams(allowed_token_ids=[1] * 1025)}, ValueError, "logits_processors"),
    "both kinds": ({"sampling_params": SamplingParams(), "top_k": 3}, ValueError, "top_k.*not both"),
    "bad words": ({"sampling_params": SamplingParams(bad_words=["w5"])}, NotImplementedError, "bad_words"),
}


@pytest.mark.parametrize(("arguments", "error", "message"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_bad_arguments_are_refused(llama, arguments, error, message):
    with pytest.raises(error, match=message):
        llama.generate(["w5", "w6 w7"], **arguments)
    assert llama.generate("w5", 1, **GREEDY).startswith("w5")
