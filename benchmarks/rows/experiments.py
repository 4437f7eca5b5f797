"""Whole experiments. The grids call each library's `patching` functions, and the others are written for each library.

In those, TransformerLens gets large batches, stops early where it can, and makes no logits that nobody reads.
"""

import math
from functools import partial
from typing import Any

import pandas
import torch
import transformer_lens.patching

from transformer_lens_vllm import edits, patching

from . import Check
from .calls import GREEDY, BridgeRow, Call, masked_keys

# TransformerLens' batches have as many tokens as one of vLLM's steps.
BATCH_TOKENS = 16384
# For TransformerLens' forward passes.
NOTHING_SPARE = {"output_attentions": False, "use_cache": False}
N_VECTORS = 64
NEW_TOKENS = 64
N_ANSWERS = 4
ANSWER_TOKENS = 4
WINDOW_LAYERS = 4


def batches(tokens: torch.Tensor, n_tokens: int = BATCH_TOKENS) -> tuple[torch.Tensor, ...]:
    return tokens.split(n_tokens // tokens.shape[1])


def logit_difference(logits: torch.Tensor) -> torch.Tensor:
    return (logits[:, -1, 5].float() - logits[:, -1, 6].float()).mean()


def patch(grid_name: str, call: Call) -> Check:
    library = patching if call.is_ours else transformer_lens.patching
    sweep = getattr(library, f"get_act_patch_{grid_name}")
    kind = {"resid_pre": "hook_resid_pre", "z": "attn.hook_z"}[sweep.keywords["activation_name"]]
    axis, size = ("pos", call.tokens.shape[1]) if kind == "hook_resid_pre" else ("head", call.shape.n_heads)
    n_layers = 2 if call.brief else call.shape.n_layers
    cells = pandas.MultiIndex.from_product([range(n_layers), range(size)], names=["layer", axis]).to_frame(index=False)

    _, clean = call.model.run_with_cache(call.tokens.flip(1), names_filter=call.names(kind), return_type=None)
    # With random weights a patch does so little that bfloat16 would round it away.
    clean.cache_dict = {name: x / x.abs().mean() for name, x in clean.items()}
    run = partial(sweep, call.model, call.tokens, clean, logit_difference, index_axis_names=None)
    values = run(index_df=cells)

    def check() -> None:
        assert values.shape == (len(cells),) and len(values.unique()) > 1, "the patches changed nothing"
        chosen = [0, len(cells) // 2 - 1, len(cells) - 1, int(values.argmin()), int(values.argmax())]
        # With a setter of one's own, each cell is a call with a Python hook.
        alone = run(index_df=cells.iloc[chosen], patch_setter=partial(sweep.keywords["patch_setter"]))
        assert (values[chosen] - alone).norm() < 0.1 * (alone - alone.mean()).norm(), f"{values[chosen]}, not {alone}"

    return check


def attribute(call: Call) -> Check:
    names = call.names("attn.hook_z")
    effects = torch.zeros(call.shape.n_layers, call.shape.n_heads, device=call.tokens.device)
    for tokens in batches(call.tokens, 2048):
        _, clean = call.model.run_with_cache(tokens.flip(1), names_filter=names, return_type=None)
        _, corrupted = call.with_gradients(tokens, names)
        for layer, name in enumerate(names):
            effects[layer] += ((clean[name] - corrupted[name]) * corrupted[f"{name}_grad"]).float().sum(dim=(0, 1, 3))
    return partial(call.expect, effects, call.shape.n_layers, call.shape.n_heads)


@torch.enable_grad()
def learn_vector(call: Call) -> Check:
    vector = torch.zeros(call.shape.d_model, device=call.tokens.device, requires_grad=True)
    optimizer = torch.optim.Adam([vector], lr=0.01)
    hooks = [(call.middle("hook_resid_pre"), edits.Add(vector))]
    losses = []
    for _ in range(call.steps(20)):
        optimizer.zero_grad()
        loss = call.model.run_with_hooks(call.tokens, fwd_hooks=hooks, return_type="loss")
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())

    def check() -> None:
        call.expect(torch.stack(losses), len(losses))
        call.expect(vector.detach()[None], 1, call.shape.d_model)

    return check


def probe_inputs(call: Call) -> Check:
    name = call.middle("hook_resid_post")
    if call.is_ours:
        means = call.model.run_with_cache(call.tokens, names_filter=name, pool="mean", return_type=None)[1][name]
    else:
        stop = call.shape.n_layers // 2 + 1
        run = partial(call.model.run_with_cache, names_filter=name, stop_at_layer=stop, **NOTHING_SPARE)
        means = torch.cat([run(tokens)[1][name].mean(dim=1, dtype=torch.float32) for tokens in batches(call.tokens)])
    return partial(call.expect, means, len(call.tokens), call.shape.d_model)


def steer(call: Call) -> Check:
    vectors = 100 * torch.randn(N_VECTORS, call.shape.d_model, device=call.tokens.device, dtype=call.model.cfg.dtype)
    n_new = call.steps(NEW_TOKENS)

    def add_to_new_tokens(stream: torch.Tensor, hook: Any) -> torch.Tensor:
        return stream + vectors[:, None] if stream.shape[1] == 1 else stream

    hook: Any = add_to_new_tokens
    if call.is_ours:
        hook = edits.PerPrompt([edits.Add(vector, positions="generated") for vector in vectors])
    with call.model.hooks(fwd_hooks=[(call.middle("hook_resid_pre"), hook)]):
        output = call.model.generate(call.tokens.expand(N_VECTORS, -1), n_new, **GREEDY)

    def check() -> None:
        call.expect(output, N_VECTORS, call.tokens.shape[1] + n_new)
        assert len(output[:, -1].unique()) > N_VECTORS // 2, "the vectors changed nothing"

    return check


def reply_means(call: Call) -> Check:
    names = call.names("hook_resid_post")
    n_new = call.steps(NEW_TOKENS)
    if call.is_ours:
        pooled = {"return_cache": True, "names_filter": names, "positions": "generated", "pool": "mean"}
        _, means = call.model.generate(call.tokens, n_new, **pooled, **GREEDY)
    else:
        steps: dict[str, list[torch.Tensor]] = {name: [] for name in names}
        keep = [(name, lambda stream, hook, kept=kept: kept.append(stream)) for name, kept in steps.items()]
        with call.model.hooks(fwd_hooks=keep):
            call.model.generate(call.tokens, n_new, **GREEDY)
        means = {name: torch.cat(kept[1:], dim=1).mean(dim=1, dtype=torch.float32) for name, kept in steps.items()}

    def check() -> None:
        for name in names:
            call.expect(means[name], len(call.tokens), call.shape.d_model)

    return check


def score_answers(call: Call) -> Check:
    questions = call.tokens.repeat_interleave(N_ANSWERS, dim=0)
    answers = torch.randint(1, call.shape.d_vocab, (len(questions), ANSWER_TOKENS), device=questions.device)

    def log_probs_of(tokens: torch.Tensor) -> torch.Tensor:
        logits = call.model(tokens[:, :-1], logits_to_keep=ANSWER_TOKENS, **NOTHING_SPARE)
        return logits.float().log_softmax(dim=-1).gather(-1, tokens[:, -ANSWER_TOKENS:, None])[..., 0]

    if call.is_ours:
        scores = call.model.score(questions, answers)
    else:
        scores = torch.cat([log_probs_of(tokens) for tokens in batches(torch.cat([questions, answers], dim=1))])

    def check() -> None:
        call.expect(scores, *answers.shape)
        # Under random weights a random token is about as likely as any other.
        assert abs(scores.mean() + math.log(call.shape.d_vocab)) < 2, "these are not log-probabilities"

    return check


def knock_out(call: Call) -> Check:
    """Copy i of the prompt has the knockout in a window of layers that starts at layer i."""
    n_copies = call.shape.n_layers
    keys = masked_keys(call.tokens.shape[1])
    knockout = edits.MaskAttention(keys, queries=slice(keys.stop, None))

    def copies_at(layer: int) -> range:
        return range(max(layer - WINDOW_LAYERS + 1, 0), layer + 1)

    def mask(copies: range, scores: torch.Tensor, hook: Any) -> torch.Tensor:
        scores[copies.start : copies.stop, :, keys.stop :, keys] = -torch.inf
        return scores

    def hook_at(layer: int) -> Any:
        if call.is_ours:
            return edits.PerPrompt([knockout if copy in copies_at(layer) else None for copy in range(n_copies)])
        return partial(mask, copies_at(layer))

    hooks = [(name, hook_at(layer)) for layer, name in enumerate(call.names("attn.hook_attn_scores"))]
    last_only = {"positions": [-1] * n_copies} if call.is_ours else {"logits_to_keep": 1, **NOTHING_SPARE}
    logits = call.model.run_with_hooks(call.tokens.expand(n_copies, -1), fwd_hooks=hooks, **last_only)

    def check() -> None:
        call.expect(logits.view(n_copies, -1), n_copies, call.shape.d_vocab)
        call.expect_hidden(hooks, keys, [copy in copies_at(n_copies // 2) for copy in range(n_copies)])

    return check


ROWS = {
    "patch-stream": BridgeRow("Patch every layer and position, 1 x 16", 1, 16, partial(patch, "resid_pre")),
    "patch-heads": BridgeRow("Patch every head, 8 x 15", 8, 15, partial(patch, "attn_head_out_all_pos")),
    "attribute": BridgeRow("Attribution patching of every head, 256 x 32", 256, 32, attribute),
    "learn-vector": BridgeRow("Learn a steering vector in 20 steps, 8 x 64", 8, 64, learn_vector),
    "probe-inputs": BridgeRow("Mean activations for a probe, 1,024 x 128", 1024, 128, probe_inputs),
    "steering-sweep": BridgeRow("Steer one prompt's reply with 64 vectors", 1, 256, steer),
    "reply-means": BridgeRow("Mean activations of 64 replies, at every layer", 64, 32, reply_means),
    "score-answers": BridgeRow("Score four answers to each of 128 questions", 128, 128, score_answers),
    "knock-out": BridgeRow("Knock out attention in each window of layers, 1 x 512", 1, 512, knock_out),
}
