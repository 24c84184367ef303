"""The tile sizes that the Triton kernels may take, and their other constants."""

import functools
from typing import Any, NamedTuple

import torch

from ragged_compile.kernels.attention.call import Config
from ragged_compile.kernels.triton_support import dot_constants


class Tiling(NamedTuple):
    """The queries and keys in one tile, with Triton's `num_warps` and `num_stages`."""

    queries: int
    keys: int
    warps: int
    stages: int


# The tilings are listed by the widest padded head size that they serve, and the first serves where nothing is timed.
# Each fits the 99 KiB of shared memory of any sm_80+ GPU, and spills no register up to size 128. `make test-cuda`
# checks that.
_FORWARD = {
    "half": {
        64: (Tiling(64, 64, 4, 3), Tiling(128, 64, 8, 3), Tiling(64, 32, 4, 3)),
        128: (Tiling(64, 32, 4, 3), Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 3)),
        256: (Tiling(64, 16, 8, 2),),
    },
    "half, scores changed": {64: (Tiling(64, 32, 4, 2),), 128: (Tiling(64, 16, 4, 2),), 256: (Tiling(64, 16, 8, 2),)},
    "tf32": {64: (Tiling(64, 32, 4, 2),), 128: (Tiling(32, 32, 4, 2),), 256: (Tiling(16, 16, 4, 2),)},
    "fp32": {64: (Tiling(32, 32, 8, 2),), 128: (Tiling(16, 16, 8, 2),), 256: (Tiling(16, 16, 8, 2),)},
}
# The backward holds twice as many tiles. These are for the queries' gradient; the keys' takes them transposed.
_BACKWARD = {
    "half": {64: Tiling(64, 32, 4, 3), 128: Tiling(64, 32, 8, 2), 256: Tiling(16, 16, 4, 2)},
    "half, scores changed": {64: Tiling(64, 32, 4, 2), 128: Tiling(64, 16, 4, 2), 256: Tiling(16, 16, 4, 2)},
    "tf32": {64: Tiling(32, 32, 4, 2), 128: Tiling(32, 16, 8, 2), 256: Tiling(16, 16, 8, 1)},
    "fp32": {64: Tiling(32, 16, 8, 2), 128: Tiling(16, 16, 8, 2), 256: Tiling(16, 16, 8, 1)},
}


def block_size(size: int) -> int:
    """Rounds a size up to a power of two, and to at least 16, as `tl.dot` needs."""
    return max(16, 1 << (size - 1).bit_length())


def _entry(table: dict[str, Any], config: Config) -> Any:
    if config.dtype == torch.float32:
        kind = "tf32" if config.tf32 else "fp32"
    else:  # A bias or dropout takes registers of its own.
        kind = "half, scores changed" if config.biased or config.dropout else "half"
    return table[kind][max(64, block_size(config.head_dim), block_size(config.value_dim))]


def forward_tilings(config: Config) -> tuple[Tiling, ...]:
    return _entry(_FORWARD, config)


def _constants(config: Config, indexed: bool, tiling: Tiling) -> dict[str, Any]:
    return dot_constants(config.dtype, config.tf32) | {
        "HEADS": config.heads,
        "GROUP": config.heads // config.kv_heads,
        "HEAD_DIM": config.head_dim,
        "VALUE_DIM": config.value_dim,
        "BLOCK_M": tiling.queries,
        "BLOCK_N": tiling.keys,
        "BLOCK_D": block_size(config.head_dim),
        "BLOCK_V": block_size(config.value_dim),
        "INDEXED": indexed,
        "CAPPED": bool(config.softcap),
        "BIASED": config.biased,
        "DROPS": bool(config.dropout),
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }


@functools.cache
def forward_constants(config: Config, indexed: bool, tiling: Tiling, with_lse: bool, mends: bool) -> dict[str, Any]:
    return _constants(config, indexed, tiling) | {"WITH_LSE": with_lse, "MENDS": mends}


@functools.cache
def backward_constants(config: Config, indexed: bool, for_keys: bool) -> dict[str, Any]:
    tiling = _entry(_BACKWARD, config)
    tiling = tiling._replace(queries=tiling.keys, keys=tiling.queries) if for_keys else tiling
    return _constants(config, indexed, tiling) | {"TO_BIAS": config.trains_bias and not for_keys, "FOR_KEYS": for_keys}
