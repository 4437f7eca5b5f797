"""Checks of generations with drafts against an engine that has none, and tiny draft heads."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from transformer_lens_vllm import edits, readouts

from . import assert_close, random_prompts, random_vector
from .steps import Counted

PRE, POST, Z = "blocks.1.hook_resid_pre", "blocks.3.hook_resid_post", "blocks.2.attn.hook_z"
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
# Too few blocks for six replies at once.
CRAMPED = {"n_ctx": 128, "block_size": 32, "num_gpu_blocks_override": 10}
LENGTHS = (5, 9, 2, 30, 7, 4)
# Among so few, drafts are often right and often wrong. The heads below always draft the first.
FEW_TOKENS = [0, 11, 47, 200]
STOPS = ["w11 w47 w47", "w200 w11", "w47 w200 w200"]
PROBE = readouts.Linear(POST, random_vector(128, 3, seed=5))


def prompts_of(lengths=LENGTHS, seed=0):
    return random_prompts(*lengths, seed=seed)


def among_few(n_new=60, **options):
    from vllm import SamplingParams

    defaults = {"temperature": 0.0, "ignore_eos": True, "allowed_token_ids": FEW_TOKENS}
    return {"sampling_params": SamplingParams(max_tokens=n_new, **defaults | options), "verbose": False}


def steering(n_prompts, seed=0):
    """Each prompt has its own vector, and other edits begin and end inside the replies."""
    vectors = [edits.Add(random_vector(128, seed=seed + number)) for number in range(n_prompts)]
    return [
        (PRE, edits.PerPrompt(vectors)),
        ("blocks.0.hook_mlp_out", edits.Scale(-2.0, positions=slice(33, 36))),
        ("hook_embed", edits.Add(random_vector(128, seed=seed + 50), positions=[41, 43])),
    ]


def assert_same(drafting, plain, prompts, names=(PRE, POST), tolerance=1e-4, **options):
    """Tokens and rows, with drafts of which some were accepted and some rejected. Returns the counts and the cache."""
    options = {"return_cache": True, "names_filter": list(names), "readouts": {"probe": PROBE}} | options
    with Counted(drafting) as counts:
        tokens, cache, *others = drafting.generate(prompts, **options)
    expected_tokens, expected, *expected_others = plain.generate(prompts, **options)
    assert tokens.tolist() == expected_tokens.tolist()
    assert 0 < counts.accepted_tokens < counts.drafted_tokens
    assert list(cache) == list(expected)
    for name, value in cache.items():
        assert_close(value, expected[name], tolerance, name)
        # So that no one row can hide among the others.
        errors = (value - expected[name]).float().norm(dim=-1)
        assert errors.max() <= 10 * tolerance * expected[name].float().norm(dim=-1).max(), name
    for ours, theirs in zip(others, expected_others, strict=True):
        assert ours == theirs
    return counts, cache


def assert_edited_preempted_and_stopped_alike(drafting, plain, seed=0):
    """`drafting` is CRAMPED. Returns the counts of the first call."""
    prompts = prompts_of(seed=seed)
    edited = {"fwd_hooks": steering(len(prompts), seed), "return_stop_reasons": True}
    counts, _ = assert_same(drafting, plain, prompts, **edited, **among_few())
    assert counts.recomputed_tokens > 0
    stopping = among_few(stop=STOPS)
    _, cache = assert_same(drafting, plain, prompts, names=(PRE, Z), **edited, **stopping)
    assert len(set((cache.attention_mask.sum(dim=1).cpu() - torch.tensor(LENGTHS)).tolist())) > 1
    assert_same(drafting, plain, prompts, positions="generated", pool="mean", **edited, **stopping)
    return counts


def assert_rows_are_of_their_tokens(bridge, name, tolerance, lengths=LENGTHS):
    """Each row against a pass over the reply. In half precision, two engines may choose other tokens at a near tie."""
    hooks = [("blocks.0.hook_resid_post", edits.Scale(-1.0, positions=slice(33, 36)))]
    options = {"names_filter": name, "fwd_hooks": hooks}
    with Counted(bridge) as counts:
        tokens, cache = bridge.generate(prompts_of(lengths), return_cache=True, **options, **among_few())
    assert 0 < counts.accepted_tokens < counts.drafted_tokens
    for row, real in enumerate(cache.attention_mask.bool()):
        expected = bridge.run_with_cache(tokens[row, real.to(tokens.device)][None], **options)[1][name][0].float()
        errors = (cache[name][row, real] - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert errors.max() < tolerance, f"row {row}, position {errors.argmax()}"
    return counts


def save_head(method, model, folder):
    """The `speculative_config` of a head for this checkpoint whose weights are all zero. "mtp" joins the checkpoint."""
    config = json.loads(Path(model, "config.json").read_text())
    n_layers, d_model = config["num_hidden_layers"], config["hidden_size"]
    weights = load_file(Path(model, "model.safetensors"))
    last = f"model.layers.{n_layers - 1}."
    block = {name.removeprefix(last): torch.zeros_like(x) for name, x in weights.items() if name.startswith(last)}
    if method == "mtp":
        block |= {f"{name}.weight": torch.zeros(d_model) for name in ("enorm", "hnorm", "shared_head.norm")}
        block["eh_proj.weight"] = torch.zeros(d_model, 2 * d_model)
        block["embed_tokens.weight"] = weights["model.embed_tokens.weight"].clone()
        block["shared_head.head.weight"] = weights["lm_head.weight"].clone()
        weights |= {f"model.layers.{n_layers}.{name}": x for name, x in block.items()}
        folder, config = model, config | {"num_nextn_predict_layers": 1}
    elif method == "eagle":
        del block["input_layernorm.weight"]
        weights = {f"layers.0.{name}": x for name, x in block.items()} | {
            "fc.weight": torch.zeros(d_model, 2 * d_model)
        }
        config |= {"num_hidden_layers": 1}
    else:
        block |= {name: x.repeat(1, 2) for name, x in block.items() if name[-13:-7] in ("q_proj", "k_proj", "v_proj")}
        block["hidden_norm.weight"] = torch.zeros(d_model)
        own = {"fc": (d_model, 3 * d_model), "norm": (d_model,), "lm_head": (config["vocab_size"], d_model)}
        weights = {f"midlayer.{name}": x for name, x in block.items()}
        weights |= {f"{name}.weight": torch.zeros(shape) for name, shape in own.items()}
        config |= {"num_hidden_layers": 1, "draft_vocab_size": config["vocab_size"]}
        config["eagle_aux_hidden_state_layer_ids"] = [1, 2, 3]
    save_file(weights, Path(folder, "model.safetensors"))
    Path(folder, "config.json").write_text(json.dumps(config))
    return {"method": method, "num_speculative_tokens": 2, "model": str(folder)}
