"""A saved program's file: a zip of a manifest, which any release can read, and a pickle, which only its own does."""

import json
import os
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

FORMAT, VERSION = "ragged_compile program", 1
_MANIFEST, _BUNDLE = "manifest.json", "bundle.pickle"
_MOST_BYTES = {_MANIFEST: 64 << 20, _BUNDLE: 2 << 30}


def write(path: Path, manifest: dict[str, Any], bundle: bytes) -> None:
    """Writes the file atomically, so a reader sees either the old file or the whole new one."""
    path = path.resolve()  # If the path is a link, its target is replaced.
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; a program is saved as one file")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"can't save {path}: there is no folder {path.parent}")
    scratch = path.with_name(f".ragged-{uuid.uuid4().hex}")
    try:
        with open(scratch, "xb") as file:
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
                archive.writestr(_MANIFEST, json.dumps({"format": FORMAT, "version": VERSION} | manifest, indent=1))
                archive.writestr(_BUNDLE, bundle)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def read(path: Path) -> tuple[dict[str, Any], bytes]:
    """Returns the manifest and the pickle's bytes. Those are empty if the file has another version of the format."""

    def member(archive: zipfile.ZipFile, name: str) -> bytes:
        if archive.getinfo(name).file_size > _MOST_BYTES[name]:
            raise ValueError(f"its {name} is past the limit of {_MOST_BYTES[name] >> 20} MiB")
        return archive.read(name)

    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                manifest = json.loads(member(archive, _MANIFEST))
                if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
                    raise ValueError("its manifest is another format's")
                return manifest, member(archive, _BUNDLE) if manifest["version"] == VERSION else b""
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError, ValueError) as error:
            raise ValueError(f"{path} is damaged, or isn't a saved program ({error}); save it again") from None
