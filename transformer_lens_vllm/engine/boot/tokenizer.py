"""A checkpoint's tokenizer, if it has one."""

import shutil
import string
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoTokenizer, MistralConfig, PreTrainedTokenizerBase, ProcessorMixin

from ...protocol.backend import TokenizerFiles
from ...vllm_compat.names import ModelConfig

_TOKENIZER_FILES = ("*token*", "*vocab*", "*tekken*", "*.model")


def lacks_tokenizer_files(name: str) -> bool:
    folder = Path(name)
    return folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES)


def load_tokenizer(model: ModelConfig) -> tuple[PreTrainedTokenizerBase | None, str]:
    """The tokenizer; or None, and why there is none. Token ids need none."""
    if model.skip_tokenizer_init:
        missing = lacks_tokenizer_files(model.tokenizer)
        return None, f"{model.tokenizer} has no tokenizer files" if missing else "skip_tokenizer_init is on"
    options: dict[str, Any] = {"revision": model.tokenizer_revision, "token": model.hf_token}
    if model.config_format == "mistral" and model.tokenizer == model.model:
        # With no config.json, transformers would read tekken.json without its special tokens.
        options["config"] = MistralConfig()
    try:
        tokenizer = AutoTokenizer.from_pretrained(model.tokenizer, trust_remote_code=model.trust_remote_code, **options)
        _require_vocabulary(tokenizer)
    except ValueError as error:
        if model.tokenizer != model.model:
            raise
        return None, f"{model.tokenizer} has no usable tokenizer files ({' '.join(str(error).split())})"
    if type(tokenizer).__name__ == "MistralCommonBackend" and "config" in options:
        # TransformerLens loads it again with these.
        tokenizer.init_kwargs["mistral_format"] = True
    return tokenizer, ""


def tokenizer_files(model: ModelConfig) -> TokenizerFiles:
    # A bridge's own has been through TransformerLens, which changes it again if it sees it twice.
    tokenizer, why_none = load_tokenizer(model)
    if tokenizer is None:
        return TokenizerFiles(None, why_none)
    return TokenizerFiles(zipped(tokenizer), why_none)


def zipped(saved: PreTrainedTokenizerBase | ProcessorMixin) -> bytes:
    """Its files as a zip archive."""
    with TemporaryDirectory() as folder:
        files = Path(folder) / "files"
        saved.save_pretrained(files)
        return Path(shutil.make_archive(str(files), "zip", files)).read_bytes()


def _require_vocabulary(tokenizer: PreTrainedTokenizerBase) -> None:
    """Without files, transformers makes some families' tokenizers out of their special tokens alone."""
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        ids = tokenizer.encode(" ".join(string.ascii_letters + string.digits), add_special_tokens=False)
        if set(ids) <= set(tokenizer.all_special_ids):
            raise ValueError(f"The tokenizer in {tokenizer.name_or_path} has no vocabulary.")
