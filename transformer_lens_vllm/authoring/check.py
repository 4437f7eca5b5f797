"""Hold every hook of a bridge against Hugging Face."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from transformers import AutoConfig, PretrainedConfig

from .. import edits
from ..bridge import VLLMBridge
from ..protocol.sites import FLAGS, LOGITS, STREAM_SITES, block_site, has_key_axis, split_site
from .reference import Values, has_gradient, hook_gradients, hook_values
from .tiny import model_class
from .trace import editing_input, find_blocks, trace

FLOAT32_LIMIT = 1e-3
HALF_PRECISION_FACTOR = 3
_PROMPT_TOKENS = 56
_NEW_TOKENS = 4
CONTEXT = 64
_LOGITS = "logits"
_EDITED = "logits after an edit"
# It shows a norm's epsilon, which real embeddings are small enough to feel.
_FAINT = "logits of a faint embedding"
_FAINTNESS = 2**-9
_GENERATING = " in generation"
GRADIENT = "gradient at "


@dataclass
class Row:
    """`error` is None where no counterpart was found in Hugging Face's model, or where the bridge gave a `refusal`."""

    name: str
    error: float | None
    limit: float
    refusal: str | None = None

    @property
    def hook(self) -> str:
        return self.name.removeprefix(GRADIENT).removesuffix(_GENERATING)

    @property
    def passed(self) -> bool:
        # To refuse is not to give a wrong value.
        return self.refusal is not None or (self.error is not None and self.error <= self.limit)


def context_for(config: PretrainedConfig) -> int:
    """The `max_model_len` that `compare` needs, or the model's own if that is less."""
    return min(CONTEXT, getattr(config.get_text_config(), "max_position_embeddings", None) or CONTEXT)


def compare(bridge: VLLMBridge, checkpoint: str, seed: int = 0, **loading: Any) -> list[Row]:
    """Rows for the hooks, their gradients, the logits, the logits after an edit, and the stream during generation.

    `seed` draws the prompt. Other keywords go to Hugging Face's `from_pretrained`. Its model runs on the CPU.
    """
    loading = {"config": loading.get("config") or AutoConfig.from_pretrained(checkpoint, **loading), **loading}
    tokens, vector, ours = _run_bridge(bridge, seed)
    refused = []
    try:
        ours |= _bridge_gradients(bridge, tokens)
    except NotImplementedError as error:
        refused.append(Row("gradients", None, FLOAT32_LIMIT, str(error)))
    exact = _run_hugging_face(checkpoint, torch.float32, tokens, vector, loading)
    is_half = bridge.cfg.dtype != torch.float32
    rounded = _run_hugging_face(checkpoint, bridge.cfg.dtype, tokens, vector, loading) if is_half else {}
    # Rounding sends a few tokens to other experts, and not the same few in any two implementations.
    by_median = is_half and any(name.endswith("hook_router_logits") for name in exact)
    rows = []
    for name, value in ours.items():
        key = name.removesuffix(_GENERATING)
        if key not in exact:
            rows.append(Row(name, None, FLOAT32_LIMIT))
            continue
        own_error = relative_error(key, rounded[key], exact[key], by_median) if key in rounded else 0.0
        limit = max(FLOAT32_LIMIT, HALF_PRECISION_FACTOR * own_error)
        rows.append(Row(name, relative_error(key, value, exact[key], by_median), limit))
    return rows + refused


def relative_error(name: str, ours: Tensor, reference: Tensor, by_median: bool = False) -> float:
    """Over the whole tensor, or with `by_median` that of the median token."""
    if ours.shape != reference.shape:
        return float("inf")
    if name.endswith("hook_expert_indices"):
        # The order of a token's experts means nothing.
        count = int(max(ours.max(), reference.max())) + 1
        ours, reference = (torch.nn.functional.one_hot(x, count).sum(dim=1) for x in (ours, reference))
    if name.endswith("hook_attn_scores"):
        # A masked score is any huge negative number. If only one side is masked, it counts in full.
        both = (ours < -1e4) & (reference < -1e4)
        ours = ours.masked_fill(both, 0)
        reference = reference.masked_fill(both, 0)
        if (reference < -1e30).any():
            return float("inf")
    if has_key_axis(name):
        ours = ours.transpose(0, 1)
        reference = reference.transpose(0, 1)
    difference, size = ((x.flatten(1)).norm(dim=1) for x in (ours.double() - reference.double(), reference.double()))
    if not difference.isfinite().all():
        return float("inf")
    tiny = torch.finfo(torch.float32).tiny
    return float((difference / (size + tiny)).median() if by_median else difference.norm() / (size.norm() + tiny))


def _run_bridge(bridge: VLLMBridge, seed: int) -> tuple[Tensor, Tensor, Values]:
    generator = torch.Generator().manual_seed(seed)
    # Special tokens lie at the ends of a vocabulary.
    d_vocab = bridge.cfg.d_vocab
    length = min(_PROMPT_TOKENS, bridge.cfg.n_ctx - _NEW_TOKENS)
    prompt = torch.randint(d_vocab // 8, d_vocab // 2, (1, length), generator=generator)
    stream = [name for name in bridge.coverage if split_site(name)[1] in STREAM_SITES]
    output = bridge.generate(
        prompt,
        max_new_tokens=_NEW_TOKENS,
        do_sample=False,
        stop_at_eos=False,
        return_cache=True,
        names_filter=stream,
        verbose=False,
    )
    tokens, generated = cast(tuple[Tensor, Values], output)
    flags = {flag: getattr(bridge.cfg, flag) for flag in FLAGS.values()}
    try:
        for flag in flags:
            setattr(bridge.cfg, flag, True)
        logits, cache = bridge.run_with_cache(tokens, names_filter=[*bridge.coverage, LOGITS])
    finally:
        for flag, value in flags.items():
            setattr(bridge.cfg, flag, value)
    site = block_site(bridge.cfg.n_layers // 2, "hook_resid_pre")
    vector = torch.randn(bridge.cfg.d_model, generator=generator) * float(cache[site].float().abs().median())
    edited = bridge.run_with_hooks(tokens, fwd_hooks=[(site, edits.Add(vector))])
    values = {**cache, _LOGITS: logits, _EDITED: edited, **{name + _GENERATING: generated[name] for name in stream}}
    if bridge.cfg.dtype == torch.float32:
        fade = (block_site(0, "hook_resid_pre"), edits.Scale(_FAINTNESS))
        values[_FAINT] = bridge.run_with_hooks(tokens, fwd_hooks=[fade])
    return tokens, vector, {name: value[0].cpu() for name, value in values.items()}


def _bridge_gradients(bridge: VLLMBridge, tokens: Tensor) -> Values:
    hooks = [name for name in bridge.coverage if has_gradient(name) and bridge.coverage.sites[name].writable]
    with torch.enable_grad():
        _, cache = bridge.run_with_cache(tokens, names_filter=hooks, return_type="loss", incl_bwd=True)
    gradients = {name: cache[name + "_grad"][0].cpu() for name in hooks}
    for keys in (name for name in hooks if name.endswith("hook_k")):
        # Where one layer gives both keys and values, Hugging Face has one tensor for the two.
        values = keys.replace("hook_k", "hook_v")
        if values in hooks and torch.equal(cache[keys], cache[values]):
            gradients[keys] = gradients[values] = gradients[keys] + gradients[values]
    return {GRADIENT + name: gradient for name, gradient in gradients.items()}


def _run_hugging_face(
    checkpoint: str, dtype: torch.dtype, tokens: Tensor, vector: Tensor, loading: dict[str, Any]
) -> Values:
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = model_class(loading["config"]).from_pretrained(checkpoint, dtype=dtype, **plain, **loading)
    clean = trace(model.requires_grad_(False), tokens, gradients=True)
    blocks = find_blocks(model)
    with editing_input(blocks[len(blocks) // 2], lambda stream: stream + vector.to(stream)):
        edited = trace(model, tokens)
    with editing_input(blocks[0], lambda stream: stream * _FAINTNESS):
        faint = trace(model, tokens)
    gradients = {GRADIENT + name: gradient for name, gradient in hook_gradients(clean).items()}
    logits = {_LOGITS: clean.logits[0], _EDITED: edited.logits[0], _FAINT: faint.logits[0]}
    return hook_values(clean) | gradients | logits
