"""A first pass over a harvest's input, for its digest and an estimate of its size."""

import hashlib
import random
from collections.abc import Iterable, Sized
from dataclasses import dataclass, replace
from typing import Any

from ...lens.images.parts import image_parts, with_images_as
from .inputs import Texts
from .rows import Blank, RowError, checked_kind, rows_of
from .tokenization import Tokenization

_SAMPLE_ROWS = 256


@dataclass(frozen=True)
class Survey:
    """What a first pass found out about an input."""

    sha256: str
    # Estimates, from a sample of the rows.
    n_prompts: int
    n_tokens: int


def survey(texts: Iterable[Any], tokenization: Tokenization) -> Survey | None:
    """None for an input that cannot be read twice."""
    texts = rows_of(texts)
    if not (isinstance(texts, Sized) or (isinstance(texts, Texts) and texts.is_local)) or _is_iterator(texts):
        return None
    whole = hashlib.sha256()
    choose = random.Random(0)
    n_rows = 0
    sample: list[Any] = []
    for n_rows, row in enumerate(texts, start=1):
        if row is not Blank.ROW:
            checked_kind(n_rows - 1, row)
        plain = row.tolist() if hasattr(row, "tolist") else row
        if image_parts(plain):
            # An image's `repr` holds its address. Each shard's digest has its pixels.
            plain = with_images_as(plain, {"type": "image"})
        whole.update(repr(plain).encode() + b"\n")
        if len(sample) < _SAMPLE_ROWS:
            sample.append(row)
            continue
        place = choose.randrange(n_rows)
        if place < _SAMPLE_ROWS:
            sample[place] = row
    lenient = tokenization
    if tokenization.too_long == "refuse" and not tokenization.pack:
        lenient = replace(tokenization, too_long="truncate")
    scale = n_rows / max(len(sample), 1)
    try:
        lengths = [len(prompt.kept()) for prompt in lenient.prompts(row for row in sample if row is not Blank.ROW)]
    except RowError:
        # The sample has lost its row numbers, and is packed into other contexts than the input is.
        # Reading in order finds the first bad row, if there is one, before anything is written.
        lengths = [len(prompt.kept()) for prompt in tokenization.prompts(texts)]
        scale = 1
    return Survey(whole.hexdigest(), round(len(lengths) * scale), round(sum(lengths) * scale))


def _is_iterator(texts: object) -> bool:
    # A progress bar around a generator has a length too.
    return hasattr(getattr(texts, "iterable", texts), "__next__")
