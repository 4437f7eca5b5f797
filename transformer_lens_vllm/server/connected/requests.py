"""What the server does for each request of a connected bridge."""

from dataclasses import dataclass
from functools import cache

from msgspec.structs import replace
from torch import Tensor

from ..._utils.hints import nearest
from ...harvest.storage.provenance import checkpoint_identity
from ...protocol.images import EncodedTiles, Tile
from ...protocol.readouts import ReadoutWeights
from ...protocol.serving import EngineBackend
from ...protocol.spec import JobSpec
from ...transport import messages
from ...transport.server import Handlers, Server
from ..errors import RequestError
from ..jobs import JobGroup, Jobs
from ..messages import ReadStatus, ServerStatus
from ..settings import ServerSettings
from ..sizes import check_tiles
from .bridges import Bridges
from .jobs import BridgeJob
from .relay import RelayedChannel
from .uploads import Uploads

# The requests that count towards a key's --max-waiting. The others must have small bodies.
COUNTED = (
    messages.RunJob,
    messages.EncodeTiles,
    messages.ReadProcessor,
    messages.ReadWeight,
    messages.Upload,
    messages.WriteWeights,
    messages.RestoreWeights,
)


@dataclass(frozen=True)
class Caller:
    """Who sent a request. Each handler is given this first."""

    user: str
    # Only a counted request has one.
    group: JobGroup | None
    channel: RelayedChannel


def bridge_server(jobs: Jobs, settings: ServerSettings) -> Server:
    """In the engine's process, where each request has a thread of its own."""
    backend = jobs.backend
    served = _describe(backend, settings)
    bridges = Bridges(jobs)
    processor_files = cache(backend.processor_files)
    uploads = Uploads(settings.limits.max_upload_bytes)

    def run_job(caller: Caller, spec: JobSpec, n_callbacks: int, bridge: str) -> BridgeJob:
        assert caller.group is not None
        return BridgeJob(spec, n_callbacks, bridges.get(caller.user, bridge), caller.group, uploads, caller.channel)

    def read_weight(caller: Caller, name: str) -> Tensor | None:
        known = backend.info.ranks_of_weight
        if name not in known:
            raise RequestError(f"This model has no weight {name!r}. {nearest(name, known)}")
        weight = backend.weight(name)
        return None if weight is None else weight.detach().contiguous().cpu()

    def digest_adapter(caller: Caller, name: str) -> str:
        return backend.adapter_digest(jobs.lora_folder(name))

    def encode_tiles(caller: Caller, tiles: list[Tile], sites: list[str]) -> EncodedTiles:
        check_tiles(settings.limits, backend.info, tiles, sites)
        return backend.encode_tiles(tiles, sites).to("cpu")

    def upload(caller: Caller, tensors: dict[str, Tensor]) -> str:
        weights = ReadoutWeights.of(tensors)
        if not weights.nbytes:
            raise ValueError("An upload needs a tensor.")
        uploads.add(caller.user, weights)
        return weights.key

    def has_upload(caller: Caller, key: str) -> bool:
        return uploads.get(caller.user, key) is not None

    def read_status(caller: Caller) -> ServerStatus:
        is_up = not (jobs.is_draining or backend.is_closed())
        return ServerStatus(is_up, jobs.n_open(), backend.usage())

    editing: Handlers = {
        messages.ReadEdits: lambda caller, epoch: jobs.weights.edits_after(epoch),
        messages.WriteWeights: lambda caller, update, edits: jobs.weights.set(update, edits),
        messages.RestoreWeights: lambda caller: jobs.weights.reset(),
    }
    return Server(
        {
            **(editing if settings.allows_weight_edits else {}),
            messages.DescribeModel: lambda caller: served,
            messages.RunJob: run_job,
            messages.ReadWeight: read_weight,
            messages.DigestAdapter: digest_adapter,
            messages.ReadProcessor: lambda caller: processor_files(),
            messages.EncodeTiles: encode_tiles,
            messages.Upload: upload,
            messages.HasUpload: has_upload,
            messages.CountSteps: lambda caller: backend.step_counts(),
            ReadStatus: read_status,
        }
    )


def _describe(backend: EngineBackend, settings: ServerSettings) -> messages.ServedModel:
    provenance = replace(backend.info.provenance, checkpoint=checkpoint_identity(backend.info))
    info = replace(
        backend.info,
        name=settings.model_name,
        provenance=provenance,
        is_served=True,
        shares_edits=settings.allows_weight_edits,
    )
    if not settings.allows_weight_edits:
        info = replace(info, why_read_only=messages.READ_ONLY)
    return messages.ServedModel(
        info=info,
        hf_config=backend.hf_config.to_json_string(use_diff=False),
        tokenizer=backend.tokenizer_files(),
        max_body_bytes=settings.limits.max_body_bytes,
        max_waiting=settings.limits.max_waiting,
    )
