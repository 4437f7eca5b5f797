"""What a server tells connected bridges of its model."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from ..engine.backend import LocalBackend
from ..engine.boot.tokenizer import load_tokenizer
from ..harvest.provenance import checkpoint_identity
from ..protocol.messages import READ_ONLY, ServedModel
from .settings import ServerSettings


def describe_served(backend: LocalBackend, settings: ServerSettings) -> ServedModel:
    provenance = replace(backend.info.provenance, checkpoint=checkpoint_identity(backend.info))
    # The backend's own has been through TransformerLens, which changes it again if it sees it twice.
    tokenizer, why_no_tokenizer = load_tokenizer(backend.engine.runtime.configuration.vllm.model_config)
    archive = None
    if tokenizer is not None:
        with TemporaryDirectory() as folder:
            tokenizer.save_pretrained(files := Path(folder) / "tokenizer")
            archive = Path(shutil.make_archive(str(files), "zip", files)).read_bytes()
    return ServedModel(
        info=replace(backend.info, name=settings.model_name, provenance=provenance, why_read_only=READ_ONLY),
        hf_config=backend.hf_config.to_json_string(use_diff=False),
        tokenizer=archive,
        why_no_tokenizer=why_no_tokenizer,
        max_body_bytes=settings.limits.max_body_bytes,
        max_waiting=settings.limits.max_waiting,
    )
