"""One readout of each kind, and the same arithmetic on TransformerLens' cache."""

import torch

from transformer_lens_vllm import readouts

from . import assert_close, random_vector

PRE, POST, Z = "blocks.1.hook_resid_pre", "blocks.2.hook_resid_post", "blocks.2.attn.hook_z"
WEIGHT, BIAS = random_vector(128, 3, seed=5), random_vector(3, seed=6)


class TanhEncoder(torch.nn.Module):
    """No SAE that the engine knows."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(random_vector(128, 40, seed=7) / 50)

    def encode(self, x):
        return (x @ self.weight + 0.1).tanh()


def every_kind(sae=None):
    """Name -> a readout, and its dense value as a function of a model and its cache."""
    module = TanhEncoder()
    kinds = {
        "probe": (readouts.Linear(PRE, WEIGHT, BIAS), lambda model, cache: cache[PRE] @ WEIGHT + BIAS),
        "module": (readouts.Features(POST, module, top_k=4), lambda model, cache: module.encode(cache[POST])),
        "lens": (readouts.TopTokens(POST, k=5), lambda model, cache: model.unembed(model.ln_final(cache[POST]))),
    }
    if sae is not None:
        kinds["sae"] = readouts.Features(PRE, sae, top_k=6), lambda model, cache: sae.encode(cache[PRE])
    return kinds


def named(kinds):
    return {name: readout for name, (readout, _) in kinds.items()}


def assert_top(values, indices, dense, what="", by_size=False):
    """Features rank by size, and logits by value. Ties may come in any order."""
    strength = torch.abs if by_size else torch.clone
    assert_close(strength(values), strength(dense).topk(values.shape[-1]).values, what=f"{what} values")
    assert_close(values, dense.gather(-1, indices.cpu()), what=f"{what} at its indices")
    assert (indices.sort().values.diff() > 0).all()


def assert_row_matches(kinds, found, oracle, tokens, positions=slice(None), hooks=()):
    """`found` holds one prompt's results, at these positions."""
    with oracle.hooks(fwd_hooks=list(hooks)):
        cache = oracle.run_with_cache(torch.as_tensor(tokens).cpu()[None], names_filter=[PRE, POST], device="cpu")[1]
    for name, (readout, dense) in kinds.items():
        expected = dense(oracle, cache)[0, positions].cpu()
        if isinstance(readout, readouts.Linear):
            assert_close(found[name], expected, what=name)
        else:
            assert_top(
                found[f"{name}.values"],
                found[f"{name}.indices"],
                expected,
                name,
                isinstance(readout, readouts.Features),
            )


def assert_cache_matches(kinds, cache, oracle, hooks=()):
    for row, real in enumerate(cache.attention_mask.bool()):
        found = {name: x[row, real] for name, x in cache.items()}
        assert_row_matches(kinds, found, oracle, cache.input_ids[row, real], hooks=hooks)
        assert not any(x[row, ~real].any() for x in cache.values())


def first_firing(levels, threshold):
    """For each row of `[batch, new token]`, how many tokens its reply keeps, and whether the last of them fired."""
    fired = (levels > threshold).cpu()
    return [(int(row.long().argmax()) + 1, True) if row.any() else (len(row), False) for row in fired]


def assert_replies_stop_where_they_fire(bridge, prompts, n_new, **options):
    probe, start = readouts.Linear(PRE, WEIGHT, BIAS), prompts.shape[1]
    options |= {"do_sample": False, "stop_at_eos": False, "return_cache": True, "readouts": {"probe": probe}}
    free, cache = bridge.generate(prompts, n_new, **options)
    levels = cache["probe"][:, start:, 1]
    # Between the two lowest peaks, so that one reply never fires.
    threshold = levels.amax(dim=1).sort().values[:2].mean().item()
    expected = first_firing(levels, threshold)
    assert len(set(expected)) > 2
    tokens, cache, reasons = bridge.generate(
        prompts, n_new, stop_when=probe.above(threshold, index=1), return_stop_reasons=True, **options
    )
    assert reasons == ["stop_when" if fired else "length" for _, fired in expected]
    assert cache.attention_mask.sum(dim=1).tolist() == [start + n_kept for n_kept, _ in expected]
    assert torch.equal(tokens, free * cache.attention_mask.to(free.device))
    return probe.above(threshold, index=1), expected
