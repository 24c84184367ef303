"""The check behind an attention whose scores stay padded."""

from torch import Tensor

from ragged_compile.core.remarks import Reason, Refusal


def require_hidden(weights: Tensor, unread_queries: Tensor, hidden_keys: Tensor, source: str) -> Tensor:
    """The scores of hidden keys come from rows that weren't computed, so no query that is read may weigh them."""
    strays = weights.detach().ne(0).any(1) & ~unread_queries[:, :, None] & hidden_keys[:, None]
    if strays.any():
        raise Refusal(Reason.HIDDEN_ROW, "a row that the model reads gives weight to a hidden key", source)
    return weights
