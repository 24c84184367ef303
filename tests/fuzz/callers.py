"""What a caller may do with a model's output. A *chain* names some steps, and is run on eager's output and on ours.

In each step `t` is [B, S, 16] and `keep` is [B, S]. A step rebinds or changes `t`, or adds to `seen`, all of which is
compared. `w` and `b` are the caller's own weights, which learn if the model does. `real` is `keep[..., None]`.
"""

import copy
import io
import math
import pickle
import threading

import torch
import torch.nn.functional as F

PER_TOKEN = {
    "linear": "t = F.linear(t, w, b)",
    "product": "t = t @ w",
    "einsum": "t = torch.einsum('bsd,de->bse', t, w)",
    "layer-norm": "t = F.layer_norm(t + b, [16], b, b)",
    "rms-norm": "t = F.rms_norm(t + b, [16], b, 1e-2)",
    "softmax": "t = t.softmax(-1)",
    "log-softmax": "t = t.log_softmax(-1)",
    "gelu": "t = F.gelu(t) + t.sigmoid()",
    "unit-vectors": "t = t + b; t = t / t.norm(dim=-1, keepdim=True)",
    "double": "t = t.double().tanh().float()",
    "clamp": "t = t.clamp(-20, 20)",
    "features-joined": "t = torch.cat([t[..., 8:], -t[..., :8]], -1)",
    "stacked": "t = torch.stack([t, t.cos()], -1).mean(-1)",
    "running-features": "t = t.cumsum(-1) / 4",
    "gathered-features": "t = t.gather(2, torch.arange(16).flip(0).expand(t.shape))",
    "dropout": "t = F.dropout(t, 0.3)",
    "zeroed": "t = t * real",
    "half-zeroed": "t = t * (real | (torch.arange(16) < 8))",
    "scaled-by-token": "t = t * (keep.cumsum(1) % 3)[..., None]",
    "learned-gate": "t = t * (real * b)",
    "filled": "t = t.masked_fill(~real, 2.0)",
    "real-filled": "t = torch.where(real, b, t)",
    "joined-with-earlier": "t = t + first.flip(-1) if first.shape == t.shape else t",
}
VIEWS = {
    "time-major": "t = t.transpose(0, 1).contiguous().transpose(0, 1)",
    "flat": "t = (t.reshape(-1, 16) * 0.5).view(t.shape)",
    "heads": "t = t.unflatten(-1, (2, 8)).transpose(1, 2).flip(1).transpose(1, 2).flatten(2)",
    "scrambled": "t = t.reshape(t.shape[1], len(t), 16).transpose(0, 1)",
    "later-columns": "t, keep = t[:, 1:], keep[:, 1:]",
    "shifted": "t, keep = t[:, :-1], keep[:, 1:]",
    "even-columns": "t, keep = t[:, ::2], keep[:, ::2]",
    "one-sequence": "t, keep = t[-1:], keep[-1:]",
    "reordered": "at = torch.arange(len(t)).roll(1); t, keep = t[at], keep[at]",
    "selected": "at = torch.tensor([0, len(t) - 1, 0]); t, keep = t.index_select(0, at), keep[at]",
    "expanded": "t = t[..., :1].expand(t.shape)",
    "split": "t = torch.cat(t.split(2, 1), 1)",
    "unbound": "t = torch.stack(t.unbind(0))",
    "grown": "t, keep = torch.cat([t, b.expand(len(t), 1, 16)], 1), F.pad(keep, (0, 1), value=True)",
    "doubled": "t, keep = torch.cat([t, t]), torch.cat([keep, keep])",
    "detached": "t = t.detach()",
    "cloned": "t = t.clone()",
}
WRITES = {  # `own` gives the tensor itself where autograd and its strides allow a write to it, and else a copy.
    "scaled-in-place": "t = own(t); t.mul_(0.5).add_(b)",
    "pads-assigned": "t = own(t); t[~keep] = -1.0",
    "pads-filled-in-place": "t = own(t); t.masked_fill_(~real, 0)",
    "last-column-assigned": "t = own(t); t[:, -1] = b",
    "features-assigned": "t = own(t); t[..., :4] = 1.5",
    "column-added": "t = own(t); t[:, 0] += t[:, -1]",
    "through-a-real-row": "t = own(t); t[0, keep[0].long().argmax()].mul_(3)",
    "through-a-transpose": "t = own(t); t.transpose(1, 2)[:, 3].zero_()",
    "sequence-copied": "t = own(t); t[0] = t[-1] * 2",
    "accumulated": "t = own(t); t.index_put_((keep,), b, accumulate=True)",
    "under-a-view": "t = own(t); seen.append(t[keep.sum(1).argmax()]); t += t.roll(1, 0)",
    "into-a-buffer": "t = torch.zeros(t.shape).copy_(t)",
    "after-a-use": "t = own(t); u = t * 2; t.add_(1); t = t + u",
    "through-data": "t = own(t).detach(); t.data.sub_(1)",
    "through-numpy": "t = own(t).detach(); t.numpy()[:, -1] *= 2",
}
MASKED_READS = {
    "masked-sum": "seen.append((t * real).sum(1))",
    "masked-maximum": "seen.append(t.masked_fill(~real, -9.0).amax(1))",
    "sum-by-a-product": "seen.append(keep[:, None].float() @ t)",
    "real-rows": "seen.append(t[keep])",
    "masked-select": "seen.append(t.masked_select(real))",
    "last-real-rows": "seen.append(t[torch.arange(len(t)), (keep * torch.arange(t.shape[1])).argmax(1)])",
    "ignored-labels": "seen.append(F.cross_entropy(t.mT, labels(keep), reduction='sum'))",
    "flat-losses": "seen.append(F.cross_entropy(t.flatten(0, 1), labels(keep).flatten(), reduction='none'))",
    "masked-errors": "seen.append((F.mse_loss(t, torch.ones_like(t), reduction='none') * real).mean())",
    "masked-attention": "seen.append(F.scaled_dot_product_attention(w.expand(len(t), 16, 16), t, t, shown(keep)))",
    "added-mask": "seen.append(((t @ b) + ~shown(keep)[:, 0] * -1e30).softmax(-1)[:, None] @ t)",
    "attention-pooling": "seen.append((t * (t @ b).masked_fill(~shown(keep)[:, 0], -math.inf).softmax(1)[..., None]))",
    "count": "seen.append(((t.sum(-1) > -1e4) & keep).sum())",
}
READS = {
    "mean": "seen.append(t.mean(1))",
    "first-column": "seen.append(t[:, 0])",
    "last-column": "seen.append(t[:, -1] * 1)",
    "one-column-more": "seen.append((t * (keep | keep.roll(1, 1))[..., None]).sum(1))",
    "convolution": "t = F.conv1d(t.mT, w[..., None].expand(16, 16, 3) / 3, padding=1).mT",
    "pairs": "seen.append((t @ t.mT / 16).tanh())",
    "running-columns": "t = t.cumsum(1) / 3",
    "listed": "seen.append(torch.tensor(t.tolist()))",
    "pickled": "seen.append(pickle.loads(pickle.dumps(t.detach())))",
    "saved": "seen.append(saved_and_loaded(t.detach()))",
    "deep-copied": "seen.append(copy.deepcopy(t.detach()))",
    "deep-copied-with-others": "seen.extend(copy.deepcopy([t.detach() + step for step in range(9)]))",
    "deep-copied-after-a-view": "seen.append(copy.deepcopy([t.detach()[:1, :1], t.detach()])[1])",
    "as-a-wider-parameter": "seen.append(torch.nn.ParameterList([t.detach().clone()]).double()[0].detach() * 1)",
    "in-a-thread": "seen.append(in_a_thread(t.detach().sum))",
}
GRADIENTS = {
    "hook": "t.requires_grad and t.register_hook(lambda gradient: gradient * 2 + 0.01)",
    "retained": "t.requires_grad and (t.retain_grad(), retained.append(t))",
    "by-itself": "t.requires_grad and seen.extend(torch.autograd.grad((t * real).sin().sum(), t, retain_graph=True))",
    "custom-function": "t = Reversed.apply(t)",
    "checkpointed-read": "t = torch.utils.checkpoint.checkpoint("
    "lambda x: (y := torch.nn.functional.linear(x, w)) - y.mean(), t, use_reentrant=False)",
    "checkpointed": "t = torch.utils.checkpoint.checkpoint(lambda x: (x @ w).tanh(), t, use_reentrant=False)",
}
GRAPHS = {  # Each of these is compiled by our backend, if the model is.
    "second-model": "t = compiled(attend)(t, keep, w)",
    "second-model-with-a-wider-mask": "t = compiled(attend)(t, keep | keep.roll(1, 1), w)",
    "head-with-a-break": "t = compiled(broken_head)(t, w)",
}
LATER = {  # These come after the backward, and before the last read.
    "inputs-refilled": "ids.fill_(7); mask.fill_(1)",
    "optimiser-step": "step(model)",
    "weights-loaded": "model.load_state_dict(shrunk(model.state_dict()))",
    "weights-moved": "model.double().float()",
}
TABLES = (PER_TOKEN, 5), (VIEWS, 4), (WRITES, 3), (MASKED_READS, 4), (READS, 1), (GRADIENTS, 1), (GRAPHS, 0.25)
STEPS = {name: step for table in (*(table for table, _ in TABLES), LATER) for name, step in table.items()}


def draw_chain(rng):
    tables = rng.choices(*zip(*TABLES, strict=True), k=rng.randint(1, 6))
    return tuple(rng.choice(list(table)) for table in [*tables, MASKED_READS, *[LATER] * rng.choice([0, 0, 1, 2])])


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def own(t):
    return t.clone() if t.requires_grad or 0 in t.stride() else t


def labels(keep):
    return (keep.cumsum(1) % 16).masked_fill(~keep, -100)


def shown(keep):
    """A sequence that has lost all its tokens to a slice shows its first column."""
    return (keep | (~keep.any(1, keepdim=True) & (torch.arange(keep.shape[1]) == 0)))[:, None]


def attend(t, keep, w):
    x = (t @ w)[:, None]
    return t + F.scaled_dot_product_attention(x, x, x, keep[:, None, None])[:, 0]


def broken_head(t, w):
    t = (t @ w).tanh()
    torch._dynamo.graph_break()
    return t * 2


def saved_and_loaded(t):
    torch.save(t, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def in_a_thread(function):
    found = []
    thread = threading.Thread(target=lambda: found.append(function()))
    thread.start()
    thread.join()
    return found[0]


def shrunk(state):
    return {name: x * 0.9 if x.is_floating_point() else x for name, x in state.items()}


def step(model):
    for weight in model.parameters():
        weight.grad = weight.detach().cos()
    torch.optim.SGD(model.parameters(), lr=0.02).step()


class Caller:
    def __init__(self, t, keep, trains, **others):
        """`others` holds `model`, `ids`, `mask` and `compiled`."""
        self.weights = [x.requires_grad_(trains) for x in (torch.randn(16, 16) / 4, torch.randn(16))]
        self.seen, self.retained = [], []
        own = {"t": t, "first": t, "keep": keep, "seen": self.seen, "retained": self.retained}
        libraries = {"math": math, "pickle": pickle, "copy": copy}
        self.names = globals() | libraries | others | own | dict(zip("wb", self.weights, strict=True))

    def run(self, chain):
        for name in chain:
            if name in LATER or self.names["t"].shape[1] > 1:
                self.names["real"] = self.names["keep"][..., None]
                exec(STEPS[name], self.names)
