"""The checks that a job must pass before it runs."""

import math
from collections.abc import Iterable
from itertools import chain
from typing import NoReturn, get_args

import torch
from msgspec.structs import astuple

from .model_info import ModelInfo
from .ops import CallbackOp, EditKind, EditOp, Positions, lengths_of
from .sites import HEAD_INPUTS, LOGITS, has_key_axis, split_site
from .spec import MOST_LISTED, Capture, JobSpec, Penalties

_FROM_WEIGHTS = (*HEAD_INPUTS, "attn.hook_result")
_EDIT_KINDS = get_args(EditKind)
_POOLED_READOUTS = (("mean", "linear"), ("mean", "features"), ("max", "linear"))


def raise_first(problems: Iterable[tuple[object, str]]) -> None:
    """Each is a condition, and the message of the ValueError that it calls for."""
    for applies, message in problems:
        if applies:
            raise ValueError(message)


def validate_job(spec: JobSpec, info: ModelInfo, n_callbacks: int = 0) -> None:
    """Raise unless this model can run the job as it stands. Ranks trust what has passed."""
    _check_prompts(spec, info)
    if spec.tiles:
        _check_tiles(spec, info)
    _check_generation(spec, info, n_callbacks)
    _check_writes(spec, info, n_callbacks)
    _check_captures(spec, info)
    _check_readouts(spec, info)
    _check_stop_rule(spec)
    _check_adapters(spec)


def _refuse(problem: str) -> NoReturn:
    raise ValueError(f"This job cannot run: {problem}.")


def _check_prompts(spec: JobSpec, info: ModelInfo) -> None:
    rows = [prompt.tokens for prompt in spec.prompts]
    lengths = list(map(len, rows))
    if not lengths or not all(lengths):
        _refuse("it needs at least one prompt, and each prompt a token")
    if max(lengths) + spec.n_new > info.limits.n_ctx:
        _refuse(f"a prompt would pass the context limit of {info.limits.n_ctx}")
    if not _are_tokens(chain.from_iterable(rows), info):
        _refuse(f"a prompt holds an id outside 0 to {info.d_vocab - 1}")
    if not spec.padding.holds(lengths):
        _refuse("its padding does not fit its prompts")
    if not _are_indices(spec.loras, len(lengths)):
        _refuse("a LoRA adapter is given for a prompt that it does not have")
    if not 0 <= spec.first_layer < info.n_layers:
        _refuse(f"its first layer must be from 0 to {info.n_layers - 1}")
    if spec.position_ids is not None:
        has_each_token = list(map(len, spec.position_ids)) == lengths
        if not (has_each_token and _are_indices(chain.from_iterable(spec.position_ids), info.limits.n_ctx)):
            _refuse(f"position_ids needs a number from 0 to {info.limits.n_ctx - 1} for each token")


def _check_tiles(spec: JobSpec, info: ModelInfo) -> None:
    vision = info.vision
    if vision is None or vision.why_not or spec.tiles_are_two_way != vision.family.is_two_way:
        _refuse("this model takes no such images")
    if not _are_indices(spec.tiles, len(spec.prompts)):
        _refuse("an image is given for a prompt that it does not have")
    if spec.position_ids is not None and vision.family.has_grid:
        _refuse("an image's tokens have rows and columns in this model, which position_ids cannot give")
    for prompt, places in spec.tiles.items():
        stop = 0
        for place in places:
            if place.start < stop or min(place.height, place.width) < 1:
                _refuse(f"the images of prompt {prompt} are empty, or not in order")
            stop = place.stop
        if not 0 < stop <= spec.padding.lengths[prompt]:
            _refuse(f"the images of prompt {prompt} do not lie inside it")
        if spec.generation and spec.tiles_are_two_way and stop > info.limits.step_tokens:
            _refuse(
                f"this model's images attend both ways, so the {stop} tokens up to the last one of prompt {prompt} "
                f"must fit one step of {info.limits.step_tokens}. Raise `max_num_batched_tokens` in from_pretrained"
            )


def _check_generation(spec: JobSpec, info: ModelInfo, n_callbacks: int) -> None:
    generation = spec.generation
    if generation is None:
        return
    sampler = generation.sampler
    n_prompts = len(spec.prompts)
    if spec.first_layer or spec.position_ids or spec.gradients:
        _refuse("a generation takes no first layer, position_ids or gradients")
    if generation.max_new_tokens < 1:
        _refuse("max_new_tokens must be at least 1")
    if len(generation.seeds) != n_prompts or not _are_indices(filter(None, generation.seeds), 2**63):
        _refuse("each prompt needs a seed from 0 to 2**63 - 1, or None")
    numbers = [
        *astuple(sampler),
        *(sampler.logit_bias or {}).values(),
        *astuple(generation.penalties or Penalties(0, 1)),
    ]
    if not all(math.isfinite(each) for each in numbers if isinstance(each, float)) or sampler.temperature < 0:
        _refuse("the sampler's numbers must be finite, and its temperature not negative")
    listed = {
        "logit_bias": sampler.logit_bias,
        "allowed_token_ids": sampler.allowed_token_ids,
        "stop_tokens": generation.stop_tokens,
    }
    for name, tokens in listed.items():
        if not _are_tokens(tokens or (), info):
            _refuse(f"{name} holds an id outside 0 to {info.d_vocab - 1}")
        # Stop tokens reach the sampler only so that `min_tokens` can mask them.
        if len(tokens or ()) > MOST_LISTED[name] and (name != "stop_tokens" or sampler.min_tokens):
            _refuse(f"{name} can hold {MOST_LISTED[name]} tokens")
    if not _are_indices(filter(None, (sampler.logprobs, sampler.prompt_logprobs)), info.d_vocab + 1):
        _refuse(f"logprobs and prompt_logprobs must be from 0 to {info.d_vocab}")
    if not all(generation.stop_strings):
        _refuse("a stop string is empty")
    named = [each for each in (generation.stop_callback, *generation.logits_callbacks.values()) if each is not None]
    if not (_are_indices(named, n_callbacks) and _are_indices(generation.logits_callbacks, n_prompts)):
        _refuse("its generation names a callback or a prompt that it does not have")


def _check_writes(spec: JobSpec, info: ModelInfo, n_callbacks: int) -> None:
    if not all(x.dim() >= 2 and x.dtype == torch.float32 and (x.is_cpu or spec.tiles) for x in spec.tensors):
        _refuse("its tensors must be `[rows, places, *features]`, in float32 on the CPU")
    for site, writes in spec.writes.items():
        if site not in info.sites:
            _refuse(f"this model has no site {site!r}")
        shape = info.sites[site].token_shape(site, spec.n_keys)
        for write in writes:
            if isinstance(write, CallbackOp):
                if not 0 <= write.callback < n_callbacks:
                    _refuse(f"it has no callback {write.callback}, which {site} names")
            elif write.kind not in _EDIT_KINDS:
                _refuse(f"an edit at {site} is of the unknown kind {write.kind!r}. Use one of {', '.join(_EDIT_KINDS)}")
            elif not info.sites[site].writable:
                _refuse(f"{site} can be read and not written")
            elif write.kind == "mask" and not _is_knockout(write, spec, site):
                _refuse(f"a mask at {site} must be on whole attention scores, with one place and no condition")
            elif not _edit_fits(write, spec, shape):
                _refuse(f"an edit at {site} names a prompt, position, feature or value that is not there")


def _is_knockout(edit: EditOp, spec: JobSpec, site: str) -> bool:
    has_one_place = 0 <= edit.value < len(spec.tensors) and spec.tensors[edit.value].shape[1] == 1
    return site.endswith("hook_attn_scores") and has_one_place and not (edit.feature_index or edit.conditions)


def _edit_fits(edit: EditOp, spec: JobSpec, shape: tuple[int, ...]) -> bool:
    lengths = spec.padding.lengths
    index = edit.feature_index
    prompts = edit.prompts or ()
    if not (0 <= edit.value < len(spec.tensors) and edit.positions.is_sound() and len(index) <= len(shape)):
        return False
    if edit.prompts == () or not _are_indices(prompts, len(lengths)) or len(set(prompts)) < len(prompts):
        return False
    if not _reads_fit(edit, spec, shape[len(index) :]):
        return False
    n_rows, n_places, *features = spec.tensors[edit.value].shape
    if edit.kind == "matmul":
        # One square matrix for each head, at every position.
        return (
            len(shape) == 2
            and not (index or edit.row or edit.offset or edit.by_prompt)
            and [n_rows, n_places, *features] == [1, 1, *shape, shape[1]]
        )
    members = prompts or range(len(lengths))
    last_place = 0
    if n_places != 1:
        longest = max(map(lengths.__getitem__, members))
        _, places = edit.positions.within(0, longest + spec.n_new)
        last_place = max(places[-1:], default=0)
    rows = [edit.row]
    if edit.by_prompt:
        rows = [edit.row + min(members), edit.row + max(members)]
    return (
        _are_indices(rows, n_rows)
        and 0 <= edit.offset < n_places - last_place
        and all(0 <= each < size for each, size in zip(index, shape, strict=False))
        and len(features) == len(shape) - len(index)
        and all(size in (1, full) for size, full in zip(features, shape[len(index) :], strict=True))
    )


def _reads_fit(edit: EditOp, spec: JobSpec, shape: tuple[int, ...]) -> bool:
    bounds = edit.bounds
    directions = edit.directions()
    if (edit.kind == "clamp") != (bounds is not None) or not _are_indices(directions, len(spec.tensors)):
        return False
    if bounds and not (bounds.low <= bounds.high and bounds.low < math.inf and bounds.high > -math.inf):
        return False
    if any(math.isnan(each.above) for each in edit.conditions):
        return False
    return all(spec.tensors[each].shape == (1, 1, *shape) for each in directions)


def _check_captures(spec: JobSpec, info: ModelInfo) -> None:
    n_new = spec.n_new
    ends = [length + n_new for length in spec.padding.lengths]
    for capture in spec.captures:
        sites = capture.sites
        for site in sites:
            if site not in info.sites and site != LOGITS:
                _refuse(f"this model has no site {site!r}")
        if not _positions_exist(capture.positions, ends):
            _refuse("a capture must name positions that exist, for each prompt")
        lengths = lengths_of(capture.positions)
        has_picks = any(each.picks for each in set(capture.positions))
        if capture.running:
            if not _can_run_on(capture, spec, info):
                _refuse(
                    "a running pool needs ascending positions, rows that it can pool, and a depth that fits the job"
                )
            continue
        if capture.padding is None:
            if spec.generation or capture.reduction == "loss" or any(map(has_key_axis, sites)):
                _refuse("a generation, a loss and a pattern need a capture with padding")
        elif not capture.padding.holds(lengths):
            _refuse("a capture's padding does not fit its positions")
        if spec.generation and (capture.reduction or has_picks):
            _refuse("a generation captures ranges of positions, and reduces none")
        if capture.reduction in ("mean", "max") and (capture.padding or not all(lengths)):
            _refuse("a mean or a maximum needs a packed capture with a position of each prompt")
        is_whole = lengths == ends and not has_picks
        if capture.reduction == "loss" and (sites != [LOGITS] or capture.logit_tokens or not is_whole):
            _refuse("a loss needs all the logits, and no other site")
        if (capture.reduction == "log_probs" or capture.targets) and not _targets_fit(capture, sum(lengths), info):
            _refuse("log_probs need a packed capture of the logits alone, and targets that name its rows and tokens")
        if capture.with_slopes and not _scores_rows_apart(capture, sum(lengths)):
            _refuse("slopes need a loss, or log_probs with one target for each row")
        if capture.streamed and not (is_whole and spec.generation and spec.generation.streams):
            _refuse("a streamed capture needs every position of a generation that streams")
        if capture.logit_tokens is not None and not (LOGITS in sites and _are_tokens(capture.logit_tokens, info)):
            _refuse(f"logit_tokens needs a capture of {LOGITS}, and ids from 0 to {info.d_vocab - 1}")


def _can_run_on(capture: Capture, spec: JobSpec, info: ModelInfo) -> bool:
    running = capture.running
    assert running is not None
    others = (capture.padding, capture.reduction, capture.targets, capture.logit_tokens)
    is_for_a_pass = running.depth == 1 and running.kind != "last"
    if not (running.depth > 1 if spec.generation else is_for_a_pass):
        return False
    if capture.streamed or any(each is not None for each in others):
        return False
    if LOGITS in capture.sites or any(map(has_key_axis, capture.sites)):
        return False
    are_numbers = all("float" in info.sites[site].dtype for site in capture.sites)
    are_numbers &= capture.readout is None or capture.readout.kind == "linear"
    is_ordered = all(each and each == each.in_order() for each in set(capture.positions))
    return is_ordered and (are_numbers or running.kind == "last")


def _positions_exist(positions: list[Positions], ends: list[int]) -> bool:
    if len(positions) != len(ends):
        return False
    distinct = set(zip(positions, ends, strict=True))
    return all(each.is_sound() and (each.stop <= end or not each) for each, end in distinct)


def _scores_rows_apart(capture: Capture, n_rows: int) -> bool:
    return capture.gives_scores() and (capture.targets is None or capture.targets.rows == list(range(n_rows)))


def _targets_fit(capture: Capture, n_rows: int, info: ModelInfo) -> bool:
    targets = capture.targets
    return (
        targets is not None
        and (capture.reduction, capture.sites) == ("log_probs", [LOGITS])
        and capture.padding is None
        and capture.logit_tokens is None
        and len(targets.rows) == len(targets.tokens) > 0
        and _are_indices(targets.rows, n_rows)
        and _are_tokens(targets.tokens, info)
    )


def _check_readouts(spec: JobSpec, info: ModelInfo) -> None:
    for capture in spec.captures:
        readout = capture.readout
        if readout is None:
            continue
        if len(capture.sites) != 1 or not readout.is_sound():
            _refuse("a readout needs one site, and weights and a top_k that fit each other")
        problem = info.why_no_readout(capture.sites[0], readout)
        if problem:
            _refuse(problem)
        if capture.reduction and (capture.reduction, readout.kind) not in _POOLED_READOUTS:
            _refuse("only a mean can reduce a readout, and not one of tokens; a linear one also has a maximum")


def _check_stop_rule(spec: JobSpec) -> None:
    if spec.generation is None or spec.generation.stop_when is None:
        return
    rule = spec.generation.stop_when
    capture = None
    if 0 <= rule.capture < len(spec.captures):
        capture = spec.captures[rule.capture]
    generated = [Positions(length, length + spec.n_new) for length in spec.padding.lengths]
    if capture is None or capture.readout is None or capture.positions != generated or capture.device != "cpu":
        _refuse("stop_when needs a readout of every generated position, on the CPU")
    if capture.running:
        _refuse("stop_when needs a readout of each position, and no pool")
    if not math.isfinite(rule.above) or not 0 <= (rule.index or 0) < capture.readout.d_out:
        _refuse(f"stop_when needs a finite threshold, and an index from 0 to {capture.readout.d_out - 1}")


def _check_adapters(spec: JobSpec) -> None:
    if not spec.loras:
        return
    for site in chain(spec.writes, *(capture.sites for capture in spec.captures)):
        if split_site(site)[1] in _FROM_WEIGHTS:
            raise NotImplementedError(
                f"{site} is here computed from the base weights, so it cannot be used with `lora`."
            )


def _are_tokens(tokens: Iterable[int], info: ModelInfo) -> bool:
    return _are_indices(tokens, info.d_vocab)


def _are_indices(numbers: Iterable[int], size: int) -> bool:
    distinct = set(numbers)
    return not distinct or (min(distinct) >= 0 and max(distinct) < size)
