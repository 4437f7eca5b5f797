"""Which calls get an SAE, and what is refused with one."""

import asyncio
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from transformer_lens_vllm import edits, patching

from ..support import assert_close, random_tokens, relative_error
from ..support.generation import streamed
from ..support.saes import random_sae

PRE, MLP, LATE = "blocks.1.hook_resid_pre", "blocks.2.hook_mlp_out", "blocks.3.hook_resid_post"
FEATURES = f"{PRE}.hook_sae_acts_post"
TOKENS = random_tokens(2, 5)
GREEDY = {"do_sample": False, "stop_at_eos": False, "max_new_tokens": 4}


@pytest.fixture
def bridge(llama):
    with torch.no_grad():
        yield llama


def spliced(oracle, sae, **options):
    """TransformerLens, with the SAE as a plain hook."""
    with oracle.hooks([(sae.cfg.metadata.hook_name, lambda x, hook: sae(x))]):
        return oracle.run_with_cache(options.pop("tokens", TOKENS), **options)


def test_saes_are_added_replaced_restored_and_reset(bridge, llama_oracle):
    first, second, other = random_sae(PRE), random_sae("blocks.1.hook_in", seed=1), random_sae(MLP)
    bridge.add_sae(first)
    with pytest.raises(ZeroDivisionError), bridge.saes([second, other]):
        assert bridge.acts_to_saes == {"blocks.1.hook_in": second, MLP: other}
        bridge.reset_saes("blocks.2.mlp.hook_out")
        assert_close(bridge(TOKENS), spliced(llama_oracle, second)[0])
        raise ZeroDivisionError
    assert bridge.acts_to_saes == {PRE: first} and bridge.hook_dict[FEATURES].layer() == 1
    assert_close(bridge(TOKENS), spliced(llama_oracle, first)[0])
    bridge.run_with_saes(TOKENS, saes=other, reset_saes_end=False)
    bridge.reset_saes([PRE])
    assert bridge.acts_to_saes == {MLP: other} and FEATURES not in bridge.hook_dict
    bridge.reset_saes()
    assert_close(bridge(TOKENS), llama_oracle(TOKENS))


def test_hooks_on_features_stay_with_their_sae_until_reset(bridge):
    sae, seen = random_sae(PRE), []
    sae.add_hook("hook_sae_acts_pre", lambda x, hook: seen.append("own"))
    hooks = [(FEATURES, lambda x, hook: seen.append(hook.name))]
    bridge.run_with_hooks_with_saes(TOKENS, saes=sae, fwd_hooks=hooks, reset_hooks_end=False)
    bridge(TOKENS)
    bridge.run_with_saes(TOKENS, saes=sae, use_error_term=True)
    bridge.reset_hooks()
    bridge.run_with_saes(TOKENS, saes=sae)
    assert seen == ["own", FEATURES, "own", FEATURES, "own"]


def test_tasks_keep_their_own_saes_and_a_pools_thread_is_refused(bridge, llama_oracle):
    saes = [random_sae(PRE, seed=seed) for seed in range(2)]

    async def run(sae):
        with bridge.saes(sae):
            await asyncio.sleep(0)
            return await bridge.arun_with_cache(TOKENS, names_filter=FEATURES)

    async def both():
        return await asyncio.gather(*map(run, saes))

    clean = llama_oracle.run_with_cache(TOKENS)[1][PRE]
    for sae, (logits, cache) in zip(saes, asyncio.run(both()), strict=True):
        assert_close(logits, spliced(llama_oracle, sae)[0])
        assert_close(cache["blocks.1.hook_in.hook_sae_acts_post"], sae.encode(clean))
    with ThreadPoolExecutor(1) as pool:
        with bridge.saes(saes[0]):
            with pytest.raises(RuntimeError, match=r"Another thread.*`with bridge.saes\(\):`"):
                pool.submit(bridge, TOKENS).result()
            assert_close(pool.submit(bridge.saes()(lambda: bridge(TOKENS))).result(), llama_oracle(TOKENS))
        seen = []
        look = [(LATE, lambda x, hook: seen.append(pool.submit(lambda: bridge.acts_to_saes).result()))]
        bridge.run_with_hooks_with_saes(TOKENS, saes=saes[0], fwd_hooks=look)
        assert seen == [{}]


def test_recorders_and_streams_serve_features(bridge, llama_oracle):
    bridge.add_sae(sae := random_sae(PRE))
    with bridge.record(FEATURES) as recorder:
        bridge(TOKENS)
        steps = streamed(bridge, TOKENS, names_filter=FEATURES, **GREEDY)
        bridge.reset_saes()
        with pytest.raises(ValueError, match="close the recorder"):
            bridge(TOKENS)
    recordings, expected = list(recorder.collect().values()), []
    assert len(recordings) == 4 and len(steps) == 8
    for recording in recordings:
        expected.append(sae.encode(llama_oracle.run_with_cache(torch.tensor([recording.tokens]))[1][PRE][0]))
        assert_close(recording.activations[FEATURES], expected[-1])
    for step in steps:
        assert_close(step.activations[FEATURES], expected[2 + step.row][step.position])


def test_a_mask_with_gaps_keeps_its_columns_in_a_cache_and_loses_them_in_a_recording(bridge, llama_oracle):
    sae, mask = random_sae(PRE), torch.tensor([[1, 0, 1, 1, 0], [1, 1, 0, 0, 1]])
    with bridge.saes(sae), bridge.record(FEATURES) as recorder:
        _, cache = bridge.run_with_cache(TOKENS, attention_mask=mask, names_filter=FEATURES)
    for row, real in enumerate(mask.bool()):
        expected = sae.encode(llama_oracle.run_with_cache(TOKENS[row, real][None])[1][PRE][0])
        assert_close(cache[FEATURES][row].cpu()[real], expected)
        assert_close(recorder.collect()[row].activations[FEATURES], expected)
    assert not cache[FEATURES].cpu()[~mask.bool()].any()


def test_samples_that_end_at_a_stop_token_have_its_features(bridge, llama_oracle):
    sae, stops = random_sae(PRE), list(range(1, 120))
    with bridge.saes(sae, exclude_special_tokens=stops):
        tokens, cache = bridge.generate(
            TOKENS, n=3, seed=0, eos_token_id=stops, return_cache=True, names_filter=[FEATURES, PRE], verbose=False
        )
    assert len(set(cache.attention_mask.sum(dim=1).tolist())) > 1
    for row, real in enumerate(cache.attention_mask.bool().cpu()):
        own = tokens[row].cpu()[real]
        clean = llama_oracle.run_with_cache(own[None])[1][PRE][0]
        assert_close(cache[FEATURES][row].cpu()[real], sae.encode(clean))
        assert_close(cache[PRE][row].cpu()[real], torch.where(own[:, None] < 120, clean, sae(clean)))


def test_a_calls_features_are_freed_with_its_results(bridge):
    saes = [random_sae(PRE), random_sae(PRE.replace("1", "2"), "Transcoder", MLP)]
    gc.disable()
    try:
        with torch.enable_grad():
            loss, cache = bridge.requires_grad_(True).run_with_cache_with_saes(TOKENS, saes=saes, return_type="loss")
        kept = weakref.ref(cache[FEATURES].untyped_storage())
        assert kept() is not None
        del loss, cache
        assert kept() is None
    finally:
        gc.enable()
        bridge.requires_grad_(False)


def test_an_sae_in_another_dtype_runs_in_its_own(bridge, llama_oracle):
    sae = random_sae(PRE, dtype="float64")
    logits, cache = bridge.run_with_cache_with_saes(TOKENS, saes=sae, names_filter=FEATURES)
    with llama_oracle.hooks([(PRE, lambda x, hook: sae(x).float())]):
        assert_close(logits, llama_oracle(TOKENS))
    assert cache[FEATURES].dtype == torch.float64


def test_harvests_run_an_sae_or_refuse_it(bridge, llama_oracle, tmp_path):
    bridge.add_sae(sae := random_sae(PRE))
    (batch,) = bridge.iter_activations(TOKENS.tolist(), LATE)
    assert_close(batch.activations[LATE], spliced(llama_oracle, sae)[1][LATE].flatten(0, 1))
    with pytest.raises(ValueError, match="inside an SAE"):
        next(bridge.iter_activations(TOKENS.tolist(), lambda name: name.endswith("post")))
    with pytest.raises(ValueError, match="An SAE is attached"):
        bridge.harvest(TOKENS.tolist(), tmp_path / "out", LATE, verbose=False)


def test_a_patching_sweep_runs_the_sae(bridge, llama_oracle):
    from transformer_lens import patching as reference

    def metric(logits):
        return logits[:, -1, :9].sum()

    sae, corrupted = random_sae(PRE), random_tokens(2, 2, seed=1)
    _, clean = spliced(llama_oracle, sae, tokens=TOKENS[:, :2])
    with llama_oracle.hooks([(PRE, lambda x, hook: sae(x))]):
        expected = reference.get_act_patch_mlp_out(llama_oracle, corrupted, clean, metric)
    with bridge.saes(sae):
        assert_close(patching.get_act_patch_mlp_out(bridge, corrupted, clean.to(bridge.device), metric), expected)


def test_a_part_of_the_model_runs_the_saes_in_it(bridge, llama_oracle):
    sae, transcoder = random_sae(PRE), random_sae(PRE, "Transcoder", MLP)
    expected, cache = spliced(llama_oracle, sae)
    stream = bridge.run_with_saes(TOKENS, saes=sae, stop_at_layer=2)
    assert_close(stream, cache["blocks.2.hook_resid_pre"])
    before = bridge(TOKENS, stop_at_layer=1)
    assert_close(bridge.run_with_saes(before, saes=sae, start_at_layer=1), expected)
    with pytest.warns(UserWarning, match="does not run"):
        assert relative_error(bridge.run_with_saes(TOKENS, saes=transcoder, stop_at_layer=1), before) < 1e-5
    with pytest.raises(ValueError, match="reads a hook that this call skips"):
        bridge.run_with_saes(stream, saes=transcoder, start_at_layer=2)
    with pytest.raises(ValueError, match="needs token ids"):
        bridge.run_with_saes(before, saes=sae, start_at_layer=1, exclude_special_tokens=True)


@pytest.mark.parametrize(
    ("saes", "options", "message"),
    [
        (lambda: random_sae("blocks.9.hook_resid_pre"), {}, "Its layers are 0 to 3"),
        (lambda: random_sae(PRE, "Transcoder", "blocks.2.hook_nothing"), {}, "no hook"),
        (lambda: random_sae(MLP, "Transcoder", PRE), {}, "comes after"),
        (lambda: random_sae(None), {}, "names no hook"),
        (lambda: random_sae("blocks.1.attn.hook_z", d_in=32), {}, "has 128 numbers for each token"),
        (lambda: random_sae("blocks.1.attn.hook_pattern"), {}, "a vector for each token"),
        (lambda: [random_sae(PRE), random_sae("blocks.1.hook_in")], {}, "would replace another"),
        (lambda: [random_sae(PRE), torch.nn.Linear(2, 2)], {"reset_saes_end": False}, "not a Linear"),
        (lambda: random_sae(PRE), {"exclude_special_tokens": [999]}, "at most 319"),
        (lambda: random_sae(PRE), {"use_error_term": "yes"}, "True, False or None"),
        (lambda: random_sae(PRE), {"names_filter": f"{PRE}.hook_sae_error"}, "use_error_term=True"),
        (lambda: random_sae(MLP), {"names_filter": FEATURES}, "No attached SAE has"),
        (lambda: random_sae(PRE), {"fwd_hooks": [(FEATURES, edits.Add(torch.ones(128)))]}, "does not fit"),
        (lambda: random_sae(PRE), {"fwd_hooks": [(FEATURES, lambda x, hook: x[0])]}, "Return the same shape"),
        (
            lambda: random_sae(PRE, "TemporalSAE", n_heads=2, bottleneck_factor=2, kval_topk=5),
            {"attention_mask": torch.tensor([[1] * 5, [0, 1, 1, 1, 1]])},
            "padding on the right",
        ),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing_attached(bridge, llama_oracle, saes, options, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        bridge.run_with_cache_with_saes(TOKENS, saes=saes(), **options)
    assert bridge.acts_to_saes == {}
    assert_close(bridge(TOKENS), llama_oracle(TOKENS))


def test_resetting_a_hook_with_no_sae_is_refused(bridge):
    bridge.add_sae(random_sae(PRE))
    with pytest.raises(ValueError, match="No SAE is attached"):
        bridge.reset_saes([PRE, MLP])
    assert list(bridge.acts_to_saes) == [PRE]
