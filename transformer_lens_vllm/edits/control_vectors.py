"""GGUF control vectors, as repeng exports them."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGUFReader, ReaderTensor, dequantize

from ..protocol.sites import block_site
from .kinds import Add

# Several times the size of one for the largest models. A whole model's file would take long to parse.
_MOST_BYTES = 64 * 2**20
_DIRECTION = re.compile(r"direction\.(0|[1-9][0-9]*)")


class _Reader(GGUFReader):
    """A reader that refuses a file which is cut short."""

    def _get(self, offset: int, dtype: Any, count: int = 1, *args: Any, **kwargs: Any) -> Any:
        # The library reads on past the file's end, without end if an array's length is damaged.
        if int(offset) + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise ValueError("it ends too soon")
        return super()._get(offset, dtype, count, *args, **kwargs)


def load_control_vector(path: Path) -> list[tuple[str, Add]]:
    """repeng adds `direction.N` to the output of block N, counted from 0."""
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{path} is over 64 MiB, which is too large for a control vector. It may be a model.")
    try:
        reader = _Reader(path)
        field = reader.get_field("general.architecture")
        architecture = field.contents() if field else None
        vectors = {each.name: _floats(each) for each in reader.tensors}
    except (ValueError, LookupError, ArithmeticError, NotImplementedError) as error:
        raise ValueError(f"{path} is a damaged GGUF file ({error}). Download or export it again.") from None
    if architecture != "controlvector" or not vectors:
        raise ValueError(f"{path} is no control vector: it has {len(vectors)} tensors, for {architecture!r}.")
    by_layer = {}
    shape = next(iter(vectors.values())).shape[-1:]
    for name, vector in vectors.items():
        found = _DIRECTION.fullmatch(name)
        if not found:
            raise ValueError(f"{path} holds {name!r}, and a control vector has only direction.N, for blocks from 0.")
        if vector.ndim != 1 or vector.shape != shape or vector.size < 2 or not np.isfinite(vector).all():
            raise ValueError(f"In {path}, {name} is not a vector of finite numbers as wide as the others.")
        by_layer[int(found[1])] = torch.from_numpy(vector)
    return [(block_site(layer, "hook_resid_post"), Add(by_layer[layer])) for layer in sorted(by_layer)]


def _floats(tensor: ReaderTensor) -> np.ndarray:
    """A copy, because the file is mapped. Types that NumPy lacks arrive as bytes."""
    is_bytes = tensor.data.dtype == np.uint8
    return np.array(dequantize(tensor.data, tensor.tensor_type) if is_bytes else tensor.data, dtype=np.float32)
