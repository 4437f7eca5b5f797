"""Readouts' weights that connected bridges have sent ahead of their jobs."""

import threading
from collections import defaultdict

from ...protocol.readouts import ReadoutWeights


class Uploads:
    """Each user's, by key. Past `most_bytes`, that user's least recently used are dropped."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._of_user: defaultdict[str, dict[str, ReadoutWeights]] = defaultdict(dict)
        self._lock = threading.Lock()

    def add(self, user: str, weights: ReadoutWeights) -> None:
        with self._lock:
            own = self._of_user[user]
            own.pop(weights.key, None)
            total = weights.nbytes + sum(each.nbytes for each in own.values())
            while own and total > self._most_bytes:
                total -= own.pop(next(iter(own))).nbytes
            own[weights.key] = weights

    def get(self, user: str, key: str) -> ReadoutWeights | None:
        with self._lock:
            own = self._of_user[user]
            if key in own:
                own[key] = own.pop(key)
            return own.get(key)
