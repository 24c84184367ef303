"""A Llama in the CPU engines that people generate with. Each takes prompts as lists of ids, and gives greedy tokens."""

import atexit
import json
import shutil
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

Prompts = list[list[int]]
Generator = Callable[[Prompts, int], Prompts]
MOST_PROMPTS, MOST_TOKENS = 16, 256


def c_translate2(model: Any, tokenizer: Any, precision: str, folder: Path) -> Generator:
    import ctranslate2

    if not (path := folder / "ctranslate2").exists():
        ctranslate2.converters.TransformersConverter(model.name_or_path).convert(str(path), quantization="float32")
    compute = {"fp32": "float32", "int8": "int8"}[precision]
    engine = ctranslate2.Generator(str(path), compute_type=compute, intra_threads=torch.get_num_threads())

    def generate(prompts: Prompts, count: int) -> Prompts:
        settings = {"min_length": count, "max_length": count, "include_prompt_in_result": False}
        results = engine.generate_batch(list(map(tokenizer.convert_ids_to_tokens, prompts)), **settings)
        return [result.sequences_ids[0] for result in results]

    return generate


def _write_gguf(model: Any, tokenizer: Any, path: Path) -> None:
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_eos_token_id(tokenizer.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates adjacent features, not a head's two halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, (".weight",)), weight.detach().numpy())
    for write in writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close:
        write()


def llama_cpp(model: Any, tokenizer: Any, precision: str, folder: Path) -> Generator | None:
    """Starts llama.cpp's own server on this machine, if that is installed."""
    if not shutil.which("llama-server"):
        return None
    quiet: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    if not (path := folder / "fp32.gguf").exists():
        _write_gguf(model, tokenizer, path)
    if precision == "int8":
        subprocess.run(["llama-quantize", path, path := folder / "int8.gguf", "Q8_0"], check=True, **quiet)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    sizes = "-t", torch.get_num_threads(), "-np", MOST_PROMPTS, "-c", MOST_PROMPTS * MOST_TOKENS, "--port", port
    server = subprocess.Popen(["llama-server", "-m", path, "--cache-ram", "0", *map(str, sizes)], **quiet)
    atexit.register(server.kill)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def generate(prompts: Prompts, count: int) -> Prompts:
        asked = {"prompt": prompts, "n_predict": count, "ignore_eos": True, "return_tokens": True}
        asked |= {"cache_prompt": False, "samplers": ["top_k"], "top_k": 1}
        with opener.open(f"http://127.0.0.1:{port}/completion", json.dumps(asked).encode()) as reply:
            results = json.load(reply)
        return [each["tokens"] for each in (results if isinstance(results, list) else [results])]

    while server.poll() is None:
        try:
            generate([[1]], 1)
            return generate
        except OSError:
            time.sleep(0.2)
    raise RuntimeError("llama-server ended before it answered")


def generate_batch(model: Any, tokenizer: Any, precision: str, folder: Path) -> Generator | None:
    """transformers' own continuous batching, which we time in fp32 alone."""
    import copy

    import transformers

    own = copy.deepcopy(model) if precision == "fp32" else None
    paging = transformers.ContinuousBatchingConfig(num_blocks=32, block_size=MOST_TOKENS, max_batch_tokens=1024)

    def generate(prompts: Prompts, count: int) -> Prompts:
        config = transformers.GenerationConfig(max_new_tokens=count, do_sample=False, eos_token_id=-1)
        results = own.generate_batch(prompts, config, continuous_batching_config=paging, progress_bar=False)
        return [result.generated_tokens for result in results.values()]

    return generate if own else None


GENERATORS = {"llama.cpp": llama_cpp, "CTranslate2": c_translate2, "generate_batch": generate_batch}
