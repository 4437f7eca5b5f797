"""Speculative decoding: every token and every row is what an engine without drafts gives."""

import asyncio
import json

import httpx
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from transformer_lens_vllm import VLLMBridge, edits, readouts
from transformer_lens_vllm.engine.boot.draft_check import check_drafts
from transformer_lens_vllm.protocol.ops import Positions
from transformer_lens_vllm.vllm_compat.worker.drafts import match_drafts

from ..support import HAS_GPU, assert_caches_close, assert_close, engine_of, random_vector, save_tiny_model
from ..support.drafts import (
    CRAMPED,
    FEW_TOKENS,
    NGRAM,
    POST,
    PRE,
    STOPS,
    among_few,
    assert_edited_preempted_and_stopped_alike,
    assert_rows_are_of_their_tokens,
    assert_same,
    prompts_of,
    save_head,
    steering,
)
from ..support.families import NO_FLOAT32_ROUTER
from ..support.generation import GREEDY, PATTERN
from ..support.pooling import POOLS
from ..support.serving import decoded, running_server
from ..support.steps import Counted


@pytest.fixture(scope="module")
def drafting(tiny):
    with VLLMBridge.from_pretrained(tiny("llama"), speculative_config=NGRAM, **CRAMPED) as bridge:
        yield bridge


@pytest.mark.parametrize("seed", [0, 100])
def test_tokens_and_rows_under_edits_preemption_and_stops(drafting, llama, seed):
    counts = assert_edited_preempted_and_stopped_alike(drafting, llama, seed)
    assert counts.eager == 0 or not HAS_GPU


def test_rows_that_travel_as_between_hosts(drafting, llama, monkeypatch):
    allocator = engine_of(drafting).runtime.allocator
    allocate = allocator.allocate

    def allocate_paged(job):
        allocate(job)
        job.paged = True

    monkeypatch.setattr(allocator, "allocate", allocate_paged)
    assert_same(drafting, llama, prompts_of(), device="cpu", **among_few(stop=STOPS))


def test_a_reply_may_fill_the_context(drafting, llama):
    assert_same(drafting, llama, prompts_of([8]), **among_few(120))


def test_an_edit_with_a_value_for_each_position(drafting, llama):
    edit = edits.Add(random_vector(20, 128), positions=slice(10, 30))
    assert_same(drafting, llama, prompts_of([8, 8]), fwd_hooks=[(PRE, edit)], **among_few(30))


@pytest.mark.parametrize("pool", POOLS)
def test_no_rejected_draft_enters_a_pool(drafting, llama, pool):
    stopping = among_few(stop=STOPS)
    assert_same(drafting, llama, prompts_of(), positions="generated", pool=pool, **stopping)


def test_stop_when_fires_at_the_same_token(drafting, llama):
    probe = readouts.Linear(POST, random_vector(128))
    options = {"readouts": {"probe": probe}, "positions": "generated"} | among_few(40)
    values = llama.generate(prompts_of(), return_cache=True, **options)[1]["probe"].flatten().sort().values
    rule = probe.above(values[-16:-14].mean().item())
    _, cache = assert_same(drafting, llama, prompts_of(), stop_when=rule, return_stop_reasons=True, **options)
    assert len(set(cache.attention_mask.sum(dim=1).tolist())) > 1


def test_penalties_count_accepted_drafts_alone(drafting, llama):
    assert_same(drafting, llama, prompts_of(), **among_few(30, frequency_penalty=0.1, repetition_penalty=1.1))


def test_log_probabilities(drafting, llama):
    with Counted(drafting) as counts:
        _, ours = drafting.generate(prompts_of(), **among_few(30, logprobs=2))
    _, theirs = llama.generate(prompts_of(), **among_few(30, logprobs=2))
    assert 0 < counts.accepted_tokens < counts.drafted_tokens
    assert_close(ours.values, theirs.values)
    assert_close(ours.top_values, theirs.top_values)


def test_a_stream_has_one_event_for_each_token(drafting, llama):
    async def events(bridge):
        options = {"names_filter": POST, "fwd_hooks": steering(1)} | among_few(40)
        del options["verbose"]
        return [event async for event in bridge.astream(prompts_of([12])[0], **options)]

    with Counted(drafting) as counts:
        ours = asyncio.run(events(drafting))
    assert 0 < counts.accepted_tokens < counts.drafted_tokens
    for own, expected in zip(ours, asyncio.run(events(llama)), strict=True):
        assert (own.position, own.token) == (expected.position, expected.token)
        assert_close(own.activations[POST], expected.activations[POST])


def test_calls_that_need_one_token_a_step_run_beside_drafts(drafting, llama):
    def calls(bridge, seen):
        def hook(x, hook):
            seen.append(x.shape[1])
            return x * 1.1

        def processor(token_ids, logits):
            return logits.roll(len(token_ids))

        cached = {"return_cache": True, "names_filter": [POST]}
        short = {"max_new_tokens": 12, **cached, **GREEDY}
        return [
            bridge.agenerate(prompts_of([6]), **cached, **among_few(80)),
            bridge.agenerate(prompts_of([1]), fwd_hooks=[(PRE, hook)], **short),
            bridge.agenerate(prompts_of([3]), logits_processors=[processor], **short),
            bridge.agenerate(prompts_of([4]), **short | {"names_filter": [PATTERN]}),
        ]

    async def together(bridge, seen):
        return await asyncio.gather(*calls(bridge, seen))

    seen = []
    with Counted(drafting) as counts:
        ours = asyncio.run(together(drafting, seen))
    assert 0 < counts.accepted_tokens < counts.drafted_tokens
    assert seen == [1] * 13
    for (tokens, cache), expected in zip(ours, asyncio.run(together(llama, [])), strict=True):
        assert tokens.tolist() == expected[0].tolist()
        assert_caches_close(cache, expected[1])


def test_the_prefix_cache_keeps_no_rejected_draft_and_no_edit(drafting, llama):
    edited = {"fwd_hooks": [(PRE, edits.Add(random_vector(128), positions=slice(40, None)))]}
    longer = drafting.generate(prompts_of([9], seed=7), **edited, **among_few(70)).tolist()
    for options, n_reused in ((edited, 64), ({}, 32)):
        options = options | {"pool": "mean"}
        counts, _ = assert_same(
            drafting, llama, longer, positions="generated", **options, **among_few(45, frequency_penalty=0.2)
        )
        assert counts.tokens - counts.drafted_tokens + counts.accepted_tokens < 79 + 45 + 8 - n_reused


def test_unusable_logits_are_reported_at_their_own_token(drafting):
    options = {"fwd_hooks": [("ln_final.hook_normalized", edits.Scale(1e38, positions=[20]))] * 2}
    with pytest.raises(ValueError, match="after 13 new tokens"):
        drafting.generate(prompts_of([8]), **options, **among_few(30, allowed_token_ids=[5]))
    assert drafting.generate(prompts_of([8]), **options, **among_few(13, allowed_token_ids=[5])).shape == (1, 21)


@given(st.lists(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 1), st.integers(0, 5)), min_size=1, max_size=4)))
def test_drafts_are_accepted_up_to_the_first_that_differs(requests):
    requests = [*requests, [(0, 0, 1)]]
    tokens, inputs, health = torch.tensor([row for rows in requests for row in rows]).T
    edges = torch.tensor([0, *map(len, requests)]).cumsum(0).int()
    sampled, n_sampled, flags = match_drafts(tokens, inputs, health == 0, edges, 4)
    for number, rows in enumerate(requests):
        count = 1
        while count < len(rows) and rows[count - 1][0] == rows[count][1] and rows[count - 1][2]:
            count += 1
        assert sampled[number, : n_sampled[number]].tolist() == [row[0] for row in rows[:count]]
        assert flags[number] == count * (rows[count - 1][2] == 0)


@pytest.mark.parametrize("fault", ["an edit one position late", "no draft accepted"])
def test_the_boot_check_finds(drafting, fault):
    engine = engine_of(drafting)

    def run(job):
        if job.spec.generation and fault == "no draft accepted":
            for request in job.requests:
                request.drafts = iter([[1]] * 100)
        elif job.spec.generation:
            (writes,) = job.spec.writes.values()
            writes[0] = replace(writes[0], positions=Positions(writes[0].positions.stop, writes[0].positions.stop + 1))
        engine.run(job)

    with pytest.raises(NotImplementedError, match="failed the boot check"):
        check_drafts(engine.runtime.info, run, engine.step_counts)


@pytest.mark.parametrize(
    "sampling",
    [
        {"stop_token_ids": [47], "min_tokens": 9},
        {"temperature": 1.5, "seed": 3, "presence_penalty": 0.5},
        {"temperature": 1.0, "seed": 4, "top_k": 3},
    ],
    ids=["min_tokens", "penalty", "top_k"],
)
def test_seeds_and_least_lengths_give_the_same_tokens(drafting, llama, sampling):
    options = among_few(40, **sampling)
    with Counted(drafting) as counts:
        ours = drafting.generate(prompts_of(), **options)
    assert ours.tolist() == llama.generate(prompts_of(), **options).tolist()
    assert (counts.accepted_tokens > 0) == HAS_GPU


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculative_config": NGRAM | {"method": "suffix"}}, "'suffix'"),
        ({"speculative_config": {"model": "some/drafter"}}, "Name one of"),
        ({"speculative_config": NGRAM | {"rejection_sample_method": "synthetic"}}, "rejection_sample_method"),
        ({"speculative_config": NGRAM, "pipeline_parallel_size": 2}, "pipeline"),
        ({"speculative_config": NGRAM, "hf_overrides": {"layer_types": ["linear_attention"] * 4}}, "recurrent"),
    ],
)
def test_what_cannot_be_shown_right_is_refused(tiny, options, message):
    with pytest.raises(NotImplementedError, match=message):
        VLLMBridge.from_pretrained(tiny("llama"), **options)


@pytest.mark.slow
def test_two_ranks(tiny, llama, ranks):
    options = {"speculative_config": NGRAM, "tensor_parallel_size": 2, **CRAMPED}
    with VLLMBridge.from_pretrained(tiny("llama"), **options) as bridge:
        counts = assert_edited_preempted_and_stopped_alike(bridge, llama)
    assert counts.eager == 0 or not HAS_GPU


@pytest.mark.slow
@pytest.mark.parametrize("method", ["eagle", "eagle3"])
def test_an_eagle_head(tiny, llama, tmp_path, method):
    head = save_head(method, tiny("llama"), tmp_path)
    with VLLMBridge.from_pretrained(tiny("llama"), speculative_config=head, **CRAMPED) as bridge:
        counts = assert_edited_preempted_and_stopped_alike(bridge, llama)
        assert engine_of(bridge).runtime.lanes.support == engine_of(llama).runtime.lanes.support
    assert counts.eager == 0 or not HAS_GPU


@pytest.mark.slow
def test_a_models_own_mtp_head(tmp_path, monkeypatch):
    if NO_FLOAT32_ROUTER:
        # vLLM then takes a plain product for this family's router.
        plain = property(lambda gate: False, lambda gate, value: None)
        gate = "vllm.model_executor.layers.fused_moe.router.gate_linear.GateLinear"
        monkeypatch.setattr(f"{gate}.allow_bf16x3_router_gemm", plain, raising=False)
    sizes = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    experts = {"intermediate_size": 192, "moe_intermediate_size": 64, "n_routed_experts": 4, "num_experts_per_tok": 2}
    config = transformers.Glm4MoeConfig(
        vocab_size=320, num_hidden_layers=4, max_position_embeddings=512, first_k_dense_replace=3, **sizes, **experts
    )
    model = save_tiny_model(config, tmp_path)
    head = save_head("mtp", model, tmp_path)
    dtype, tolerance = ("bfloat16", 0.05) if HAS_GPU else ("float32", 1e-4)
    with VLLMBridge.from_pretrained(model, speculative_config=head, dtype=dtype, **CRAMPED) as bridge:
        assert assert_rows_are_of_their_tokens(bridge, "blocks.2.hook_resid_post", tolerance).recomputed_tokens > 0


@pytest.mark.slow
def test_a_server(tiny, llama):
    (prompt,) = prompts_of([9])
    _, cache = llama.generate([prompt], return_cache=True, names_filter=POST, **among_few(40))
    request = {"model": "tiny", "prompt": prompt, "max_tokens": 40, "temperature": 0, "stream": True}
    request |= {"ignore_eos": True, "allowed_token_ids": FEW_TOKENS, "lens": {"capture": [POST]}}
    flags = ("--served-model-name", "tiny", "--vllm", f"speculative_config={json.dumps(NGRAM)}")
    with running_server(tiny("llama"), *flags) as server, VLLMBridge.connect(server.url) as connected:
        with Counted(connected) as counts:
            lines = httpx.post(f"{server.url}/v1/completions", json=request, timeout=60).text.splitlines()
        assert 0 < counts.accepted_tokens < counts.drafted_tokens
        choices = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]
        rows = [decoded(each["lens"]["activations"][POST]) for each in choices if each.get("lens")]
        assert_close(torch.cat(rows), cache[POST][0])
        assert_same(connected, llama, prompts_of(), positions="generated", pool="max", **among_few(stop=STOPS))
