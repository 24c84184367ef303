"""Compiles the Triton kernel for real GPUs, with none present. It must run without TRITON_INTERPRET."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ragged_compile.kernels.job import Config
from ragged_compile.kernels.triton_attention import attention
from ragged_compile.kernels.triton_launch import settings

TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def build(architecture, type_name, head_dim, extras):
    config = Config(8, 2, head_dim, head_dim, 1.0, TYPES[type_name], torch.device("cpu"), float(extras), extras)
    constants = dict(settings(config, indexed=extras, with_lse=extras))
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages")}
    signature = dict.fromkeys(attention.arg_names, "i32") | dict.fromkeys(constants, "constexpr")
    signature |= dict.fromkeys(("q", "k", "v", "out"), f"*{type_name}") | {"lse": "*fp32", "scale": "fp32"}
    signature |= {"softcap": "fp32", "bias": "*fp32", "q_places": "*i64", "k_places": "*i64"}
    signature |= dict.fromkeys(("lo_table", "hi_table", "offsets", "key_index"), "*i32")
    aligned = {  # as the launcher would find them
        (index,): [["tt.divisibility", 16]]
        for index, (name, kind) in enumerate(signature.items())
        if kind.startswith("*")
        or (name.endswith("stride") and "bias" not in name and (head_dim % 16 == 0 or "head" not in name))
    }
    source = ASTSource(attention, signature, constants, aligned)
    kernel = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)
    ptx = kernel.asm["ptx"]
    return {
        "shared": kernel.metadata.shared,
        "wgmma": "wgmma" in ptx,
        "mma": "mma" in ptx,
        "tf32": "tf32" in ptx,
        "pipelined": "cp.async" in ptx,
    }


if __name__ == "__main__":
    print(json.dumps([build(*arguments) for arguments in json.loads(sys.argv[1])]))
