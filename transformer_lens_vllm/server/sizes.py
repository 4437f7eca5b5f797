"""How much memory a job's results take on the server."""

from math import prod

from .._utils.tensors import dtype_named
from ..protocol.model_info import ModelInfo
from ..protocol.sites import FINAL
from ..protocol.spec import LOGIT_BYTES, JobSpec


def captured_bytes(spec: JobSpec, info: ModelInfo) -> int:
    """Of a valid spec: its captures, and the most that one of its callbacks is shown."""

    def token_bytes(site: str) -> int:
        return _bytes(info.sites[site].token_shape(site, spec.n_keys), info.sites[site].dtype)

    total = sum(spec.padding.lengths) * max(map(token_bytes, spec.hooked_sites()), default=0)
    if spec.generation and spec.generation.stop_callback is not None:
        total += len(spec.prompts) * (info.d_vocab * LOGIT_BYTES + spec.n_new * token_bytes(FINAL))
    for capture in spec.captures:
        contents = capture.row_contents(info, spec.n_keys)
        row_bytes = sum(_bytes(shape, dtype) for shape, dtype in contents.values())
        total += capture.n_rows() * (row_bytes + capture.row_logit_bytes(info))
    return total


def _bytes(shape: tuple[int, ...], dtype: str) -> int:
    return prod(shape) * dtype_named(dtype).itemsize
