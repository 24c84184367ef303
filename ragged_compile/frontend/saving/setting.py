"""Describes the software, machine and model that a saved program is valid for, and finds what has changed since."""

import functools
import hashlib
import platform
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ragged_compile import _compat, passes
from ragged_compile.kernels.disk_cache import processor


def _digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]


@functools.cache
def _own_source() -> str:
    """Returns a hash of this package's source, since a version number wouldn't tell two checkouts apart."""
    passes_folder = Path(passes.__file__).parent
    files = [file for file in passes_folder.parent.glob("**/*.*") if passes_folder not in file.parents]
    files = [file for file in (*files, *passes_folder.glob("**/*.py")) if file.suffix in (".py", ".cpp", ".h")]
    return _digest(b"".join(sorted(hashlib.sha256(file.read_bytes()).digest() for file in files)))


def _version(package: str) -> str | None:
    """Returns a package's version, or None if it isn't imported.

    It imports nothing. A model that needs the package has imported it, or its guards will.
    """
    return str(getattr(sys.modules.get(package), "__version__", None) or "") or None


def software(packages: Iterable[str]) -> dict[str, str]:
    """Returns the versions of Python, torch and these packages, and a hash of our own source."""
    versions = {name: _version(name) for name in sorted({"torch", *packages} - sys.stdlib_module_names)}
    known = {name: version for name, version in versions.items() if version}
    return known | {"Python": platform.python_version(), "ragged_compile": _own_source()}


def machine() -> dict[str, str]:
    """Describes the processor, and the GPU if CUDA is in use."""
    names = [line.partition(":")[2].strip() for line in processor().splitlines() if line.startswith("model name")]
    found = {"the processor": " ".join([*names, _digest(processor().encode())])}
    return found | ({"the GPU": torch.cuda.get_device_name()} if torch.cuda.is_initialized() else {})


def structure(modules: Sequence[nn.Module]) -> dict[str, str]:
    """Describes each submodule's class and code, and each weight's type. Guards check the rest at the first call."""
    describer, found = _compat.Describer(), dict[str, str]()
    for at, module in enumerate(modules):
        prefix = f"model{at or ''}"
        found |= {name: describer.describe(type(part)) for name, part in module.named_modules(prefix=prefix)}
        for name, weight in module.named_parameters(prefix):
            found[name] = f"{type(weight).__name__} {weight.dtype} {list(weight.shape)} on {weight.device.type}"
    return found


def first_difference(saved: Mapping[str, Any], now: Mapping[str, Any], names: Iterable[str]) -> str | None:
    """Describes the first of the named entries that differs, or returns None if none does."""
    name = next((name for name in names if saved.get(name) != now.get(name)), None)
    return name and f"{name} was {saved.get(name, 'absent')}, and is {now.get(name, 'absent')}"
