"""The boot check: probe requests that prove the hooks to be where, and what, the overlay says."""

from collections.abc import Callable
from functools import partial

import torch

from ...protocol.backend import EngineDeadError
from ...protocol.hook_groups import group_of
from ...protocol.model_info import ModelInfo
from ...protocol.overlay import OverlayError
from ...protocol.ranks import RankReport
from ...protocol.sites import (
    EMBED,
    FINAL,
    LOGITS,
    POS_EMBED,
    STREAM_SITES,
    block_site,
    is_hook,
    is_module_hook,
    split_site,
)
from ...transport.rank_messages import BeginAudit, EndAudit
from ..job import Job
from ..ranks import Link
from .describe import withhold
from .probes import probe, probe_tokens

_PROBE_TOKENS = 7
_MOST_FINDINGS = 6


# Site, rank, what is wrong.
_Finding = tuple[str, int | None, str]


def check_boot(
    info: ModelInfo, reports: list[RankReport], ranks: list[Link], run: Callable[[Job], None], withholds: bool
) -> None:
    """Raise an OverlayError with all that is wrong. With `withholds`, a group of hooks that fails is taken away."""
    tokens = probe_tokens(info)
    # A group that is left may have passed only beside one that is now gone, so the check runs again.
    while True:
        findings = _eager_findings(info, reports, ranks, run) or _usual_findings(info, run)
        failed = {group_of(site): f"in the boot check, {site} failed: {why}" for site, _, why in reversed(findings)}
        groups = {group: why for group, why in failed.items() if group and group not in info.overlay.absent}
        if not (withholds and groups):
            break
        withhold(info, groups)
    _raise_for(info, findings)
    _raise_for(info, decode_findings(info, tokens, run, reports[0].device != "cpu"))


def _stream_sites(info: ModelInfo) -> list[str]:
    return [site for site in info.sites if split_site(site)[1] in (*STREAM_SITES, EMBED, POS_EMBED, FINAL)]


def _eager_findings(
    info: ModelInfo, reports: list[RankReport], ranks: list[Link], run: Callable[[Job], None]
) -> list[_Finding]:
    norms = [site for site in info.sites if split_site(site)[1] in ("ln1.hook_out", "ln2.hook_out")]
    prompts = [probe_tokens(info)[:_PROBE_TOKENS]]
    eager = probe(info, _stream_sites(info) + norms, prompts, eager=True, hooked=info.sites)
    for rank in ranks:
        rank.call(BeginAudit())
    try:
        run(eager)
    except EngineDeadError:
        raise
    except RuntimeError:
        # A wrong width also fails the capture, and the audit says it better.
        findings = _audit_findings(info, reports, ranks, eager.spec.n_keys)
        if not findings:
            raise
        return findings
    return _audit_findings(info, reports, ranks, eager.spec.n_keys) or _stream_findings(info, eager.outputs[0].buffers)


def _usual_findings(info: ModelInfo, run: Callable[[Job], None]) -> list[_Finding]:
    """The stream as most calls reach it: in CUDA graphs where there are any, and through a decode step."""
    usual = probe(info, _stream_sites(info), [probe_tokens(info)[:_PROBE_TOKENS]], n_decoded=1)
    run(usual)
    return _stream_findings(info, usual.outputs[0].buffers)


def decode_findings(info: ModelInfo, tokens: list[int], run: Callable[[Job], None], on_gpu: bool) -> list[_Finding]:
    """Hold batches that decode against one eager pass over each prompt and the token that it was given.

    An attention kernel that was recorded for another batch may drop its mask, some tiles or some requests, and a
    pipeline's first stage may embed another token than its last one sampled.
    """
    # Only the first attention is compared: rounding grows from layer to layer, and can flip a choice of experts.
    pre, post = (block_site(0, f"hook_resid_{end}") for end in ("pre", "post"))
    later = [block_site(0, role) for role in STREAM_SITES[1:]]
    site = next(each for each in later if each in info.sites)
    short = tokens[:_PROBE_TOKENS]
    trials: list[tuple[list[list[int]], str | None]] = [([short], post)]
    if on_gpu:
        outside_graphs = [each for each in info.sites if each.endswith("hook_scale")][:1]
        # The second step of a kind replays a piecewise graph.
        trials += [([short], hook_at) for hook_at in (post, None, *outside_graphs)]
        trials.append(([tokens, short[::-1], short[-1:]], None))
    for prompts, hook_at in trials:
        sampled: dict[int, int] = {}
        together = probe(info, [pre, site], prompts, n_decoded=1, hooked=filter(None, [hook_at]))
        together.on_token = partial(_keep_first, sampled)
        run(together)
        for number, prompt in enumerate(prompts):
            alone = probe(info, [pre, site], [[*prompt, sampled[number]]], eager=True)
            run(alone)
            ours = _rows_of(together, number)
            theirs = _rows_of(alone, 0)
            if not _is_near(ours[pre][-1], theirs[pre][-1]):
                return [(pre, None, "a decoding step did not run the token that was sampled")]
            # The decoded row is judged apart, so that the prompt cannot hide it.
            if not all(_is_near(ours[site][rows], theirs[site][rows]) for rows in (slice(0, -1), slice(-1, None))):
                return [(site, None, "it differs between CUDA graphs and eager steps; pass enforce_eager=True")]
    return []


def _keep_first(sampled: dict[int, int], prompt: int, token: int) -> bool:
    sampled.setdefault(prompt, token)
    return False


def _is_near(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    return bool(theirs.isfinite().all() and (ours - theirs).norm() <= 0.1 * theirs.norm())


def _rows_of(probe: Job, prompt: int) -> dict[str, torch.Tensor]:
    first = probe.plan.first_rows[0][prompt]
    length = len(probe.spec.captures[0].positions[prompt])
    return {site: x[first : first + length].double() for site, x in probe.outputs[0].buffers.items()}


def _audit_findings(info: ModelInfo, reports: list[RankReport], ranks: list[Link], n_keys: int) -> list[_Finding]:
    """This ends the audit."""
    findings: list[_Finding] = []
    stream_norms: dict[str, torch.Tensor] = {}
    for rank, report in enumerate(reports):
        audit = ranks[rank].call(EndAudit())
        for site in filter(is_hook, report.sites):
            shapes = audit.fired.get(site, [])
            expected = report.sites[site].token_shape(site, n_keys)
            if len(shapes) != 1:
                findings.append(
                    (site, rank, f"it fired {len(shapes)} times in one pass" if shapes else "it never fired")
                )
            elif shapes[0] != expected:
                findings.append((site, rank, f"a token's value has shape {shapes[0]}, where {expected} is expected"))
        findings += [(site, rank, problem) for site, problem in audit.mismatches]
        for site, norms in audit.stream_norms.items():
            own = torch.tensor(norms)
            if (own - stream_norms.setdefault(site, own)).norm() > 0.01 * own.norm():
                findings.append((site, rank, "each rank has only a part of it; boot with `n_devices` for a pipeline"))
    findings = [finding for finding in findings if finding[0] in info.sites or finding[0] == LOGITS]
    for layer in range(info.n_layers):
        site = block_site(layer, "hook_resid_post")
        if site not in info.sites:
            findings.append((site, None, "it fired on no rank"))
    # No overlay names these, so none can be mended to fit them. The model does without one that misfires.
    for site, _, problem in findings:
        if is_module_hook(site) and site in info.sites:
            del info.sites[site]
            info.absent[site] = f"in the boot check {problem}"
    return [finding for finding in findings if not is_module_hook(finding[0])]


def _stream_findings(info: ModelInfo, values: dict[str, torch.Tensor]) -> list[_Finding]:
    conventions = info.overlay.conventions
    sums = [] if conventions.embed_norm else [(block_site(0, "hook_resid_pre"), [EMBED, POS_EMBED])]
    for layer in range(info.n_layers):
        pre, attn, mid, mlp, per_layer, post = (block_site(layer, role) for role in STREAM_SITES)
        if layer:
            sums.append((pre, [block_site(layer - 1, "hook_resid_post")]))
        if conventions.residual == "parallel":
            sums.append((post, [pre, attn, mlp, per_layer]))
        elif conventions.residual == "sequential" and mid in values:
            sums += [(mid, [pre, attn]), (post, [mid, mlp, per_layer])]
        elif conventions.residual == "sequential":
            sums.append((post, [pre, attn, mlp, per_layer]))
        else:
            norms = {mid: block_site(layer, "ln1.hook_out"), post: block_site(layer, "ln2.hook_out")}
            sums += [(total, [norm]) for total, norm in norms.items() if norm in values]
    findings: list[_Finding] = [
        (site, None, f"its values are not finite in {value.dtype}; try dtype='bfloat16' or 'float32'")
        for site, value in values.items()
        if not value.isfinite().all()
    ]
    for total, sites in [] if findings else sums:
        if any(group_of(site) in info.overlay.absent for site in (total, *sites)):
            continue
        terms = torch.stack([values[site].double() for site in sites if site in values])
        if conventions.scales_stream and split_site(total)[1] == "hook_resid_post":
            # One factor must explain every token and every dimension.
            summed = terms.sum(dim=0)
            terms = terms * (summed * values[total]).sum() / summed.square().sum()
        error = (terms.sum(dim=0) - values[total].double()).norm(dim=-1)
        rounding = max(2 * torch.finfo(values[total].dtype).eps, 1e-5) * terms.norm(dim=-1).sum(dim=0)
        if not (error <= rounding).all():
            named = " + ".join(f"{site} ({info.sites[site].path!r})" for site in sites if site in values)
            problem = f"the residual stream does not add up: {total} is not {named}"
            # Where a branch may be the cause, it is the branch that a model can do without.
            parts = [site for site in (total, *sites) if site in values and group_of(site)]
            findings += [(site, None, problem) for site in parts or [total]]
    return findings


def _raise_for(info: ModelInfo, findings: list[_Finding]) -> None:
    if not findings:
        return
    order = {site: place for place, site in enumerate(info.sites)}
    findings = sorted(findings, key=lambda finding: order.get(finding[0], len(order)))
    lines = []
    for site, rank, problem in findings[:_MOST_FINDINGS]:
        holders = [number for number, each in enumerate(info.ranks) if site in each.sites]
        where = f" at {info.sites[site].path!r}" if site in info.sites else ""
        ranks = holders if rank is None else [rank]
        on = f" on rank {ranks[0]}" if ranks else ""
        lines.append(f"  {site}{where}{on}: {problem}")
    more = [f"  and {len(findings) - len(lines)} more"] if len(findings) > len(lines) else []
    raise OverlayError("\n".join([f"Overlay {info.overlay.name!r} failed the boot check:", *lines, *more]))
