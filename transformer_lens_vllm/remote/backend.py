"""The `Backend` that sends each job to a server."""

import json
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures import wait as wait_for
from io import BytesIO
from tempfile import TemporaryDirectory
from typing import Protocol
from weakref import WeakSet
from zipfile import ZipFile

import torch
from jaxtyping import Shaped
from msgspec.structs import replace
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoTokenizer, PretrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

from ..protocol.backend import CLOSED, IN_HOOK, Callback, SharedEdits, StepCounts, WeightUpdate
from ..protocol.images import EncodedTiles, Tile
from ..protocol.model_info import B_U, W_U
from ..protocol.spec import JobSpec
from ..transport.client import Carrier, Client
from ..transport.messages import (
    CountSteps,
    DescribeModel,
    DigestAdapter,
    EncodeTiles,
    ReadEdits,
    ReadProcessor,
    ReadWeight,
    RestoreWeights,
    WriteWeights,
)
from .handle import RemoteHandle
from .session import Session

# More async calls than this wait here, and not on the server.
_CALLS_AT_ONCE = 256


class ServerCarrier(Carrier, Protocol):
    """A way to a server, which is told that server's limit."""

    max_body_bytes: float


class RemoteBackend:
    """A connection to `tl-vllm serve`. Results and weights arrive on `device`."""

    def __init__(self, carrier: ServerCarrier, device: str | torch.device) -> None:
        self._client = Client(carrier)
        arrival = str(torch.empty(0, device=device).device)
        served = self._client.ask(DescribeModel())
        carrier.max_body_bytes = served.max_body_bytes
        self.info = replace(served.info, device=arrival)
        self.hf_config = _load_config(served.hf_config)
        # TransformerLens loads the tokenizer again from its folder.
        self._folder = TemporaryDirectory(prefix="tl-vllm-")
        self.why_no_tokenizer = served.tokenizer.why_none
        self.tokenizer = self._load_tokenizer(served.tokenizer.archive)
        self._session = Session(self._client, arrival)
        # Half of what a key may have under way, which leaves room for its other notebooks.
        n_threads = min(_CALLS_AT_ONCE, served.max_waiting // 2)
        self._threads = ThreadPoolExecutor(max(n_threads, 1), "tl-vllm-remote")
        self._handles: WeakSet[RemoteHandle] = WeakSet()
        # Reentrant, because a garbage collection may close the backend at any moment.
        self._lock = threading.RLock()
        self._kept: dict[str, Tensor | None] = {}
        self._is_closed = False

    def submit(self, spec: JobSpec, callbacks: Sequence[Callback] = (), blocking: bool = False) -> RemoteHandle:
        """The server validates every job, and its refusal is the job's error."""
        if self.is_in_hook():
            raise RuntimeError(IN_HOOK)
        with self._lock:
            self._require_open()
            handle = RemoteHandle(self._session, spec, callbacks, None if blocking else self._threads)
            self._handles.add(handle)
        return handle

    def weight(self, name: str) -> Shaped[Tensor, "..."] | None:
        self._require_open()
        # `forget_weights` may replace it meanwhile.
        kept = self._kept
        if name in kept:
            return kept[name]
        value = self._client.ask(ReadWeight(name))
        if value is not None:
            value = value.to(self.info.device)
        if name in (W_U, B_U):
            kept[name] = value
        return value

    def set_weights(self, update: WeightUpdate) -> None:
        raise NotImplementedError("A server's weights are set with `share_weights`.")

    def share_weights(self, update: WeightUpdate, edits: SharedEdits) -> None:
        self._change(WriteWeights(update, edits), not update.values.keys().isdisjoint(self.info.vocabulary_weights()))

    def reset_weights(self) -> None:
        if self.info.shares_edits:
            self._change(RestoreWeights(), moves_logits=True)

    def edits_after(self, epoch: int) -> SharedEdits | None:
        self._require_open()
        return self._client.ask(ReadEdits(epoch))

    def forget_weights(self) -> None:
        self._kept = {}

    def adapter_digest(self, location: str) -> str:
        self._require_open()
        return self._client.ask(DigestAdapter(location))

    def load_processor(self) -> ProcessorMixin:
        from transformers import AutoProcessor

        self._require_open()
        with TemporaryDirectory(prefix="tl-vllm-") as folder:
            ZipFile(BytesIO(self._client.ask(ReadProcessor()))).extractall(folder)
            self.hf_config.save_pretrained(folder)
            return AutoProcessor.from_pretrained(folder, trust_remote_code=False)

    def encode_tiles(self, tiles: list[Tile], sites: list[str]) -> EncodedTiles:
        if self.is_in_hook():
            raise RuntimeError(IN_HOOK)
        self._require_open()
        return self._client.ask(EncodeTiles(tiles, sites)).to(self.info.device)

    def is_in_hook(self) -> bool:
        return self._session.is_in_hook()

    def step_counts(self) -> StepCounts:
        self._require_open()
        return self._client.ask(CountSteps())

    def is_closed(self) -> bool:
        return self._is_closed

    def close(self, wait: bool = True) -> None:
        if wait and self.is_in_hook():
            raise RuntimeError(IN_HOOK)
        with self._lock:
            self._is_closed = True
            self._kept = {}
            for handle in list(self._handles):
                handle.fail(RuntimeError(CLOSED))
        self._session.release_graphs()
        self._threads.shutdown(wait)
        self._folder.cleanup()

    def _change(self, request: WriteWeights | RestoreWeights, moves_logits: bool) -> None:
        with self._lock:
            self._require_open()
            earlier = [handle.done for handle in self._handles]
        # Some may not have reached the server yet, and they too keep their weights.
        wait_for(earlier)
        try:
            self._client.ask(request)
        finally:
            if moves_logits:
                self.forget_weights()

    def _require_open(self) -> None:
        if self._is_closed:
            raise RuntimeError(CLOSED)

    def _load_tokenizer(self, archive: bytes | None) -> PreTrainedTokenizerBase | None:
        if archive is None:
            return None
        ZipFile(BytesIO(archive)).extractall(self._folder.name)
        # Some families' tokenizers are chosen by the model's config.
        self.hf_config.save_pretrained(self._folder.name)
        try:
            return AutoTokenizer.from_pretrained(self._folder.name, trust_remote_code=False)
        except (ValueError, ImportError) as error:
            self.why_no_tokenizer = f"the server's tokenizer does not load here ({' '.join(str(error).split())})"
            return None


def _load_config(text: str) -> PretrainedConfig:
    """A checkpoint's own code never runs here."""
    settings = json.loads(text)
    model_type = settings.get("model_type")
    if model_type in CONFIG_MAPPING:
        return CONFIG_MAPPING[model_type].from_dict(settings)
    return PretrainedConfig.from_dict(settings)
