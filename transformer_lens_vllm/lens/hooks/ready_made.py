"""The Python hooks that a bridge makes for its user: those that fill a dict, and those that hide the batch axis."""

from functools import partial

import torch
from torch import Tensor
from transformer_lens.hook_points import HookPoint

from ...edits import Edit, PerPrompt
from .names import GRADIENT, Activations, HookNames, NamesFilter
from .python_hooks import untupled
from .registry import HookFunction, HookList


def caching_hooks(
    names: HookNames,
    names_filter: NamesFilter,
    incl_bwd: bool,
    device: str | torch.device | None,
    remove_batch_dim: bool,
    cache: dict[str, Tensor] | None,
) -> tuple[dict[str, Tensor], HookList, HookList]:
    """The dict, and the forward and backward hooks that fill it."""
    kept = Activations(spellings=names.spellings) if cache is None else cache
    # A plain dict finds only the names that it holds.
    needs_each_name = names_filter is None and not isinstance(kept, Activations)

    def keep(activation: Tensor, hook: HookPoint, suffix: str = "") -> None:
        if remove_batch_dim:
            activation = _only_prompt(activation)
        value = activation.detach().to(device)
        spellings = [hook.name]
        if needs_each_name:
            spellings = names.spellings.get(hook.name, spellings)
        for name in spellings:
            kept[name + suffix] = value

    sites = names.select(names_filter, every_point=True)
    forward = [(name, keep) for name in sites]
    if not incl_bwd:
        return kept, forward, []
    keep_gradient = partial(keep, suffix=GRADIENT)
    backward = [(name, keep_gradient) for name in names.with_gradients(sites)]
    return kept, forward, backward


def without_batch_axis(hooks: HookList) -> HookList:
    """The same hooks, each of which is shown the activation of the only prompt."""
    return [(target, _for_one_prompt(function)) for target, function in hooks]


def _for_one_prompt(function: HookFunction) -> HookFunction:
    if isinstance(function, Edit | PerPrompt):
        return function

    def hook_one_prompt(activation: Tensor, hook: HookPoint) -> Tensor | None:
        result = untupled(function(_only_prompt(activation), hook=hook))
        if isinstance(result, Tensor):
            return result[None]
        return result

    return hook_one_prompt


def _only_prompt(activation: Tensor) -> Tensor:
    if len(activation) > 1:
        raise ValueError(f"remove_batch_dim needs one prompt, not {len(activation)}.")
    return activation[0]
