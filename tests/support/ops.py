"""Small functions of (x [B, S, WIDTH], keep) that keep x's shape, for the rule and property tests."""

import torch
import torch.nn.functional as F

from tests.support.models import WIDTH

_generator = torch.Generator().manual_seed(0)
MATRIX, VECTOR = (torch.randn(*sizes, generator=_generator) / 4 for sizes in ((WIDTH, WIDTH), (WIDTH,)))
HALF = WIDTH // 2


def in_place(x, keep):
    y = x.clone()
    y.mul_(0.5).add_(1)
    return y


def losses(x, keep):
    by_row = F.cross_entropy(x.flatten(0, 1), keep.flatten().long(), VECTOR.exp(), reduction="none").view(keep.shape)
    return x + (by_row + F.nll_loss(x.mT, keep * 3, reduction="none"))[..., None]


def through_a_view(x, keep):
    y = x * 1.5
    y[..., :4] += y[..., 4:8]
    return y


def set_first_column(x, keep):
    y = x.clone()
    y[:, 0] = x[:, -1]
    return y


def into_a_fresh_tensor(x, keep):
    y = torch.empty_like(x)
    y[..., :HALF], y[..., HALF:] = x[..., HALF:], -x[..., :HALF]
    y[..., 0] += 1
    y[~keep] = 0
    return y


def shifted_in_place(x, keep):
    y = torch.zeros_like(x)
    y[:, 1:] = x[:, :-1]
    return x + y


def routed(x, keep):
    top, index = (x * 0 + VECTOR).topk(3)
    y = x.scatter(-1, index, top).scatter_add(-1, index, x.gather(-1, index))
    return y + F.one_hot(index[..., 0], WIDTH) + MATRIX[index[..., 1]] + y.index_select(2, VECTOR.argsort())


def rotated(x, keep):
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * torch.polar(torch.ones(HALF), VECTOR[:HALF])).flatten(2)


def heads_in_the_batch(x, keep):
    rows, columns, _ = x.shape
    y = x.view(rows, columns, 4, -1).transpose(1, 2).reshape(rows * 4, columns, -1).softmax(-1)
    return y.view(rows, 4, columns, -1).transpose(1, 2).reshape(x.shape)


def inner_autocast(x, keep):
    with torch.autocast("cpu", torch.bfloat16):
        return x + F.linear(x, MATRIX).float() * 1e-3


PER_TOKEN = {
    "synonyms": lambda x, keep: torch.multiply(x, torch.special.expit(x)).subtract(x.absolute()).divide(2),
    "conv2d": lambda x, keep: F.conv2d(x.mT[..., None], torch.eye(32).roll(1, 0)[..., None, None])[..., 0].mT,
    "safe softmax": lambda x, keep: torch.ops.aten._safe_softmax(x, -1),
    "tagged-pointwise": lambda x, keep: x.sin() * x.sigmoid() - x.clamp(-1, 1) / 3,
    "casts": lambda x, keep: x.mT.double().type_as(x).contiguous().mT.contiguous().detach(),
    "logic": lambda x, keep: torch.where(((x > 0) & (x < 9)) | ((x < -1) ^ (x < -9)), x, 0.5 * x),
    "fills": lambda x, keep: (1 - x).masked_fill(x > 9, 1.0) + torch.fill(x, 0.1) + (x + 90) // 50,
    "activations": lambda x, keep: F.gelu(x) + F.leaky_relu(x) + F.hardswish(x) + F.logsigmoid(x) + F.relu6(x),
    "more-activations": lambda x, keep: F.softplus(x) + F.elu(x) + F.mish(x) + F.hardtanh(x) + F.hardsigmoid(x),
    "expand": lambda x, keep: x + x[..., :1].expand_as(x),
    "squeeze": lambda x, keep: x.unsqueeze(2).exp().squeeze(2).log(),
    "flattened": lambda x, keep: torch.addmm(VECTOR, x.reshape(-1, WIDTH), MATRIX).mm(MATRIX).view(x.shape),
    "sequence-first": lambda x, keep: (
        F.linear(x.transpose(0, 1).flatten(0, 1), MATRIX).view(-1, len(x), WIDTH).transpose(0, 1)
    ),
    "channels-first": lambda x, keep: (MATRIX @ x.mT).mT,
    "heads-in-the-batch": heads_in_the_batch,
    "bmm": lambda x, keep: torch.bmm(x.reshape(-1, 8, 4), x.reshape(-1, 4, 8))[..., :4].reshape(x.shape).tanh(),
    "matrix-vector": lambda x, keep: x + (x @ VECTOR)[..., None],
    "einsum": lambda x, keep: torch.einsum("...d,de->...e", x, MATRIX),
    "rotate-half": lambda x, keep: torch.cat([-x[..., HALF:], x.narrow(-1, 0, HALF)], -1),
    "chunks": lambda x, keep: torch.stack(x.chunk(2, -1)[::-1], -1).flatten(2),
    "unbind": lambda x, keep: torch.cat(x.unflatten(-1, (2, -1)).unbind(2)[::-1], -1),
    "glu": lambda x, keep: F.glu(x.repeat(1, 1, 2)) + x[..., :HALF].repeat_interleave(2, -1),
    "pad": lambda x, keep: F.pad(x[..., 2:], (1, 1), value=0.3),
    "sorting": lambda x, keep: x.sort(-1).values + x.topk(2).values[..., 1:],
    "scans": lambda x, keep: x.log_softmax(-1) + x.softmax(-1).cumsum(-1),
    "running-products": lambda x, keep: x.sigmoid().cumprod(-1) + x.logcumsumexp(-1) + x[..., :3].prod(-1, True).tanh(),
    "running-extremes": lambda x, keep: x.cummax(-1).values + x.cummin(-1).values + (x * 0 + VECTOR).argmin(-1, True),
    "ranks": lambda x, keep: x + (x.median(-1).values + x.kthvalue(2).values + x.nansum(-1) / 9)[..., None],
    "reorder": lambda x, keep: x.flip(-1) + x.roll(3, 2),
    "statistics": lambda x, keep: (x - x.mean(-1, True)) / (x.std(-1, keepdim=True) + x.var(-1)[..., None] + 1),
    "sums": lambda x, keep: x / (x.norm(dim=-1) + x.logsumexp(-1).abs() + x.abs().sum(-1) / 9)[..., None] * 9,
    "extremes": lambda x, keep: x + (x.amax(-1) + x.amin(-1) + x.max(-1).values + x.min(-1)[0])[..., None],
    "tests": lambda x, keep: x + ((x > -9).all(-1) & (x > -9).any(-1))[..., None] + x[..., 3, None],
    "lookup": lambda x, keep: x + F.embedding((x * 0 + VECTOR).argmax(-1), MATRIX),
    "norms": lambda x, keep: F.layer_norm(x, [WIDTH], VECTOR) + F.rms_norm(x, [WIDTH]),
    "per-row": lambda x, keep: x / keep.sum(1).add(1)[:, None, None],
    "per-column": lambda x, keep: x + torch.arange(x.shape[1])[:, None].cos(),
    "scalar-from-width": lambda x, keep: x / x.shape[1] ** 0.5 + len(x) / 8,
    "in-place": in_place,
    "through-a-view": through_a_view,
    "into-a-fresh-tensor": into_a_fresh_tensor,
    "routed": routed,
    "complex": rotated,
    "channels": lambda x, keep: F.batch_norm(F.conv1d(x.mT, MATRIX[..., None]), VECTOR, VECTOR.exp()).mT,
    "baddbmm": lambda x, keep: torch.baddbmm(VECTOR, x.flatten(0, 1)[None], MATRIX[None]).view(x.shape),
    "inner-autocast": inner_autocast,
    "losses": losses,
    "regression-losses": lambda x, keep: sum(
        loss(x, VECTOR.expand_as(x), reduction="none").tanh()
        for loss in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)
    ),
    "binary-losses": lambda x, keep: (
        F.binary_cross_entropy(x.tanh() / 3 + 0.5, VECTOR.sigmoid().expand_as(x), reduction="none")
        + F.binary_cross_entropy_with_logits(x, x.sigmoid(), pos_weight=VECTOR.exp(), reduction="none")
        + F.kl_div(x.log_softmax(-1), x.sin().softmax(-1), reduction="none")
    ),
    "cosine": lambda x, keep: x + F.cosine_similarity(x, x.cos(), -1)[..., None],
}
ACROSS_TOKENS = {
    "mean": lambda x, keep: x - x.mean(1, keepdim=True),
    "batch-mean": lambda x, keep: x - x.mean(0),
    "masked-mean": lambda x, keep: x + (x * keep[..., None]).mean(1, keepdim=True),
    "cumsum": lambda x, keep: x.cumsum(1) / 4,
    "softmax": lambda x, keep: x.softmax(1),
    "roll": lambda x, keep: x.roll(1, 1),
    "roll-flat": lambda x, keep: x.roll(5),
    "flip-batch": lambda x, keep: x.flip(0),
    "shift": lambda x, keep: F.pad(x[:, :-1], (0, 0, 1, 0)),
    "rotate": lambda x, keep: torch.cat([x[:, 1:], x[:, :1]], 1),
    "add-first": lambda x, keep: x + x[:, :1],
    "add-last": lambda x, keep: x + x[:, -1, None],
    "add-row-zero": lambda x, keep: x + x[0],
    "reinterpret": lambda x, keep: x.transpose(0, 1).reshape(x.shape),
    "reinterpret-features": lambda x, keep: x.mT.reshape(x.shape),
    "gram": lambda x, keep: (x @ x.mT / WIDTH).tanh() @ x / 4,
    "einsum": lambda x, keep: torch.einsum("bsd,btd->bsd", x, x.tanh()) / 4,
    "norm-over-time": lambda x, keep: F.layer_norm(x, x.shape[1:]),
    "pool": lambda x, keep: F.avg_pool1d(x.mT, 3, 1, 1).mT,
    "sort": lambda x, keep: x.sort(1).values,
    "running-maximum": lambda x, keep: x.cummax(1).values,
    "median-of-all": lambda x, keep: x + x.median() + x.kthvalue(2, 1, True).values,
    "cosine-over-time": lambda x, keep: x + F.cosine_similarity(x, x.cos(), 1)[:, None],
    "mean-loss": lambda x, keep: x + F.mse_loss(x, x.cos()),
    "zero-pads": lambda x, keep: x.masked_fill(~keep[..., None], 0),
    "shifted-in-place": shifted_in_place,
    "set-first-column": set_first_column,
}


def is_a_quantizers(op):
    """Whether an op has its rule only for a library of quantised layers, whose own tests cover it."""
    return str(op).startswith(("bitsandbytes.", "quanto.", "ragged.linear_4bit", "aten._weight_int"))
