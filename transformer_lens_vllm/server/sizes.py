"""How much memory a job's results take on the server."""

from math import prod

from .._utils.tensors import dtype_named
from ..protocol.model_info import ModelInfo
from ..protocol.ops import lengths_of
from ..protocol.sites import FINAL, LOGITS
from ..protocol.spec import Capture, JobSpec

_LOGIT_BYTES = 4


def captured_bytes(spec: JobSpec, info: ModelInfo) -> int:
    """Of a valid spec: its captures, and the most that one of its callbacks is shown."""
    n_keys, n_prompts = spec.padding.width + spec.n_new, len(spec.prompts)

    def token_bytes(site: str) -> int:
        return _bytes(info.sites[site].token_shape(site, n_keys), info.sites[site].dtype)

    def row_bytes(capture: Capture) -> int:
        if capture.readout:
            return sum(_bytes(*part) for part in capture.readout.parts(info.sites[capture.sites[0]].shape).values())
        size = sum(map(token_bytes, capture.model_sites()))
        if LOGITS in capture.sites and capture.reduction not in ("loss", "log_probs"):
            size += len(capture.logit_tokens or range(info.d_vocab)) * _LOGIT_BYTES
        return size

    total = sum(spec.padding.lengths) * max(map(token_bytes, spec.hooked_sites()), default=0)
    if spec.generation and spec.generation.stop_callback is not None:
        total += n_prompts * (info.d_vocab * _LOGIT_BYTES + spec.n_new * token_bytes(FINAL))
    for each in spec.captures:
        total += (n_prompts * each.padding.width if each.padding else sum(lengths_of(each.positions))) * row_bytes(each)
    return total


def _bytes(shape: tuple[int, ...], dtype: str) -> int:
    return prod(shape) * dtype_named(dtype).itemsize
