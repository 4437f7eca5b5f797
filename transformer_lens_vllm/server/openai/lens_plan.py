"""From a request's `lens` field and its preset to each choice's job."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from ... import readouts
from ...edits import Edit, MaskAttention
from ...edits.kinds import spans_of
from ...edits.positions import CheckedWhere, resolve_positions
from ...lens.context import BridgeContext
from ...lens.jobs.builder import JobBuilder
from ...lens.jobs.readouts import bind_readouts
from ...lens.text.locating import Reply
from ...lens.text.prompts import Chat, Source
from ...protocol.ops import Positions
from ...protocol.sites import LOGITS
from ...protocol.spec import Capture, GenerationSpec, JobSpec
from ...protocol.tokens import Padding
from ...spans.kinds import MAYBE, Span
from .catalogue import Catalogue
from .chats import source_of
from .rows import Output
from .schema import FeaturesReadout, Lens, LensCapture, LensReadout, LinearReadout, decode_tensor


class LensPlan:
    """What is checked and decoded once for a request, whatever its prompts."""

    def __init__(
        self,
        context: BridgeContext,
        catalogue: Catalogue,
        preset: str | None,
        lens: Lens,
        find_chat: Callable[[], Chat] | None = None,
        streams: bool = False,
    ) -> None:
        """`find_chat` gives the request's messages, on a route that knows them."""
        self._context = context
        self._find_chat = find_chat
        self._streams = streams
        self._lens = lens
        self._edits = [(each.hook, each.built()) for each in lens.edits]
        self._all_edits = [*catalogue.presets.get(preset or "", ()), *self._edits]
        for name, _ in self._all_edits:
            # It refuses the tower's hooks, whose positions are not those of a prompt.
            context.names.site_of(name)
        self._hooks = context.hooks.resolve(self._all_edits)
        if any(hook.site == LOGITS for hook in self._hooks):
            raise ValueError(f"{LOGITS} cannot be edited while generating. Use `logit_bias`.")
        self._captures = [LensCapture(hook=each) if isinstance(each, str) else each for each in lens.capture]
        self._sites = {each.hook: context.names.site_of(each.hook) for each in self._captures}
        if len(self._sites) < len(self._captures):
            raise ValueError("`capture` names a hook twice. Name it once, with all of its positions.")
        self._capture_places = [each.where() for each in self._captures]
        self._readout_places = {name: each.where() for name, each in lens.readouts.items()}
        places = [*self._capture_places, *self._readout_places.values()]
        has_spans = any(isinstance(where, Span) for where in places)
        self.has_spans = has_spans or any(spans_of(edit) for _, edit in self._all_edits)
        named = {name: _readout(each, catalogue) for name, each in lens.readouts.items()}
        self._readouts = {each.name: each for each in bind_readouts(context, named or None)}
        if lens.stop_when and lens.stop_when.readout not in named:
            raise ValueError(f"`stop_when` names {lens.stop_when.readout!r}, which is not among the `readouts`.")

    @property
    def has_outputs(self) -> bool:
        return bool(self._captures or self._readouts)

    def check_fit(self, tokens: list[int], generation: GenerationSpec) -> None:
        """Raise if the edits do not fit the model. These tokens have no text, so the first few stand in for a span."""
        hooks = []
        for hook in self._hooks:
            edit: Any = copy.copy(hook.function)
            if isinstance(edit.positions, Span):
                n_features = len(self._context.info.sites[hook.site].shape)
                edit.positions = slice(edit.value.shape[-n_features - 1] if edit.value.dim() > n_features else 1)
            if isinstance(edit, MaskAttention) and isinstance(edit.keys, Span):
                edit.keys = 0
            hooks.append(dataclasses.replace(hook, function=edit))
        builder = JobBuilder(self._context, self._context.text.batch([tokens], check=False), generation.max_new_tokens)
        builder.add_writes(hooks)

    def job(
        self, tokens: list[int], generation: GenerationSpec, source: Source | None = None
    ) -> tuple[JobSpec, list[Output]]:
        """A prompt with images brings its `source`."""
        n_prompt = len(tokens)
        n_total = n_prompt + generation.max_new_tokens
        batch = self._context.text.batch([tokens], check=False)
        if source is not None:
            batch = dataclasses.replace(batch, sources=[source])
        elif self.has_spans:
            chat = self._find_chat() if self._find_chat else None
            batch = dataclasses.replace(
                batch, sources=[source_of(self._context.text.require_tokenizer(), chat, tokens)]
            )
        builder = JobBuilder(self._context, batch, generation.max_new_tokens)
        for _, edit in self._edits:
            _chosen(builder, edit.positions, edit, n_prompt, n_total)
            if isinstance(edit, MaskAttention):
                _chosen(builder, edit.keys, edit, n_prompt, n_total)
        only_scores = generation.sampler.prompt_logprobs is not None and generation.max_new_tokens == 1
        if only_scores and not self.has_outputs:
            self._require_effect_on_scores(builder, n_prompt)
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
        alike: dict[tuple[Sequence[int], bool, Span | None], dict[str, str]] = {}
        for each, where in zip(self._captures, self._capture_places, strict=True):
            positions = _chosen(builder, where, each.hook, n_prompt, n_total)
            key = (positions, where is not None, where if isinstance(where, Span) else None)
            alike.setdefault(key, {})[each.hook] = sites[each.hook]
        outputs = []
        for (positions, names_positions, span), names in alike.items():
            capture = _covering(list(dict.fromkeys(names.values())), positions, n_prompt, n_total)
            outputs.append(
                Output(builder.add(capture), names, positions, names_positions, self._finder(builder, span, n_prompt))
            )
        return outputs

    def _add_readouts(self, builder: JobBuilder, n_prompt: int, n_total: int) -> list[Output]:
        outputs = []
        for name, readout in self._readouts.items():
            where = self._readout_places[name]
            positions = _chosen(builder, where, name, n_prompt, n_total)
            number = builder.add_readout(readout, _covering([], positions, n_prompt, n_total))
            names = {own: part for part, own in readout.names.items()}
            outputs.append(Output(number, names, positions, where is not None, self._finder(builder, where, n_prompt)))
        return outputs

    def _finder(self, builder: JobBuilder, where: CheckedWhere, n_prompt: int) -> Callable[[Reply], np.ndarray] | None:
        if not isinstance(where, Span):
            return None
        locator = builder.writes.locator
        flags = locator.planned(where, 0, minds_stop_token=True)
        if self._streams and MAYBE in flags:
            raise ValueError(
                f"Which tokens are in {where!r} depends on the whole reply, and a stream sends each row at once. "
                "Turn `stream` off, or add `& 'prompt'`."
            )
        return partial(locator.found, where, 0) if MAYBE in flags or flags[n_prompt:].any() else None

    def _require_effect_on_scores(self, builder: JobBuilder, n_prompt: int) -> None:
        """A harness sends an answer as part of the prompt, and would take the plain model's scores for an edit's."""
        if n_prompt <= 1:
            return
        for _, edit in self._all_edits:
            assert isinstance(edit, Edit)
            if isinstance(edit.positions, Span):
                positions = builder.writes.locator.positions(edit.positions, 0)
            else:
                positions = edit.resolve(n_prompt, n_prompt + 1)
            if not positions.below(n_prompt - 1):
                raise ValueError(
                    f"This request scores its prompt, and {edit!r} comes too late to change any of those scores. "
                    "Edit every position, or use `score` on a connected bridge, which knows where an answer starts."
                )


def _chosen(builder: JobBuilder, where: CheckedWhere, owner: str | Edit, n_prompt: int, n_total: int) -> Sequence[int]:
    """In ascending order. Of a span, all that it may have."""
    if isinstance(where, Span):
        return tuple(np.flatnonzero(builder.writes.locator.planned(where, 0, minds_stop_token=True)).tolist())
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
