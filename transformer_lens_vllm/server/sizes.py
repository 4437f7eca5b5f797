"""How much one request asks for, against the server's limits."""

from http import HTTPStatus
from math import prod

from .._utils.tensors import dtype_named
from ..protocol.images import Tile
from ..protocol.model_info import ModelInfo
from ..protocol.sites import FINAL
from ..protocol.spec import LOGIT_BYTES, JobSpec
from ..protocol.validation import validate_job
from .errors import refusing_bad_input, require_within
from .settings import ServerLimits


class RequestSize:
    """Every job passes through one of these, which validates it. Nothing does that again."""

    def __init__(self, info: ModelInfo, limits: ServerLimits) -> None:
        self.n_bytes = 0
        self._n_prompts = 0
        self._info = info
        self._limits = limits

    def add(self, spec: JobSpec, n_callbacks: int = 0, n_samples: int = 1) -> None:
        self._n_prompts += n_samples * len(spec.prompts)
        check_prompts(self._limits, self._n_prompts)
        with refusing_bad_input():
            validate_job(spec, self._info, n_callbacks)
            self.n_bytes += n_samples * captured_bytes(spec, self._info)
        what = "The request would capture at least {} bytes"
        status = HTTPStatus.UNPROCESSABLE_ENTITY
        remedy = "Ask for fewer hooks, positions, prompts or new tokens"
        require_within(self._limits, "max_capture_bytes", self.n_bytes, what, status, remedy)


def check_prompts(limits: ServerLimits, n_prompts: int) -> None:
    what = "The request has {} prompts"
    require_within(limits, "max_prompts", n_prompts, what, HTTPStatus.UNPROCESSABLE_ENTITY, "Send fewer at a time")


def check_pixels(limits: ServerLimits, n_pixels: int) -> None:
    what = "The request's images have at least {} pixels"
    require_within(limits, "max_pixels", n_pixels, what, HTTPStatus.UNPROCESSABLE_ENTITY, "Send fewer or smaller ones")


def check_tiles(limits: ServerLimits, info: ModelInfo, tiles: list[Tile], sites: list[str]) -> None:
    vision = info.vision
    if vision is None:
        raise NotImplementedError("This model takes no images here.")
    vision.check(tiles, sites)
    n_pixels = sum(map(vision.n_pixels, tiles))
    check_pixels(limits, n_pixels)
    n_bytes = len(set(sites)) * _bytes((n_pixels // vision.patch_size**2, vision.width), info.dtype)
    what = "The request would capture about {} bytes"
    require_within(limits, "max_capture_bytes", n_bytes, what, HTTPStatus.UNPROCESSABLE_ENTITY, "Ask for fewer hooks")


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
