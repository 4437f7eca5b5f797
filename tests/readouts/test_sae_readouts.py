"""SAEs whose features have signs or a context, or whose config says how they must be applied."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from transformer_lens_vllm import readouts
from transformer_lens_vllm.server.openai.catalogue import Catalogue

from ..support import assert_close, boot_oracle, random_tokens
from ..support import readouts as checks
from ..support.generation import streamed
from ..support.readouts import PRE, Z
from ..support.saes import random_sae

ROWS = [random_tokens(length, seed=length).tolist() for length in (7, 3, 12)]
TOKENS = random_tokens(2, 6)
assert_top = partial(checks.assert_top, by_size=True)


def dense(oracle, sae, row):
    return sae.encode(oracle.run_with_cache(torch.tensor([row]), names_filter=PRE)[1][PRE])[0].detach()


def features(bridge, sae, hook=PRE, input=TOKENS, **options):
    readout = sae if isinstance(sae, readouts.Readout) else readouts.Features(hook, sae, 6)
    cache = bridge.run_with_cache(input, readouts={"sae": readout}, return_type=None, **options)[1]
    return cache["sae.values"], cache["sae.indices"]


def temporal_sae():
    return random_sae(PRE, "TemporalSAE", n_heads=2, bottleneck_factor=2, kval_topk=8)


@pytest.mark.parametrize("make", [lambda: random_sae(PRE, "AbsTopKSAE", k=6), temporal_sae], ids=["signs", "context"])
def test_features_are_those_of_encode_in_every_kind_of_call(llama, llama_oracle, make):
    sae = make()
    expected, named = [dense(llama_oracle, sae, row) for row in ROWS], {"sae": readouts.Features(PRE, sae, 6)}
    assert (expected[0] < 0).any() == (type(sae).__name__ == "AbsTopKSAE")
    values, indices = features(llama, sae, input=ROWS, padding_side="left")
    for row, x in enumerate(expected):
        assert_top(values[row, -len(x) :], indices[row, -len(x) :], x)
    assert_top(*features(llama, sae, input=ROWS, pos_slice=[-1, 1]), torch.stack([x[[-1, 1]] for x in expected]))
    pools = {None: lambda x: x, "last": lambda x: x[-1:], "mean": lambda x: x.mean(dim=0, keepdim=True)}
    for pool, pooled in pools.items():
        (batch,) = llama.iter_activations(ROWS, readouts=named, pool=pool)
        assert_top(batch["sae.values"], batch["sae.indices"], torch.cat(list(map(pooled, expected))))
    tokens, cache = llama.generate(TOKENS[:1], 3, False, return_cache=True, readouts=named)
    assert_top(cache["sae.values"][0], cache["sae.indices"][0], dense(llama_oracle, sae, tokens[0].tolist()))
    by_feature = torch.cat(expected).T
    strongest = by_feature.gather(1, by_feature.abs().topk(2).indices)
    assert_close(llama.top_activations(ROWS, named["sae"], k=2, batch_tokens=12).values, strongest)


def test_a_stream_refuses_an_sae_that_reads_the_context(llama):
    named = {"sae": readouts.Features(PRE, temporal_sae(), 6)}
    with pytest.raises(NotImplementedError, match="return_cache"):
        streamed(llama, TOKENS, max_new_tokens=2, readouts=named)


def test_an_sae_of_one_head_reads_that_head(llama, llama_oracle):
    sae = random_sae("blocks.2.attn.hook_q", d_in=32)
    sae.cfg.metadata.hook_head_index = 3
    queries = llama_oracle.run_with_cache(TOKENS)[1]["q", 2]
    assert_top(*features(llama, sae, "blocks.2.attn.hook_q"), sae.encode(queries[:, :, 3]))
    sae.cfg.metadata.hook_head_index = 4
    with pytest.raises(ValueError, match="reads head 4"):
        features(llama, sae, "blocks.2.attn.hook_q")


def trained_with(hook, kind="StandardSAE", **flags):
    sae = random_sae(hook, kind)
    sae.cfg.metadata.model_from_pretrained_kwargs = flags
    return sae


@pytest.fixture(scope="module")
def centred(tiny):
    """TransformerLens' cache, under the processing that the SAEs ask for."""
    oracle = boot_oracle(tiny("gpt2"))
    oracle.enable_compatibility_mode(fold_ln=False, center_unembed=False, fold_value_biases=False)
    return oracle.run_with_cache(TOKENS)[1]


@pytest.mark.parametrize("kind", ["StandardSAE", "GatedSAE"])
def test_features_are_of_the_centred_stream_if_the_config_says_so(gpt2, centred, kind):
    sae = trained_with(PRE, kind, center_writing_weights=True)
    assert_top(*features(gpt2, sae), sae.encode(centred[PRE]))
    gpt2.enable_compatibility_mode()
    assert_top(*features(gpt2, sae), sae.encode(centred[PRE]))


def test_so_are_a_servers(gpt2, centred, tmp_path):
    sae = trained_with(PRE, center_writing_weights=True)
    sae.save_model(tmp_path)
    catalogue = Catalogue(SimpleNamespace(presets={}, saes={"sae": tmp_path}))
    assert_top(*features(gpt2, catalogue.features("sae", None, 6)), sae.encode(centred[PRE]))


def test_a_step_that_changes_nothing_here_asks_for_nothing(llama, llama_oracle):
    sae = trained_with(PRE, center_writing_weights=True, fold_ln=True)
    assert_top(*features(llama, sae), sae.encode(llama_oracle.run_with_cache(TOKENS)[1][PRE]))


def test_other_processing_is_refused_until_the_bridge_has_it(gpt2, centred):
    for hook, flag in [("blocks.1.mlp.hook_in", "fold_ln"), (Z, "fold_value_biases")]:
        with pytest.raises(ValueError, match=f"trained with {flag}=True"):
            features(gpt2, trained_with(hook, **{flag: True}), hook)
    sae = trained_with(PRE, center_writing_weights=True)
    with pytest.raises(ValueError, match=r"enable_compatibility_mode\(center_writing_weights=True\)"):
        gpt2.run_with_saes(TOKENS, saes=sae)
    gpt2.enable_compatibility_mode(center_writing_weights=True)
    name = gpt2.get_sae_hook_name(sae)
    assert_close(gpt2.run_with_cache_with_saes(TOKENS, saes=sae, names_filter=name)[1][name], sae.encode(centred[PRE]))
    with pytest.raises(ValueError, match="trained with center_writing_weights=False"):
        features(gpt2, trained_with(PRE, center_writing_weights=False))
