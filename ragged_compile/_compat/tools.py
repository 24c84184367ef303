"""torch's logging, tracing and profiling tools, and the hooks that depyf patches."""

import contextlib
import ctypes
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from ragged_compile._compat import patches

_graph_log = torch._logging.getArtifactLogger("torch._dynamo.output_graph", "graph_code")


def wants_graph_code() -> bool:
    """Tells whether TORCH_LOGS=graph_code or TORCH_TRACE is on."""
    traced = any(getattr(handler, "root_dir", True) for handler in torch._logging._internal.trace_log.handlers)
    return traced or _graph_log.isEnabledFor(logging.DEBUG)


def log_graph_code(label: str, code: str) -> None:
    """Writes a listing to both TORCH_LOGS=graph_code and TORCH_TRACE."""
    _graph_log.debug("===== %s =====\n%s", label, code)
    torch._logging.trace_structured(
        "artifact", lambda: {"name": label, "encoding": "string"}, payload_fn=lambda: code, expect_trace_id=False
    )


def offer_to_depyf(label: str, module: fx.GraphModule) -> None:
    """Calls a function that depyf patches, which writes the source to a file and points `module.forward` there."""
    torch._dynamo.utils.lazy_format_graph_code(label, module)


def let_depyf_take_new_keywords() -> None:
    """Wraps depyf 0.20's stand-in for Inductor's loader, which rejects keywords that torch has since added.

    depyf puts the real loader back when its block ends, which removes this wrapper too.
    """

    def wrap(stand_in: Any) -> Any:
        def load_by_key_path(key: str, path: str, linemap: Any = None, attrs: Any = None, **newer: Any) -> Any:
            return stand_in(key, path, linemap, attrs)

        return load_by_key_path

    if any(loader.__module__.startswith("depyf") for loader in patches.CODE_LOADER.stock().values()):
        patches.CODE_LOADER.install(wrap)


def native_libraries() -> ctypes.CDLL:
    """Returns a handle that looks symbols up in torch's own libraries, and in those that they load."""
    return ctypes.CDLL(torch._C.__file__)


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def progress(items: Sequence[Any], title: str) -> Iterator[Any]:
    """Yields the items under a progress bar on stderr: tqdm's if that is installed, else torch's plain one."""
    with torch.hub.tqdm(total=len(items)) as bar:
        bar.set_description(title)
        for item in items:
            yield item
            bar.update(1)


@contextlib.contextmanager
def quiet_fake_errors() -> Iterator[None]:
    """Silences the traceback that an op logs when it fails on fake tensors, even if its caller expects that."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    logger.addFilter(drop := lambda record: False)
    try:
        yield
    finally:
        logger.removeFilter(drop)
