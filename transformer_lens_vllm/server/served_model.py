"""What a server tells connected bridges of its model."""

from msgspec.structs import replace

from ..harvest.provenance import checkpoint_identity
from ..protocol.backend import Backend
from ..protocol.messages import READ_ONLY, ServedModel
from .settings import ServerSettings


def describe_served(backend: Backend, settings: ServerSettings) -> ServedModel:
    provenance = replace(backend.info.provenance, checkpoint=checkpoint_identity(backend.info))
    return ServedModel(
        info=replace(backend.info, name=settings.model_name, provenance=provenance, why_read_only=READ_ONLY),
        hf_config=backend.hf_config.to_json_string(use_diff=False),
        tokenizer=backend.tokenizer_files(),
        max_body_bytes=settings.limits.max_body_bytes,
        max_waiting=settings.limits.max_waiting,
    )
