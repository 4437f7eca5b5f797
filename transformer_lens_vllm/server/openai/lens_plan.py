"""From a request's `lens` field and its preset to each choice's job, and from that job's rows to the reply."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from ... import readouts
from ...edits import Edit, MaskAttention
from ...edits.positions import CheckedWhere, resolve_positions
from ...lens.context import BridgeContext
from ...lens.jobs.builder import JobBuilder
from ...lens.jobs.readouts import bind_readouts
from ...protocol.ops import Positions
from ...protocol.sites import LOGITS
from ...protocol.spec import Capture, GenerationSpec, JobSpec
from ...protocol.tokens import Padding
from .catalogue import Catalogue
from .rows import ReceivedRows
from .schema import FeaturesReadout, Lens, LensCapture, LensReadout, LinearReadout, decode_tensor, encode_tensor


@dataclass(frozen=True)
class Output:
    """Tensors of a choice's `lens` that come from one capture."""

    capture: int
    # A tensor's name in the reply -> its site, or its part of the readout.
    names: dict[str, str]
    # In ascending order.
    positions: Sequence[int]
    names_positions: bool


class LensPlan:
    """What is checked and decoded once for a request, whatever its prompts."""

    def __init__(self, context: BridgeContext, catalogue: Catalogue, preset: str | None, lens: Lens) -> None:
        self._context = context
        self._lens = lens
        self._edits = [(each.hook, each.built()) for each in lens.edits]
        self._all_edits = [*catalogue.presets.get(preset or "", ()), *self._edits]
        self._hooks = context.hooks.resolve(self._all_edits)
        if any(hook.site == LOGITS for hook in self._hooks):
            raise ValueError(f"{LOGITS} cannot be edited while generating. Use `logit_bias`.")
        self._captures = [LensCapture(hook=each) if isinstance(each, str) else each for each in lens.capture]
        self._sites = {each.hook: context.names.site_of(each.hook) for each in self._captures}
        if len(self._sites) < len(self._captures):
            raise ValueError("`capture` names a hook twice. Name it once, with all of its positions.")
        named = {name: _readout(each, catalogue) for name, each in lens.readouts.items()}
        self._readouts = {each.name: each for each in bind_readouts(context, named or None)}
        if lens.stop_when and lens.stop_when.readout not in named:
            raise ValueError(f"`stop_when` names {lens.stop_when.readout!r}, which is not among the `readouts`.")

    @property
    def has_outputs(self) -> bool:
        return bool(self._captures or self._readouts)

    def job(self, tokens: list[int], generation: GenerationSpec) -> tuple[JobSpec, list[Output]]:
        n_prompt = len(tokens)
        n_total = n_prompt + generation.max_new_tokens
        batch = self._context.text.batch([tokens], check=False)
        builder = JobBuilder(self._context, batch, generation.max_new_tokens)
        for _, edit in self._edits:
            _chosen(edit.positions, edit, n_prompt, n_total)
            if isinstance(edit, MaskAttention):
                _chosen(edit.keys, edit, n_prompt, n_total)
        only_scores = generation.sampler.prompt_logprobs is not None and generation.max_new_tokens == 1
        if only_scores and not self.has_outputs:
            self._require_effect_on_scores(n_prompt)
        outputs = self._add_captures(builder, n_prompt, n_total) + self._add_readouts(builder, n_prompt, n_total)
        stop = self._lens.stop_when
        rule = None
        if stop is not None:
            rule = builder.add_stop_rule(self._readouts[stop.readout], stop.above, stop.index)
        builder.add_writes(self._hooks)
        call = builder.build(lambda result: result, replace(generation, stop_when=rule, flushes=self.has_outputs))
        return call.spec, outputs

    def _add_captures(self, builder: JobBuilder, n_prompt: int, n_total: int) -> list[Output]:
        """Hooks that name the same positions share a capture."""
        sites = builder.actual_sites(self._sites)
        alike: dict[tuple[Sequence[int], bool], dict[str, str]] = {}
        for each in self._captures:
            positions = _chosen(each.where(), each.hook, n_prompt, n_total)
            key = (positions, each.positions is not None)
            alike.setdefault(key, {})[each.hook] = sites[each.hook]
        outputs = []
        for (positions, names_positions), names in alike.items():
            capture = _covering(list(dict.fromkeys(names.values())), positions, n_prompt, n_total)
            outputs.append(Output(builder.add(capture), names, positions, names_positions))
        return outputs

    def _add_readouts(self, builder: JobBuilder, n_prompt: int, n_total: int) -> list[Output]:
        outputs = []
        for name, readout in self._readouts.items():
            where = self._lens.readouts[name].where()
            positions = _chosen(where, name, n_prompt, n_total)
            number = builder.add_readout(readout, _covering([], positions, n_prompt, n_total))
            names = {own: part for part, own in readout.names.items()}
            outputs.append(Output(number, names, positions, where is not None))
        return outputs

    def _require_effect_on_scores(self, n_prompt: int) -> None:
        """A harness sends an answer as part of the prompt, and would take the plain model's scores for an edit's."""
        if n_prompt <= 1:
            return
        for _, edit in self._all_edits:
            assert isinstance(edit, Edit)
            if not edit.resolve(n_prompt, n_prompt + 1).below(n_prompt - 1):
                raise ValueError(
                    f"This request scores its prompt, and {edit!r} comes too late to change any of those scores. "
                    "Edit every position, or use `score` on a connected bridge, which knows where an answer starts."
                )


def lens_result(received: ReceivedRows, outputs: list[Output], start: int, stop: int, is_chunk: bool) -> Any:
    """A choice's `lens` for these positions, which its events have passed."""
    activations = {}
    named = {}
    for output in outputs:
        own = output.positions[bisect_left(output.positions, start) : bisect_left(output.positions, stop)]
        if is_chunk and not own:
            continue
        if own:
            first = own[0]
            last = own[-1] + 1
        else:
            first = last = output.positions[0]
        rows = received.rows(output.capture, first, last)
        for name, source in output.names.items():
            x = rows[source]
            if len(x) != len(own):
                x = x[[each - first for each in own]]
            activations[name] = encode_tensor(x)
            if output.names_positions:
                named[name] = list(own)
    if named:
        return {"activations": activations, "positions": named}
    return {"activations": activations}


def _chosen(where: CheckedWhere, owner: str | Edit, n_prompt: int, n_total: int) -> Sequence[int]:
    """In ascending order."""
    positions = resolve_positions(where, n_prompt, n_total, owner).below(n_total)
    if not positions:
        raise ValueError(f"{owner!r} selects none of the {n_total} positions that this prompt may reach.")
    return positions if isinstance(positions, range) else tuple(sorted(positions))


def _covering(sites: list[str], positions: Sequence[int], n_prompt: int, n_total: int) -> Capture:
    """One range that holds all of these positions."""
    start = positions[0]
    stop = positions[-1] + 1
    if stop > n_prompt:
        # Only with the last position does each token wait for its own row.
        stop = n_total
    return Capture(sites, [Positions(start, stop)], Padding.on_side([stop - start], "right"))


def _readout(given: LensReadout, catalogue: Catalogue) -> readouts.Readout:
    if isinstance(given, LinearReadout):
        bias = None if given.bias is None else decode_tensor(given.bias)
        return readouts.Linear(given.hook, decode_tensor(given.weight), bias)
    if isinstance(given, FeaturesReadout):
        return catalogue.features(given.sae, given.hook, given.top_k)
    return readouts.TopTokens(given.hook, given.k)
