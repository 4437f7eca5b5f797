"""Generation with capture, hooks, edits and logits processors."""

import sys
import threading

import numpy as np
import pytest
import torch

from transformer_lens_vllm import VLLMBridge, edits

from ..support import SERVERS, SMOLLM, assert_caches_close, assert_close, boot_oracle, random_tokens, random_vector
from ..support.encoding import llama_on_both_backends  # noqa: F401
from ..support.generation import (
    GREEDY,
    PATTERN,
    POST,
    PRE,
    assert_logits_processors_keep_to_their_prompts,
    assert_rows_equal_one_pass,
    streamed,
)
from ..support.written_out_edits import written_out

V = random_vector(128)


def greedy_by_full_passes(oracle, tokens, n_new, hooks):
    for _ in range(n_new):
        logits = oracle.run_with_hooks(tokens, fwd_hooks=hooks)
        tokens = torch.cat([tokens, logits[:, -1:].argmax(dim=-1)], dim=1)
    return tokens


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.parametrize("name", ["gpt2", SMOLLM])
@pytest.mark.local
def test_greedy_tokens_and_caches_match_transformer_lens(name):
    oracle, text, site = boot_oracle(name), "The weather in Paris is", "blocks.5.hook_resid_pre"
    prompt = oracle.to_tokens(text)
    options = {"max_new_tokens": 4, "return_cache": True, **GREEDY}
    with VLLMBridge.from_pretrained(name) as bridge:
        (ours, cache), (theirs, expected) = (model.generate(text, **options) for model in (bridge, oracle))
        assert ours == theirs
        assert_caches_close(cache, expected)
        texts = [text, "Hi"]
        assert bridge.generate(texts, **GREEDY) == oracle.generate(texts, **GREEDY)
        names = [site, "blocks.9.hook_mlp_out", "ln_final.hook_out"]
        for edit, by_hand in written_out(bridge.cfg.d_model).values():
            tokens, cache = bridge.generate(prompt, fwd_hooks=[(site, edit)], names_filter=names, **options)
            for hook in (edit, by_hand):
                assert torch.equal(tokens.cpu(), greedy_by_full_passes(oracle, prompt, 4, [(site, hook)]))
                assert_rows_equal_one_pass(oracle, tokens, cache, lambda row, hook=hook: [(site, hook)])


def test_a_ragged_batch_has_a_row_for_every_token_and_no_second_pass(llama, llama_oracle):
    texts, before = ["w5 w6 w7 w8", "w9"], llama.step_counts.tokens
    tokens, cache, prompts = llama.generate(
        texts, 5, return_type="tokens", return_cache=True, return_input_tokens=True, **GREEDY
    )
    assert llama.step_counts.tokens - before == cache.attention_mask.sum() == 5 + 2 + 2 * 5
    assert torch.equal(tokens.cpu(), llama_oracle.generate(texts, 5, return_type="tokens", **GREEDY))
    assert torch.equal(prompts, tokens[:, :5])
    assert_rows_equal_one_pass(llama_oracle, tokens, cache)
    ours, theirs = (model.generate(texts, 3, output_logits=True, **GREEDY) for model in (llama, llama_oracle))
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))


@pytest.mark.parametrize("names", [[POST], [POST, PATTERN]])
def test_an_early_stop_token_has_its_row_and_none_follows(llama, llama_oracle, names):
    prompts = random_tokens(3, 4, seed=4)
    free = llama.generate(prompts, 12, **GREEDY).cpu()
    stops = [free[0, 6].item(), free[1, 8].item(), free[2, 9].item()]
    options = {"eos_token_id": stops, "do_sample": False, "verbose": False}
    tokens, cache = llama.generate(prompts, 12, return_cache=True, names_filter=names, device="cpu", **options)
    assert torch.equal(tokens.cpu(), llama_oracle.generate(prompts, 12, **options))
    assert torch.equal(tokens, llama.generate(prompts, 12, **options))
    lengths = cache.attention_mask.sum(dim=1).tolist()
    assert len(set(lengths)) > 1 and max(lengths) == tokens.shape[1] <= 10
    assert all(tokens[row, length - 1].item() in stops for row, length in enumerate(lengths))
    assert_rows_equal_one_pass(llama_oracle, tokens, cache)


def test_python_hooks_see_the_prompt_once_and_then_one_position(llama, llama_oracle):
    texts, shapes = ["w5 w6 w7", "w8"], []

    def steer(x, hook):
        shapes.append(tuple(x.shape[1:3]))
        return x + V.to(x)

    def sharpen(pattern, hook):
        shapes.append(tuple(pattern.shape[2:]))
        return pattern**2

    hooks = [(PRE, steer), (PATTERN, sharpen)]
    free = llama.generate(texts, 4, return_type="tokens", fwd_hooks=hooks, **GREEDY)
    assert shapes == [(4, 128), (4, 4), (1, 128), (1, 5), (1, 128), (1, 6), (1, 128), (1, 7)]
    shapes.clear()
    # The second prompt ends first, and stays in the batch as padding.
    options = {"eos_token_id": free[1, 4].item(), "do_sample": False, "return_type": "tokens"}
    tokens, cache = llama.generate(texts, 4, fwd_hooks=hooks, return_cache=True, names_filter=[POST], **options)
    assert cache.attention_mask.sum(dim=1).tolist() == [8, 3]
    assert len(shapes) == 2 * 5
    assert_rows_equal_one_pass(llama_oracle, tokens, cache, lambda row: hooks)


def test_three_steered_samples_each_have_their_own_cache(llama, llama_oracle):
    edit = edits.PerPrompt([edits.Add(V, 0.3, positions="generated"), edits.Add(V, 0.3, positions=-1)])
    options = {"n": 3, "seed": 7, "return_type": "tokens", "stop_at_eos": False, "fwd_hooks": [(PRE, edit)]}
    tokens, cache = llama.generate(["w5 w6", "w7"], 6, return_cache=True, names_filter=[PRE, POST], **options)
    assert len({tuple(row) for row in tokens.tolist()}) == 6
    absolute = [edits.Add(V, 0.3, positions=slice(3, None)), edits.Add(V, 0.3, positions=1)]
    assert_rows_equal_one_pass(llama_oracle, tokens, cache, lambda row: [(PRE, absolute[row // 3])])
    assert torch.equal(tokens, llama.generate(["w5 w6", "w7"], 6, **options))


def test_blocks_steered_during_generation_do_not_serve_a_follow_up(llama, llama_oracle):
    hooks = [(PRE, edits.Add(V, positions="generated"))]
    tokens = llama.generate(random_tokens(1, 20, seed=13), 60, fwd_hooks=hooks, **GREEDY)
    assert_close(llama(tokens, positions=[-1]), llama_oracle(tokens.cpu())[:, -1:])


@pytest.mark.local
def test_preempted_requests_give_the_same_rows(tiny, llama_oracle):
    hooks = [(PRE, edits.Add(V, 0.5, positions=slice(30, None)))]
    options = {"block_size": 32, "num_gpu_blocks_override": 7, "max_model_len": 128}
    with VLLMBridge.from_pretrained(tiny("llama"), **options) as bridge:
        for seed, names in enumerate([[PRE, POST], [POST, PATTERN]]):
            before = bridge.step_counts.recomputed_tokens
            tokens, cache = bridge.generate(
                random_tokens(4, 30, seed=seed), 60, return_cache=True, names_filter=names, fwd_hooks=hooks, **GREEDY
            )
            assert bridge.step_counts.recomputed_tokens > before
            assert_rows_equal_one_pass(llama_oracle, tokens, cache, lambda row: hooks)
            logits = llama_oracle.run_with_hooks(tokens.cpu(), fwd_hooks=hooks)
            assert torch.equal(logits[:, 29:-1].argmax(dim=-1), tokens.cpu()[:, 30:])
        with pytest.raises(ValueError, match="kv_cache_memory_bytes"):
            bridge.generate(random_tokens(4, 30), 60, fwd_hooks=[(PRE, lambda x, hook: x)])


def test_sampling_arguments(llama, llama_oracle):
    prompt = random_tokens(1, 5)
    options = {"max_new_tokens": 12, "stop_at_eos": False, "verbose": False}
    greedy = llama.generate(prompt, do_sample=False, **options)
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}, {"temperature": 0.0}):
        assert torch.equal(llama.generate(prompt, **narrow, **options), greedy)
    for penalty in ({"repetition_penalty": 3.0}, {"freq_penalty": 2.0, "repetition_penalty": 1.1, "temperature": 0.5}):
        ours, theirs = (model.generate(prompt, top_k=1, **penalty, **options) for model in (llama, llama_oracle))
        assert torch.equal(ours.cpu(), theirs)

    def sample(seed):
        torch.manual_seed(seed)
        return llama.generate(prompt, **options).tolist()

    assert sample(1) == sample(1) != sample(2)
    greedy = llama.generate(prompt := random_tokens(1, 5, seed=4), **GREEDY)
    third = greedy[0, 7].item()
    assert third not in greedy[0, :7].tolist()
    assert torch.equal(llama.generate(prompt, stop_strings=llama.to_string([third]), **GREEDY), greedy[:, :8])
    assert torch.equal(
        llama.generate(prompt, stopping_criteria=lambda ids, _: ids[0, -1] == third, **GREEDY), greedy[:, :8]
    )


def test_greedy_decoding_takes_no_notice_of_the_temperature(llama):
    prompt = random_tokens(1, 7)
    plain = llama.generate(prompt, 30, do_sample=False, stop_at_eos=False)
    options = {"do_sample": False, "stop_at_eos": False, "freq_penalty": 0.5}
    cold, hot = (llama.generate(prompt, 30, temperature=each, **options) for each in (0.01, 10.0))
    assert torch.equal(cold, hot) and not torch.equal(cold, plain)


@pytest.mark.parametrize("k", [0, 3])
def test_logprobs_are_the_edited_models_own(llama, llama_oracle, k):
    texts, hooks = ["w5 w6 w7", "w8"], [(PRE, edits.Add(V, 0.3))]
    options = {"max_new_tokens": 6, "temperature": 0.7, "top_k": 30, "seed": 1, "fwd_hooks": hooks, "logprobs": k}
    stop = llama.generate(texts, return_type="tokens", **options)[0][1, 6].item()
    tokens, found = llama.generate(texts, return_type="tokens", eos_token_id=stop, **options)
    assert found.values.shape == (2, 6) and found.top_tokens.shape == (2, 6, k)
    assert not found.values[1, 3:].any()
    for row, (start, n_new) in enumerate([(0, 6), (2, 3)]):
        own = tokens[row, start : 4 + n_new].cpu()
        expected = llama_oracle.run_with_hooks(own[None], fwd_hooks=hooks)[0, -n_new - 1 : -1].log_softmax(-1)
        assert_close(found.values[row, :n_new], expected.gather(1, own[-n_new:, None])[:, 0])
        assert_close(found.top_values[row, :n_new], expected.topk(k).values)
        assert torch.equal(found.top_tokens[row, :n_new].cpu(), expected.topk(k).indices)
    steps = streamed(llama, texts[0], eos_token_id=stop, **options)
    assert_close(torch.tensor([step.logprob for step in steps]), found.values[0])
    assert [list(step.top_logprobs) for step in steps] == found.top_tokens[0].tolist()


def test_a_grammar_holds_beside_edits_and_captures(llama, llama_oracle):
    hooks = [(PRE, edits.Add(V, 0.3))]
    options = {"n": 6, "seed": 0, "return_type": "tokens", "return_cache": True, "names_filter": POST}
    tokens, cache = llama.generate("w5", 8, fwd_hooks=hooks, structured_outputs={"regex": "(w7|w9){3}"}, **options)
    assert set(tokens[:, 2:5].flatten().tolist()) == {7, 9} and tokens[:, 5:].tolist() == [[0]] * 6
    assert_rows_equal_one_pass(llama_oracle, tokens, cache, lambda row: hooks)


def test_numpy_and_tensor_scalars_mean_what_pythons_numbers_do(llama):
    plain = {"max_new_tokens": 6, "top_k": 40, "temperature": 0.5, "n": 2, "seed": 3, "eos_token_id": 9}
    expected = llama.generate("w5", **plain)
    for scalar in (lambda number: np.array(number)[()], torch.tensor):
        assert llama.generate("w5", **{name: scalar(number) for name, number in plain.items()}) == expected


@pytest.mark.parametrize("seed", [-1, 2**63 - 1, 2**70])
def test_any_seed_repeats(llama, seed):
    first, second = (llama.generate("w5", 8, seed=seed, n=2, stop_at_eos=False) for _ in range(2))
    assert first == second and first[0] != first[1]


@pytest.mark.parametrize("temperature", [0.002, 8.0])
def test_a_temperature_outside_vllms_range_is_applied_as_given(llama, temperature):
    def two_tokens(token_ids, logits):
        logits[:] = -torch.inf
        logits[7], logits[8] = 2 * temperature, 0.0
        return logits

    options = {"temperature": temperature, "n": 40, "seed": 0, "logits_processors": [two_tokens]}
    sampled = llama.generate([5], 10, **options)[:, 1:]
    # Three standard deviations of 400 draws. At vLLM's own limits, 0.01 and 2, the shares would be 0.60 and 1.00.
    assert (sampled == 7).float().mean().item() == pytest.approx(torch.tensor(2.0).sigmoid().item(), abs=0.05)


def test_logits_processors_keep_to_their_prompts(llama):
    assert_logits_processors_keep_to_their_prompts(llama)


class Holding:
    """A processor that forces token 9 with an infinity."""

    def __init__(self, *things):
        self.things = things

    def __call__(self, token_ids, logits):
        logits[9] = torch.inf
        return logits


def test_a_processor_may_hold_the_bridge_and_force_a_token_with_infinity(llama):
    processors = [Holding(llama, llama.tokenizer)]
    assert llama.generate(["w5", "w6"], 2, logits_processors=processors) == ["w5 w9 w9", "w6 w9 w9"]


BAD_CALLS = {
    "fractional seed": ({"seed": 2.5}, TypeError, "seed.*whole number"),
    "fractional length": ({"max_new_tokens": 2.5}, TypeError, "max_new_tokens.*whole number"),
    "too many samples": ({"n": 10**12}, ValueError, "n.*at most 16384"),
    "infinite penalty": ({"freq_penalty": torch.inf}, ValueError, "freq_penalty.*finite"),
    "ids as stop strings": ({"stop_strings": [1]}, ValueError, "eos_token_id"),
    "eos outside": ({"eos_token_id": 999}, ValueError, "eos_token_id.*at most 319"),
    "nothing possible": ({"logits_processors": [lambda ids, logits: logits - torch.inf]}, ValueError, "one token"),
    "cannot be copied": ({"logits_processors": [Holding(threading.Lock())]}, TypeError, "Wrap it in a function"),
    "criterion exits": ({"stopping_criteria": lambda ids, scores: sys.exit("gone")}, SystemExit, "gone"),
    "too long": ({"max_new_tokens": 600}, ValueError, "context limit"),
    "filter alone": ({"names_filter": POST}, ValueError, "return_cache=True"),
    "right padding": ({"padding_side": "right"}, ValueError, "left"),
    "bad processor": ({"logits_processors": [lambda ids, logits: None]}, ValueError, "must return logits"),
    "no lora": ({"lora": "some/folder"}, ValueError, "--lora" if SERVERS else "enable_lora"),
    "many logprobs": ({"logprobs": 21}, ValueError, "logprobs"),
    "hidden logprobs": ({"logprobs": 1, "freq_penalty": 1.0}, ValueError, "output_logits"),
    "misspelt grammar": ({"structured_outputs": {"regexp": "w5"}}, ValueError, "regexp"),
    "broken grammar": ({"structured_outputs": {"regex": "("}}, ValueError, "(?i)regex|grammar"),
    "empty grammar": ({"structured_outputs": {}}, ValueError, "structured"),
}


@pytest.mark.parametrize(("arguments", "error", "message"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_bad_arguments_are_refused(llama, arguments, error, message):
    with pytest.raises(error, match=message):
        llama.generate(["w5", "w6 w7"], **arguments)
    assert llama.generate("w5", 1, **GREEDY).startswith("w5")


def test_an_end_token_outside_the_vocabulary_never_stops_a_generation(llama, monkeypatch):
    monkeypatch.setattr(llama.cfg, "eos_token_id", -1, raising=False)
    assert llama.generate([5, 6], 3, do_sample=False).shape == (1, 5)
