"""A small engine of one's own: prefill chunks and decodes share each step, over a paged cache and a recurrent state."""

import collections
import dataclasses
import itertools

import torch
import torch.nn.functional as F
from torch import nn

import ragged_compile

HEADS, SIZE, WORDS = 2, 16, 50
PAGE, PAGES_EACH, SLOTS, STEP_TOKENS = 4, 8, 3, 8


@dataclasses.dataclass
class Request:
    tokens: list[int]
    length: int  # at which it ends
    done: int = 0  # of the tokens, how many the model has seen
    slot: int = -1
    pages: list[int] = dataclasses.field(default_factory=list)


class Hybrid(nn.Module):
    """One Gated DeltaNet layer and one of attention, with random weights."""

    def __init__(self):
        super().__init__()
        width = HEADS * SIZE
        self.embed, self.head = nn.Embedding(WORDS, width), nn.Linear(width, WORDS)
        self.recurrent, self.gates = nn.Linear(width, 3 * width), nn.Linear(width, 2 * HEADS)
        self.attention = nn.Linear(width, 3 * width)

    def forward(self, tokens, engine, rows):
        x = self.embed(tokens)
        decay, beta = self.gates(x).chunk(2, 1)
        q, k, v = self.recurrent(x).view(-1, 3, HEADS, SIZE).unbind(1)
        x = x + engine.recurrence.run(q, k, v, -F.softplus(decay), beta.sigmoid(), engine.states).flatten(1)
        q, k, v = self.attention(x).view(-1, 3, HEADS, SIZE).unbind(1)
        engine.cache.flatten(1, 2)[:, rows] = torch.stack([k, v])
        return self.head(x + 4 * engine.attention.run(q, *engine.cache).flatten(1))


class Engine:
    def __init__(self, model):
        self.model, self.free_pages, self.free_slots = model, list(range(SLOTS * PAGES_EACH)), list(range(SLOTS))
        self.attention = ragged_compile.AttentionState(HEADS, SIZE, causal=True)
        self.recurrence = ragged_compile.RecurrentState(num_slots=SLOTS)
        self.cache = torch.empty(2, len(self.free_pages), PAGE, HEADS, SIZE)
        self.states = torch.zeros(SLOTS, HEADS, SIZE, SIZE)

    def step(self, running):
        """Decodes come first, and prompts fill what is left of the step."""
        chunks, room = [], STEP_TOKENS
        for request in sorted(running, key=lambda request: (len(request.tokens) - request.done, not request.done)):
            if count := min(room, len(request.tokens) - request.done):
                chunks.append((request, range(request.done, request.done + count)))
                room -= count
        for request, span in chunks:
            while len(request.pages) * PAGE < span.stop:
                request.pages.append(self.free_pages.pop())
        offsets, lengths = (
            [0, *itertools.accumulate(len(span) for _, span in chunks)],
            [span.stop for _, span in chunks],
        )
        table = [request.pages + [-1] * (PAGES_EACH - len(request.pages)) for request, _ in chunks]
        self.attention.plan(offsets, kv_lens=lengths, page_table=table)
        self.recurrence.plan(offsets, [request.slot for request, _ in chunks], lengths)
        tokens = [request.tokens[at] for request, span in chunks for at in span]
        rows = [request.pages[at // PAGE] * PAGE + at % PAGE for request, span in chunks for at in span]
        best = self.model(torch.tensor(tokens), self, rows).argmax(1).tolist()
        for (request, span), end in zip(chunks, offsets[1:], strict=True):
            request.done = span.stop
            if request.done == len(request.tokens):
                request.tokens.append(best[end - 1])

    def generate(self, prompts, new_tokens):
        requests = [Request(list(prompt), len(prompt) + new_tokens) for prompt in prompts]
        waiting, running = collections.deque(requests), []
        while waiting or running:
            while waiting and self.free_slots:
                running.append(waiting.popleft())
                running[-1].slot = self.free_slots.pop()
            self.step(running)
            for request in [request for request in running if len(request.tokens) == request.length]:
                running.remove(request)
                self.free_slots.append(request.slot)
                self.free_pages += request.pages
        return [request.tokens for request in requests]


@torch.no_grad()
def main():
    torch.manual_seed(0)
    model, prompts = Hybrid(), [torch.randint(WORDS, (length,)).tolist() for length in (19, 1, 7, 3, 12, 2)]
    together = Engine(model).generate(prompts, new_tokens=6)
    alone = [Engine(model).generate([prompt], new_tokens=6)[0] for prompt in prompts]
    print(f"{len(together)} requests on {SLOTS} slots; the same tokens as each alone: {together == alone}")


if __name__ == "__main__":
    main()
