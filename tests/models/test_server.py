"""The example server, from `ragged-compile build` on."""

import contextlib
import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import ragged_compile
from examples.server import NAME, Batcher, Server
from ragged_compile.cli.main import main
from tests.support.checks import traced_graphs
from tests.support.models import ENCODER, stock

pytestmark = pytest.mark.thorough


def test_a_built_program_serves_sentence_transformers(tmp_path):
    from sentence_transformers import SentenceTransformer

    tokenizer, program, texts = AutoTokenizer.from_pretrained(NAME), tmp_path / "program", ["a kite", "word " * 12]
    stock("bert", **ENCODER | {"num_hidden_layers": 1, "vocab_size": len(tokenizer)}).save_pretrained(tmp_path / "bert")
    tokenizer.save_pretrained(tmp_path / "bert")
    (eager := SentenceTransformer(str(tmp_path / "bert"))).save(folder := str(tmp_path / "embedder"))
    assert main(["build", folder, "--limit", "4", "-o", str(program)]) == 0
    with traced_graphs() as traced:
        model = ragged_compile.load(SentenceTransformer(folder), program, cache=False)
        got = model.encode(texts, convert_to_tensor=True)
    torch.testing.assert_close(got, eager.encode(texts, convert_to_tensor=True), rtol=1e-4, atol=1e-4)
    assert not traced and ragged_compile.stats(model).packed_calls == 1


def test_it_answers_from_a_built_program(tmp_path, capsys):
    tokenizer, program = AutoTokenizer.from_pretrained(NAME), tmp_path / "program"
    eager = stock("bert", **ENCODER | {"num_hidden_layers": 1, "vocab_size": len(tokenizer)})
    eager.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    assert main(["build", str(tmp_path), "--freeze", "--limit", "4", "-o", str(program)]) == 0
    assert "4 graphs" in capsys.readouterr().out

    def ask(body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.server_port)) as connection:
            connection.request("POST", "/", body)
            return json.load(connection.getresponse())

    texts = ["word " * count for count in range(1, 13)]
    with traced_graphs() as traced:
        model = ragged_compile.load(AutoModel.from_pretrained(tmp_path), program)
        with Server(model, tokenizer, port=0) as server, ThreadPoolExecutor(6) as pool:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            answers = [answer["embedding"] for answer in pool.map(ask, (json.dumps({"text": text}) for text in texts))]
            assert all(
                "send JSON" in ask(body)["error"] for body in ("", "[", "[1]", '{"text": 3}', r'{"text": "\ud800"}')
            )
            server.shutdown()
        server.batcher.embed_all(texts)
    torch.testing.assert_close(answers, Batcher(eager, tokenizer).embed_all(texts), atol=1e-5, rtol=0)
    assert not traced and ragged_compile.stats(model).packed_calls
