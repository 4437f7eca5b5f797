"""Readouts: computed on the device from one hook's activation, so that only their results travel.

A readout copies its weights when it is made, except for an SAE that only its own `encode` can run. Its results have no
gradient.

Examples:
    >>> probe = readouts.Linear("blocks.6.hook_resid_post", vector)
    >>> _, cache = bridge.run_with_cache("The weather is", readouts={"mood": probe}, return_type=None)
    >>> cache["mood"].shape
    torch.Size([1, 4, 1])
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from .._utils.checks import check_int, finite
from ..protocol.model_info import ModelInfo
from ..protocol.readouts import ReadoutOp, ReadoutWeights
from .encoders import Encoder, as_readout, centring
from .training import Training

__all__ = ["Features", "Linear", "Readout", "Threshold", "TopTokens"]


@dataclass(frozen=True)
class Threshold:
    """What `above` returns, for `generate(stop_when=...)`."""

    readout: "Readout"
    value: float
    index: int | None


class Readout:
    """What all readouts share. `hook` is the name of the hook that it reads."""

    def __init__(self, hook: str) -> None:
        if not isinstance(hook, str):
            raise TypeError(f"{type(self).__name__} takes one hook's name first, not {type(hook).__name__}.")
        self.hook = hook

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.hook!r})"

    def above(self, threshold: float, index: int | None = None) -> Threshold:
        """Make a condition for `stop_when`. A reply ends with its first token at which a value is over the threshold.

        Args:
            threshold: The number that a value must exceed.
            index: The one probe, feature or token that counts. By default any does.

        Examples:
            >>> probe = readouts.Linear("blocks.6.hook_resid_post", vector)
            >>> text = bridge.generate("The weather is", stop_when=probe.above(0.9))
        """
        return Threshold(self, finite("threshold", threshold), None if index is None else check_int("index", index, 0))

    def _lowered(self, info: ModelInfo) -> Encoder:
        raise NotImplementedError


class Linear(Readout):
    """Probes: `x @ weight + bias` in float32, as `[batch, pos, k]`.

    Args:
        hook: The name of the hook to read.
        weight: `[d, k]`, or `[d]` for one probe. At a hook with a head axis, a `d` of `n_heads * d_head` reads all
            heads together, and one of `d_head` reads each, as `[batch, pos, head, k]`.
        bias: `[k]`, or a number.

    Examples:
        >>> _, cache = bridge.run_with_cache(tokens, readouts={"probe": readouts.Linear("hook_embed", vector)})
        >>> cache["probe"].shape
        torch.Size([2, 6, 1])
    """

    def __init__(
        self, hook: str, weight: Float[Tensor, "d ..."], bias: Float[Tensor, " k"] | float | None = None
    ) -> None:
        super().__init__(hook)
        matrix = torch.as_tensor(weight).detach().to("cpu", torch.float32)
        offset = torch.as_tensor(0 if bias is None else bias).detach().to("cpu", torch.float32)
        if matrix.dim() not in (1, 2) or not matrix.numel():
            raise ValueError(f"{self!r} needs a weight of shape [d, k] or [d], not {tuple(matrix.shape)}.")
        d_in, d_out = matrix.view(len(matrix), -1).shape
        if offset.shape not in ((), (1,), (d_out,)):
            raise ValueError(
                f"{self!r} has a weight of shape [d, k] = {(d_in, d_out)}, and a bias of shape {tuple(offset.shape)}. "
                "The weight of an `nn.Linear` needs `.T`."
            )
        given = {"matrix": matrix.view(d_in, d_out), "bias": offset.expand(d_out)}
        if not all(np.isfinite(x.numpy()).all() for x in given.values()):
            raise ValueError(f"{self!r} has a weight or a bias that is not finite.")
        copies = {name: x.clone(memory_format=torch.contiguous_format) for name, x in given.items()}
        self._op = ReadoutOp("linear", d_in, d_out, ReadoutWeights.of(copies))

    def _lowered(self, info: ModelInfo) -> ReadoutOp:
        return self._op


class Features(Readout):
    """An SAE's strongest features at each token, strongest first. A negative one counts by its size.

    The cache gets NAME.values and NAME.indices, both `[batch, pos, top_k]`. Where fewer features are active, the rest
    have the value 0. If the SAE's config asks for a centred stream or for one head, it reads that.

    The engine runs a copy of the usual SAEs' encoders. Any other is called in your process, with the weights that it
    has at that time.

    Args:
        hook: The name of the hook to read.
        sae: SAELens' or sparsify's, or any module whose `encode` takes `[token, d]` and gives `[token, feature]`. It
            computes in its own dtype.
        top_k: How many features each token keeps.

    Examples:
        >>> features = readouts.Features("blocks.6.hook_resid_post", sae, top_k=8)
        >>> bridge.run_with_cache(tokens, readouts={"sae": features})[1]["sae.indices"].shape
        torch.Size([2, 6, 8])
    """

    def __init__(self, hook: str, sae: Any, top_k: int = 64) -> None:
        super().__init__(hook)
        if not callable(getattr(sae, "encode", None)):
            raise TypeError(f"{self!r} needs an SAE, or a module with `encode`, not {type(sae).__name__}.")
        self._encoder = as_readout(sae, check_int("top_k", top_k, 1))
        self._training = Training.of(sae)

    def _lowered(self, info: ModelInfo) -> Encoder:
        return self._encoder

    @cached_property
    def _centring(self) -> Encoder:
        return centring(self._encoder)


class TopTokens(Readout):
    """The logit lens: the largest logits that the model would give if it ended at this hook, largest first.

    The cache gets NAME.values and NAME.indices, both `[batch, pos, k]`. The final norm takes its scale from this hook's
    own activation.

    Args:
        hook: The name of the hook to read.
        k: How many tokens each position keeps.

    Examples:
        >>> _, cache = bridge.run_with_cache(tokens, readouts={"lens": readouts.TopTokens("blocks.9.hook_resid_post")})
        >>> favoured = bridge.to_str_tokens(cache["lens.indices"][0, -1])
    """

    def __init__(self, hook: str, k: int = 5) -> None:
        super().__init__(hook)
        self._k = check_int("k", k, 1)

    def _lowered(self, info: ModelInfo) -> ReadoutOp:
        return ReadoutOp("top_tokens", info.d_model, info.d_vocab, top_k=check_int("k", self._k, 1, info.d_vocab))
