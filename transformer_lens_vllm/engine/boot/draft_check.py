"""The boot check of steps with drafts."""

from collections.abc import Callable
from itertools import cycle

import torch
from msgspec.structs import replace

from ...protocol.backend import StepCounts
from ...protocol.model_info import ModelInfo
from ...protocol.ops import EditOp, Positions
from ...protocol.sites import block_site
from ...protocol.spec import JobSpec, SamplerSpec
from ..job import Job
from .probes import probe_spec, probe_tokens, token_errors

_PROMPT_TOKENS = 7
_NEW_TOKENS = 24
# Rounding grows from layer to layer.
_LAYERS_COMPARED = 4
# In float32, and otherwise.
_TOLERANCE = {True: 0.01, False: 0.1}


def check_drafts(info: ModelInfo, run: Callable[[Job], None], counts: Callable[[], StepCounts]) -> None:
    """Hold two replies with drafts, some right and some wrong, against eager passes over their tokens.

    The sampler is allowed one token, so that it is known which drafts it must accept.
    """
    tokens = probe_tokens(info)[:_PROMPT_TOKENS]
    prompts = [tokens, tokens[::-1][:-1] or tokens]
    n_new = min(_NEW_TOKENS, info.limits.n_ctx - len(tokens))
    # The tokenizer may have fewer tokens than the model.
    right = min(info.d_vocab // 2, 100)
    k = info.limits.drafts
    script = [[right + 1] * k, [right] * k, [right] * (k // 2) + [right + 1] * (k - k // 2), []]
    # It shows a row that is edited or stored at its neighbour's position.
    flipped = len(tokens) + n_new // 2
    spec = _flipping_probe(info, prompts, n_new, flipped)
    assert spec.generation is not None
    sampler = SamplerSpec(temperature=0.0, allowed_token_ids=[right])
    drafted = Job(replace(spec, generation=replace(spec.generation, sampler=sampler)), info, [], loras={})
    for number, request in enumerate(drafted.requests):
        request.drafts = map(list, cycle(script[number:] + script[:number]))
    before = counts()
    run(drafted)
    after = counts()
    n_accepted = after.accepted_tokens - before.accepted_tokens
    n_drafted = after.drafted_tokens - before.drafted_tokens
    if not 0 < n_accepted < n_drafted:
        _refuse(f"of {n_drafted} drafts, some right and some wrong, {n_accepted} were accepted")

    expected = []
    for prompt in prompts:
        plain = Job(_flipping_probe(info, [prompt + [right] * n_new], 0, flipped), info, [], loras={})
        plain.plan.eager = True
        run(plain)
        expected.append(plain.outputs[0].buffers)
    for number, site in enumerate(spec.captures[0].sites):
        theirs = torch.cat([each[site] for each in expected])
        errors = token_errors(drafted.outputs[0].buffers[site], theirs)
        # Past the first attention, rounding may send a few tokens to other experts.
        error = errors.max() if number < 2 else errors.median()
        if not error <= _TOLERANCE[info.dtype == "float32"]:
            _refuse(f"with drafts, {site} came out with a relative error of {error:.2g}")


def _flipping_probe(info: ModelInfo, prompts: list[list[int]], n_new: int, position: int) -> JobSpec:
    """It negates the stream at one position, and captures the first blocks."""
    first = block_site(0, "hook_resid_pre")
    attended = [block_site(0, role) for role in ("hook_attn_out", "hook_resid_mid", "hook_resid_post")]
    outputs = [block_site(layer, "hook_resid_post") for layer in range(min(info.n_layers, _LAYERS_COMPARED))]
    sites = dict.fromkeys([first, next(site for site in attended if site in info.sites), *outputs])
    edit = EditOp("scale", 0, Positions(position, position + 1))
    return replace(probe_spec(list(sites), prompts, n_new), writes={first: [edit]}, tensors=[-torch.ones(1, 1, 1)])


def _refuse(finding: str) -> None:
    raise NotImplementedError(f"`speculative_config` failed the boot check: {finding}. Boot without it.")
