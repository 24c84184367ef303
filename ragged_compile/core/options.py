"""The options of `compile` and of the backend."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

CHOICES = {
    "pad_rows": ("auto", "zero", "exact"),
    "compiler": ("auto", "inductor", "eager"),
    "cudagraphs": ("auto", "off", "piecewise", "full"),
}
_CUDAGRAPHS_BY_MODE = {
    "default": "auto",
    "lite": "auto",
    "reduce-overhead": "auto",
    "max-autotune": "auto",
    "max-autotune-no-cudagraphs": "off",
}
# There are four sizes per doubling, so filler rows are under a fifth of any bucket past 64.
DEFAULT_BUCKETS = (16, 32, 48, 64, *(step << shift for shift in range(4, 12) for step in (5, 6, 7, 8)))


def is_count(value: object) -> bool:
    """Tells whether a value is a positive integer. A bool isn't one."""
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def _listed(names: Any) -> str:
    return ", ".join(map(repr, names))


def _require(name: str, given: Any, choices: Sequence[str]) -> None:
    if given not in choices:
        raise ValueError(f"{name}={given!r} is not one of {_listed(choices)}")


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of one compiled model, which are checked when it is made."""

    pad_rows: str = "auto"
    compiler: str = "auto"
    kernel: str = "auto"
    cudagraphs: str = "auto"
    token_buckets: tuple[int, ...] = DEFAULT_BUCKETS
    max_segments: int | None = None
    freeze: bool = False
    strict: bool = False
    check: int = 0
    background: bool = False
    cache: bool | str = True  # A text names a folder.

    @property
    def allows_full_graphs(self) -> bool:
        return self.cudagraphs in ("auto", "full")

    @property
    def captures_whole_steps(self) -> bool:
        """Whether a decode step on a GPU may be one graph, which takes the Triton kernel."""
        return self.allows_full_graphs and self.kernel in ("auto", "triton")

    @property
    def for_programs(self) -> dict[str, Any]:
        """The options that a saved program must share with its loader. The others only change how it is run."""
        return {name: getattr(self, name) for name in ("pad_rows", "compiler", "kernel", "cudagraphs", "freeze")}

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            _require(name, getattr(self, name), choices)
        for name in ("freeze", "strict", "background"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name}={getattr(self, name)!r} is not one of True, False")
        if isinstance(self.cache, os.PathLike):
            object.__setattr__(self, "cache", os.fspath(self.cache))
        if not isinstance(self.cache, bool | str) or self.cache == "":
            raise ValueError(f"cache={self.cache!r} is not True, False or a folder")
        if self.max_segments is not None and not is_count(self.max_segments):
            raise ValueError(f"max_segments={self.max_segments!r} is not a positive integer or None")
        if type(self.check) is not int or self.check < 0:
            raise ValueError(f"check={self.check!r} is not a number of calls: 0 or a positive integer")
        if self.check and self.background:
            raise ValueError("check needs the traced graphs, which background=True leaves in another process")
        buckets = DEFAULT_BUCKETS if self.token_buckets is None else self.token_buckets
        if not (isinstance(buckets, list | tuple | range) and buckets and all(map(is_count, buckets))):
            raise ValueError(f"token_buckets={buckets!r} is not a non-empty list of positive integers")
        object.__setattr__(self, "token_buckets", tuple(sorted(set(buckets))))


def parse_options(given: Mapping[str, Any], mode: str | None, kernels: Sequence[str]) -> Options:
    """Checks the user's options, and applies `torch.compile`'s `mode`. `kernels` names the attention kernels."""
    names = [field.name for field in dataclasses.fields(Options)]
    if unknown := [name for name in given if name not in names]:
        raise TypeError(f"unknown option {_listed(unknown)}; the options are {_listed(names)}")
    _require("kernel", given.get("kernel", "auto"), ("auto", *kernels))
    if mode is None:
        return Options(**given)
    _require("mode", mode, list(_CUDAGRAPHS_BY_MODE))
    return Options(**{"cudagraphs": _CUDAGRAPHS_BY_MODE[mode], **given})
