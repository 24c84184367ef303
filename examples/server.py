"""An embedding server that starts from a saved program, and batches the requests that are waiting.

ragged-compile build sentence-transformers/all-MiniLM-L6-v2 --freeze -o minilm.ragged
python -m examples.server minilm.ragged
curl localhost:8000 -d '{"text": "A text to embed."}'
"""

import argparse
import json
import queue
import threading
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import AutoModel, AutoTokenizer

import ragged_compile

NAME = "sentence-transformers/all-MiniLM-L6-v2"
MOST_TEXTS, MOST_TOKENS, MOST_BYTES = 32, 256, 1 << 20


class Batcher:
    """A batch is whatever came while the last one ran. Padding costs nothing, so it needn't wait for like lengths."""

    def __init__(self, model, tokenizer):
        self._model, self._tokenizer, self._waiting = model, tokenizer, queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def embed(self, text):
        self._waiting.put((text, answer := Future()))
        return answer.result()

    @torch.no_grad()  # each thread has its own gradient mode
    def embed_all(self, texts):
        batch = self._tokenizer(texts, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="pt")
        hidden = self._model(**batch).last_hidden_state
        return torch.nn.functional.normalize((hidden * batch["attention_mask"][..., None]).sum(1)).tolist()

    def _serve(self):
        while True:
            requests = [self._waiting.get()]
            while len(requests) < MOST_TEXTS and not self._waiting.empty():
                requests.append(self._waiting.get())
            texts, answers = zip(*requests, strict=True)
            try:
                for answer, embedding in zip(answers, self.embed_all(list(texts)), strict=True):
                    answer.set_result(embedding)
            except Exception as error:
                for answer in answers:
                    answer.set_exception(error)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        try:
            if not 0 < (size := int(self.headers.get("Content-Length", 0))) <= MOST_BYTES:
                raise ValueError(f"the body must have 1 to {MOST_BYTES} bytes")
            text = json.loads(self.rfile.read(size))["text"]
            text.encode()  # one bad text mustn't fail its whole batch
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            return self._answer(400, {"error": f'send JSON such as {{"text": "..."}} ({error})'})
        self._answer(200, {"embedding": self.server.batcher.embed(text)})

    def _answer(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *details):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, model, tokenizer, port):
        super().__init__(("127.0.0.1", port), Handler)
        self.batcher = Batcher(model, tokenizer)
        for count in (1, 2):  # so that no request waits for its graph to be taken up
            self.batcher.embed_all(["Ready."] * count)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", nargs="?", help="a saved program; without one, the plain model runs")
    parser.add_argument("--port", type=int, default=8000)
    flags = parser.parse_args(argv)
    model = AutoModel.from_pretrained(NAME)
    if flags.program:
        ragged_compile.load(model, flags.program)
    server = Server(model, AutoTokenizer.from_pretrained(NAME), flags.port)
    print(f"listening on port {server.server_port}", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main()
