"""Telling the scheduler which rows of logits left nothing to sample. From those, vLLM picks some token in silence.

vLLM can send a count of NaNs along with each token, with no wait for the device. Its own count misses infinities, and
whatever biases and masks do to the logits, so ours travels in its place.
"""

from collections.abc import Callable
from typing import Any

from jaxtyping import Bool, Float
from torch import Tensor

from ..._utils.wrapping import wrap
from .runner import is_runner_v1


def flag_unusable_logits(runner: Any) -> Callable[[], Bool[Tensor, " row"]]:
    """Make `num_nans_in_logits` true where a request's logits hold NaN or +inf, or are all -inf.

    The result gives the latest flags.
    """
    flags: Any = None
    if runner.sampler is None:
        # Only a pipeline's last stage samples.
        return lambda: flags

    def process(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        nonlocal flags
        logits = original(*args, **kwargs)
        flags = has_no_finite_top(logits)
        return logits

    def choose(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        tokens, logits = original(*args, **kwargs)
        # From NaN the kernel may choose past the vocabulary, and the next step embeds that before anyone can stop it.
        return tokens.masked_fill_(flags, 0), logits

    def sample_v2(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        sampled = original(*args, **kwargs)
        sampled[0].num_nans = flags
        return sampled

    def bookkeep_v1(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        _, _, *others = original(*args, **kwargs)
        return dict(zip(runner.input_batch.req_ids, flags.tolist(), strict=True)), None, *others

    if is_runner_v1(runner):
        wrap(runner.sampler, "apply_logits_processors", process)
        wrap(runner, "_bookkeeping_sync", bookkeep_v1)
    else:
        wrap(runner.sampler, "apply_sampling_params", process)
        wrap(runner.sampler, "sample", choose)
        wrap(runner, "sample", sample_v2)
    return lambda: flags


def has_no_finite_top(logits: Float[Tensor, "request d_vocab"]) -> Bool[Tensor, " request"]:
    top = logits.amax(dim=-1)
    # In fewer launches than `isfinite` takes.
    return top.sub_(top).isnan()
