"""Every use of SAELens, and of its private parts. Import it only once there is an SAE."""

import copy
from collections.abc import Callable

from sae_lens import SAE
from sae_lens.analysis.sae_wrapper import _SAEWrapper, compute_exclusion_mask
from sae_lens.util import get_special_token_ids
from torch import Tensor, nn

__all__ = ["SAE", "compute_exclusion_mask", "get_special_token_ids", "run_sae"]

# The wrapper has its own points of these names.
_OF_WRAPPER = ("hook_sae_error", "hook_sae_output")


class _Point(nn.Module):
    """Stands for one of an SAE's hook points."""

    def __init__(self, leaf: str, visit: Callable[[str, Tensor], Tensor], own: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._run = lambda x: visit(leaf, own(x))

    def forward(self, x: Tensor) -> Tensor:
        return self._run(x)


def run_sae(
    sae: SAE,
    source: Tensor,
    replaced: Tensor,
    visit: Callable[[str, Tensor], Tensor],
    use_error_term: bool,
    bypassed: Tensor | None,
    with_own_hooks: bool = True,
) -> Tensor:
    """What takes the place of `replaced`. `visit` gets the name and the value of each hook, and gives the value.

    It runs a copy that shares the parameters, so the user's SAE, which other calls may be using, is never changed.
    """
    view = copy.copy(sae)
    view._modules = dict(sae._modules)
    view.hook_dict = dict(sae.hook_dict)
    view.turn_off_forward_pass_hook_z_reshaping()
    for leaf, point in sae.hook_dict.items():
        own = point if with_own_hooks else nn.Identity()
        stand_in = own if leaf in _OF_WRAPPER else _Point(leaf, visit, own)
        view._modules[leaf] = stand_in
        view.hook_dict[leaf] = stand_in
    wrapper = _SAEWrapper(view, use_error_term)
    for leaf in _OF_WRAPPER:
        setattr(wrapper, leaf, _Point(leaf, visit, lambda x: x))
    wrapper.capture_input(source)
    wrapper.set_token_mask(bypassed)
    return wrapper(replaced)
