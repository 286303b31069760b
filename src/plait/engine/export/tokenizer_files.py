"""The tokenizer that an export finds in its folder. That of an earlier export goes, and the user's own stays."""

import hashlib
import logging
import tempfile
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from plait.engine.export.description import ExportMetadata, Files, write_files
from plait.errors import Refusal
from plait.models.config import has_tokenizer, open_tokenizer

log = logging.getLogger("plait")

TOKENIZER_GLOBS = (
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)
"""Those that transformers reads, so that one left behind would mix with the new."""


def _tokenizer_digest(files: Files) -> dict[str, str]:
    """For the header of a weights file, by which a later export knows these files as plait's."""
    digest = hashlib.sha256()
    for name in sorted(name for name in files if any(map(Path(name).match, TOKENIZER_GLOBS))):
        digest.update(files[name])
    return {"tokenizer_sha256": digest.hexdigest()}


def _keeps_tokenizer(folder: Path, description: ExportMetadata) -> bool:
    if description.is_tokenizer_given or not has_tokenizer(str(folder), None) or _is_of_an_export(folder):
        return False
    with tempfile.TemporaryDirectory(prefix="plait-") as own, suppress(Refusal):
        write_files(Path(own), description.files | description.tokenizer_files)
        ours, present = (open_tokenizer(str(each), None, False) for each in (own, folder))
        if ours is not None and present is not None and ours.get_vocab() != present.get_vocab():
            log.warning("%s keeps the tokenizer that it had, which isn't the model's. tokenizer= replaces it.", folder)
    return True


def _is_of_an_export(folder: Path) -> bool:
    files = {
        file.relative_to(folder).as_posix(): file.read_bytes() for glob in TOKENIZER_GLOBS for file in folder.glob(glob)
    }
    for file in folder.glob("*model*.safetensors"):
        with suppress(SafetensorError), safe_open(file, "pt") as weights:
            return _tokenizer_digest(files).items() <= (weights.metadata() or {}).items()
    return False
