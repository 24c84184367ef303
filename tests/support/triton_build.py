"""Compiles the Triton kernel for real GPUs, with none present. It must run without TRITON_INTERPRET."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ragged_compile.kernels.attention.call import Config
from ragged_compile.kernels.attention.triton_backward import attention_backward
from ragged_compile.kernels.attention.triton_forward import attention
from ragged_compile.kernels.attention.triton_launch import backward_settings, settings

TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def build(architecture, type_name, head_dim, extras, part="forward"):
    """`part` may also be "queries" or "keys", the two launches of the backward."""
    sizes = 8, 2, head_dim, head_dim, 1.0, TYPES[type_name], torch.device("cpu")
    config = Config(*sizes, float(extras), extras, 0.1 * extras, trains_bias=extras)
    function = attention if part == "forward" else attention_backward
    constants = dict(
        settings(config, extras, extras) if part == "forward" else backward_settings(config, extras, part == "keys")
    )
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages")}
    kinds = dict.fromkeys(constants, "constexpr")
    kinds |= dict.fromkeys(("q", "k", "v", "out", "d_out", "d_q", "d_k", "d_v"), f"*{type_name}")
    kinds |= dict.fromkeys(("lse", "delta", "bias", "d_bias"), "*fp32")
    kinds |= dict.fromkeys(("scale", "softcap", "keep_scale"), "fp32") | dict.fromkeys(
        ("q_places", "k_places", "seed"), "*i64"
    )
    kinds |= dict.fromkeys(("lo_table", "hi_table", "offsets", "k_offsets", "key_index"), "*i32")
    signature = {name: kinds.get(name, "i32") for name in function.arg_names}
    aligned = {  # as the launcher would find them
        (index,): [["tt.divisibility", 16]]
        for index, (name, kind) in enumerate(signature.items())
        if kind.startswith("*")
        or (name.endswith("stride") and "bias" not in name and (head_dim % 16 == 0 or "head" not in name))
    }
    source = ASTSource(function, signature, constants, aligned)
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
