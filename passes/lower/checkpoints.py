"""Puts torch's own `checkpoint` back in place of Dynamo's op for it, so that the graph's padded run uses it.

Dynamo's op is made only to be traced. Run as it is, it draws other dropout masks in the backward than in the forward.
"""

from typing import Any

from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from ragged_compile import _compat


def checkpointed(block: fx.GraphModule, *operands: Any, **unused: Any) -> Any:
    """Runs `block` under torch's `checkpoint`.

    A checkpoint's inputs mustn't change, and the block may write to buffers. So only the operands that require
    gradients are passed as its inputs.
    """
    learned = [x for x in operands if isinstance(x, Tensor) and x.requires_grad]
    return checkpoint(lambda *_: block(*operands), *learned, use_reentrant=False)


def _is_dynamos_checkpoint(target: Any) -> bool:
    return isinstance(target, _compat.HigherOrderOperator) and target.name() == "tag_activation_checkpoint"


def use_eager_checkpoints(module: fx.GraphModule) -> None:
    for part in (part for part in module.modules() if isinstance(part, fx.GraphModule)):
        found = [node for node in part.graph.nodes if _is_dynamos_checkpoint(node.target)]
        for node in found:
            node.target = checkpointed
        if found:
            part.recompile()
