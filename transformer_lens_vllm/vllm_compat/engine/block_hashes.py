"""Salts that enter a request's hashes at a later block. vLLM's own enters at the first."""

import hashlib
from bisect import bisect_left
from collections.abc import Callable

from vllm.v1.request import Request

from ..._utils.wrapping import replaced, wrap


def salt_later_blocks(request: Request, salts: dict[int, bytes], block_size: int) -> None:
    """Each block gets the last salt whose position lies before its end. The positions are in order."""
    positions = list(salts)
    # vLLM chains each hash to the last, and must go on from its own however the tokens arrive.
    unsalted = list(request.block_hashes)

    def salted(block: int) -> bytes:
        n_begun = bisect_left(positions, (block + 1) * block_size)
        if not n_begun:
            return unsalted[block]
        return hashlib.sha256(unsalted[block] + salts[positions[n_begun - 1]]).digest()

    def new_hashes(hasher: Callable[[Request], list[bytes]], request: Request) -> list[bytes]:
        n_hashed = len(request.block_hashes)
        if request.num_tokens < (n_hashed + 1) * block_size:
            return []
        del unsalted[n_hashed:]
        with replaced(request, "block_hashes", unsalted):
            unsalted.extend(hasher(request))
        return list(map(salted, range(n_hashed, len(unsalted))))

    request.block_hashes[:] = map(salted, range(len(unsalted)))
    wrap(request, "_block_hasher", new_hashes)
