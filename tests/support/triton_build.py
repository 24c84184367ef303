"""Compiles the Triton kernels for real GPUs, with none present. It must run without TRITON_INTERPRET."""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ragged_compile.kernels.attention.call import Config
from ragged_compile.kernels.attention.triton.backward import attention_backward
from ragged_compile.kernels.attention.triton.forward import attention
from ragged_compile.kernels.attention.triton.tiles import backward_constants, forward_constants, forward_tilings

TYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def config_of(type_name, head_dim, extras):
    sizes = 9, 3, head_dim, head_dim, 1.0, TYPES[type_name], torch.device("cpu")
    return Config(*sizes, float(extras), extras, 0.1 * extras, trains_bias=extras, tf32=type_name == "tf32")


def spilled_bytes(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def build(architecture, type_name, head_dim, extras, part=0):
    """`part` is a tiling of the forward, or "queries" or "keys", the two launches of the backward."""
    config, is_forward = config_of(type_name, head_dim, extras), isinstance(part, int)
    function = attention if is_forward else attention_backward
    if is_forward:
        constants = forward_constants(config, extras, forward_tilings(config)[part], extras, False) | {"UNIT": 8}
    else:
        constants = backward_constants(config, extras, part == "keys") | {"UNIT": 8}
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages")}
    kinds = dict.fromkeys(constants, "constexpr")
    kinds |= dict.fromkeys(("q", "k", "v", "out", "d_out", "d_q", "d_k", "d_v"), f"*{type_name.replace('tf', 'fp')}")
    kinds |= dict.fromkeys(("lse", "delta", "bias", "d_bias"), "*fp32")
    kinds |= dict.fromkeys(("scale", "softcap", "keep_scale"), "fp32")
    kinds |= dict.fromkeys(("q_places", "k_places", "seed"), "*i64")
    kinds |= dict.fromkeys(("lo_table", "hi_table", "offsets", "k_offsets", "key_index"), "*i32")
    signature = {name: kinds.get(name, "i32") for name in function.arg_names}
    aligned = {(at,): [["tt.divisibility", 16]] for at, kind in enumerate(signature.values()) if kind.startswith("*")}
    source = ASTSource(function, signature, constants, aligned)
    kernel = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)
    ptx = kernel.asm["ptx"]
    return {
        "shared": kernel.metadata.shared,
        "spilled": spilled_bytes(kernel),
        "wgmma": "wgmma" in ptx,
        "mma": "mma" in ptx,
        "tf32": "tf32" in ptx,
        "pipelined": "cp.async" in ptx,
    }


if __name__ == "__main__":
    print(json.dumps([build(*arguments) for arguments in json.loads(sys.argv[1])]))
