"""`nn.DataParallel` copies each module's `__dict__`, where our methods are bound to the original and its weights."""

from typing import Any

from torch import nn

from ragged_compile import _compat
from ragged_compile.core import stand_in
from ragged_compile.core.remarks import NotPackedError, Reason, Remark
from ragged_compile.core.stand_in import Override
from ragged_compile.core.stats import Call
from ragged_compile.frontend.entry import CompiledForward, compiled_forward_of

_UNCOMPILED = Remark(Reason.DATA_PARALLEL, "nn.DataParallel's replicas run uncompiled")


def _plain_replica(module: nn.Module) -> nn.Module:
    replica: Any = getattr(type(module), _compat.REPLICATE)(module)
    for name in [name for name, item in vars(replica).items() if isinstance(item, Override | CompiledForward)]:
        delattr(replica, name)
    if (forward := compiled_forward_of(module)) and forward is module.forward:
        if forward.shadowed:
            replica.forward = forward.original
        if forward.entry.options.strict:
            raise NotPackedError(str(_UNCOMPILED))
        with Call(forward.entry.ledger, None) as call:
            call.remark(_UNCOMPILED)
    return replica


def keep_replicas_plain(forward: CompiledForward) -> list[Override]:
    modules = dict.fromkeys([forward.target.module, *(override.module for override in forward.overrides)])
    return [added for module in modules for added in stand_in.add(module, _compat.REPLICATE, _plain_replica)]
