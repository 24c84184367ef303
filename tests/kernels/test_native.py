"""The C++ kernels that run a piece, against the ops that it was translated from."""

import math
import platform
import shutil
import struct
import subprocess

import pytest
import torch
import torch.nn.functional as F

from ragged_compile.kernels.attention.call import AttentionCall
from ragged_compile.kernels.attention.cpp import CppKernel
from ragged_compile.kernels.attention.plan import Plan
from ragged_compile.kernels.cpu.dispatch import PIECES
from ragged_compile.kernels.cpu.instructions import Opcode
from ragged_compile.ops.attention_plan import plan_lengths
from tests.support import native
from tests.support.native import call_of, program_of

aten, BF16 = torch.ops.aten, torch.bfloat16
CPP_KERNELS = PIECES.kernels[:2]


def layer(x, up, bias, down, gain):
    hidden = F.layer_norm(F.linear(F.gelu(F.linear(x, up, bias)), down) + x, gain.shape, gain, gain)
    return hidden, F.linear(hidden, up)


def layer_inputs(width, dtype=torch.float32):
    sizes = (width + 37, width), (width + 37,), (width, width + 37), (width,)
    return lambda rows: [
        torch.randn(1, rows, width).to(dtype),
        *((torch.randn(s) / s[-1] ** 0.5).to(dtype) for s in sizes),
    ]


def bytes_of(*sizes):
    """Half are at the limits, where a byte product would saturate."""
    return (torch.randn(sizes) * 190).clamp(-128, 127).to(torch.int8)


def quantized(x, weight, scales, bias):
    scale = x.abs().amax(-1, True).clamp(min=1e-7) / 127.5
    words = aten.to.dtype((x * scale.reciprocal()).round().clamp(-128, 127), torch.int8)
    return (aten.to.dtype(torch._int_mm(words, weight.permute(1, 0)), torch.float32) * scale * scales + bias,)


def integers(x, weight):
    return (aten.to.dtype(torch._int_mm(x, weight.permute(1, 0)), torch.float32),)


def rotary(x, weight, cos):
    heads = F.linear(x, weight).reshape(1, -1, 3, 10).permute(0, 2, 1, 3)
    heads = F.rms_norm(heads, [10], None, 1e-6)
    turned = torch.cat([-aten.slice(heads, 3, 5, 10), aten.slice(heads, 3, 0, 5)], -1)
    return heads * cos.unsqueeze(1) + turned, aten.slice(heads, 1, 1, 3), heads.permute(0, 2, 3, 1).reshape(1, -1, 30)


def saved_in_bf16(inputs):
    """Such weights are packed in half the bytes, and give the same sums."""
    return lambda rows: [x.to(BF16).to(x.dtype) if at else x for at, x in enumerate(inputs(rows))]


PRODUCTS = {
    "fp32, saved in bf16": (layer, saved_in_bf16(layer_inputs(70)), 1e-5),
    "autocast, saved in bf16": (
        lambda x, w: (F.linear(aten.to.dtype(x, BF16), aten.to.dtype(w, BF16)) + x,),
        saved_in_bf16(lambda rows: [torch.randn(rows, 36), torch.randn(36, 36) / 6]),
        1e-2,
    ),
    "fp32": (layer, layer_inputs(70), 1e-5),
    "fp32, in whole vectors": (layer, layer_inputs(64), 1e-5),
    "bf16": (layer, layer_inputs(70, BF16), 4e-2),
    "bf16, of odd width": (layer, layer_inputs(33, BF16), 4e-2),
    "one input": (lambda x, w: (F.linear(x, w),), lambda rows: [torch.randn(rows, 1), torch.randn(3, 1)], 1e-6),
    "transposed": (
        lambda x, w, b: (torch.addmm(b, x, w),),
        lambda rows: [torch.randn(rows, 21), torch.randn(21, 83), torch.randn(166)[::2]],
        1e-5,
    ),
    "autocast": (
        lambda x, w: (F.linear(aten.to.dtype(x, BF16), aten.to.dtype(w, BF16)) + x,),
        lambda rows: [torch.randn(rows, 36), torch.randn(36, 36) / 6],
        1e-2,
    ),
    "int8 weights": (
        lambda x, w: (torch.mm(x, aten.to.dtype(w.permute(1, 0), torch.float32)) / 1000,),
        lambda rows: [torch.randn(rows, 45), bytes_of(19, 45)],
        1e-5,
    ),
    "integers": (integers, lambda rows: [bytes_of(rows, 200), bytes_of(70, 200)], 0),
    "integers, of odd width": (integers, lambda rows: [bytes_of(rows, 67), bytes_of(67, 5).t()], 0),
    "quantised": (
        quantized,
        lambda rows: [torch.randn(rows, 90), bytes_of(41, 90), torch.rand(41) / 999, torch.randn(41)],
        1e-6,
    ),
    "rotary": (rotary, lambda rows: [torch.randn(1, rows, 9), torch.randn(30, 9), torch.randn(1, rows, 10)], 1e-5),
}


@pytest.fixture(
    scope="module",
    params=[
        "this processor",
        *(
            pytest.param(name, marks=pytest.mark.thorough if "vnni" in name or name == "clang" else pytest.mark.slow)
            for name in native.BUILDS
        ),
    ],
)
def processor(request, tmp_path_factory):
    if request.param == "this processor":
        yield
    elif platform.machine() != "x86_64":
        pytest.skip("needs x86")
    elif not shutil.which(native.BUILDS[request.param][0]):
        pytest.skip("needs that compiler")
    else:
        with native.built_with(*native.BUILDS[request.param], tmp_path_factory.mktemp("build")):
            yield


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def assert_runs(function, inputs, tolerance, row_counts):
    program = program_of(function, inputs)
    for rows in row_counts:
        tensors = inputs(rows)
        expected = function(*tensors)
        for kernel in CPP_KERNELS:
            for frozen in (False, True):
                actual = tuple(kernel.run(call_of(program, rows, tensors, frozen)))
                torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


@pytest.mark.parametrize("name", PRODUCTS)
def test_products(processor, name):
    assert_runs(*PRODUCTS[name], row_counts=(1, 2, 3, 4, 16, 17, 32, 40, 103))


def test_more_rows_than_a_block_on_several_threads(three_threads):
    assert_runs(*PRODUCTS["fp32"], row_counts=(2, 1000))
    assert_runs(*PRODUCTS["quantised"], row_counts=(500,))


def test_a_row_that_isnt_finite_is_quantised_as_torch_does_it(processor):
    def inputs(rows):
        x, *weights = PRODUCTS["quantised"][1](rows)
        x[0, 3], x[-1, 50] = math.nan, math.inf
        return [x, *weights]

    assert_runs(quantized, inputs, 1e-6, row_counts=(2, 17))


def test_a_norm_of_one_feature():
    def function(x, gain, bias, weight):
        return (F.linear(F.layer_norm(x.reshape(-1, 6, 1), (1,), gain, bias).reshape(-1, 6) + x, weight),)

    inputs = lambda rows: [torch.randn(sizes) for sizes in ((rows, 6), (1,), (1,), (4, 6))]  # noqa: E731
    assert_runs(function, inputs, 1e-3, row_counts=(1, 17))


def test_the_steps_around_an_integer_product_are_fused():
    code = program_of(*PRODUCTS["quantised"][:2]).code
    count, size = struct.unpack_from("q", code)[0], 8 * (4 + 5 * 6)
    ops = [Opcode(struct.unpack_from("q", code, 32 + at * size)[0]) for at in range(count)]
    assert ops[-3:] == [Opcode.QUANTIZE, Opcode.PRODUCT, Opcode.RESCALE]


@pytest.mark.parametrize(
    "dtype, head_dim, value_dim", [(BF16, 32, 32), (BF16, 7, 20), (BF16, 64, 9), (torch.float32, 20, 33)]
)
@pytest.mark.parametrize("causal", [False, True])
def test_attention(processor, dtype, head_dim, value_dim, causal):
    lengths = [1, 131, 18]
    q, k, v = (torch.randn(150, *sizes).to(dtype) for sizes in ((4, head_dim), (2, head_dim), (2, value_dim)))
    out = q.new_empty(150, 4, value_dim)
    CppKernel().run(AttentionCall.of(q, k, v, Plan.of(*plan_lengths(lengths, causal, 150)), 0.2, out, None))
    for *operands, actual in zip(*(x.float().transpose(0, 1).split(lengths, 1) for x in (q, k, v, out)), strict=True):
        expected = F.scaled_dot_product_attention(*operands, is_causal=causal, scale=0.2, enable_gqa=True)
        torch.testing.assert_close(actual, expected, atol=1e-2 if dtype == BF16 else 1e-5, rtol=1e-2 * (dtype == BF16))


SPELLINGS = {
    **{op.__name__: op for op in (torch.tanh, torch.sigmoid, torch.erf, torch.relu, torch.abs, torch.neg, torch.round)},
    **{op.__name__: op for op in (torch.sqrt, torch.rsqrt, torch.reciprocal, torch.square, F.silu, F.gelu)},
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "cube": lambda x: x**3,
    "from one": lambda x: 1 - x,
    "clamp": lambda x: x.clamp(-1, 2.5) + x.clamp_max(0) * x.clamp_min(1),
    "larger": lambda x: torch.maximum(x, x * 0.5 + 1) - torch.minimum(x.amax(-1, True), x / 3),
    "smallest": lambda x: x.reshape(-1, 3, 15).amin(-1),
    "mean": lambda x: x.reshape(-1, 5, 3, 3).mean((-1, -2), True) + x.reshape(-1, 5, 9, 1).sum(-1).unsqueeze(-1),
    "bare norm": lambda x: F.layer_norm(x.reshape(-1, 5, 9), (5, 9)),
    "through bf16": lambda x: aten.to.dtype(aten.to.dtype(x, BF16) * 3, torch.float32),
    "through int8": lambda x: aten.to.dtype(x.clamp(-99, 99), torch.int8) * x,
    "every other": lambda x: aten.slice(x, 1, 0, 45, 2) * x.select(1, 3).unsqueeze(1),
    "spread": lambda x: torch.cat([x.unsqueeze(1).expand(-1, 2, -1), x.unsqueeze(1)], 1).permute(0, 2, 1) + 1,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_as_close_as_torchs_own(name):
    def function(x, weight):
        return SPELLINGS[name](x), F.linear(x, weight)

    program = program_of(function, lambda rows: [torch.randn(rows, 45), torch.randn(2, 45)])
    odd = torch.randn(7, 45)
    odd[:, 20] = torch.tensor([math.nan, math.inf, -math.inf, 0, 2.5, 1e-20, -1e4])
    x = torch.cat([torch.linspace(-12, 12, 45 * 99).view(-1, 45), torch.randn(20, 45) / 100, odd])
    x = x[x.isfinite().all(1) | x.isnan().any(1)] if "gelu" in name else x  # at infinity, torch's own kernels differ
    actual = CPP_KERNELS[0].run(call_of(program, len(x), [x, torch.randn(2, 45)]))[0]
    tolerance = 1e-3 if "norm" in name else 2e-6
    torch.testing.assert_close(actual, SPELLINGS[name](x), atol=tolerance, rtol=2e-6, equal_nan=True)


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x, w: torch.add(x, x, alpha=2),
        lambda x, w: torch.div(x, 3, rounding_mode="floor"),
        lambda x, w: x**1.5,
        lambda x, w: x.sum(0, True) + x,
        lambda x, w: x.reshape(-1, 2, 3).sum(1),
        lambda x, w: x.reshape(-1, 3),
        lambda x, w: F.linear(x, w * 2),
        lambda x, w: torch.addmm(x, x, w, beta=2),
        lambda x, w: aten.to.dtype(x, torch.float16),
    ],
)
def test_what_the_instructions_cant_say_is_refused(spelling):
    inputs = lambda rows: [torch.randn(rows, 6), torch.randn(6, 6)]  # noqa: E731
    assert program_of(lambda x, w: (x + 1, F.linear(x, w)), inputs)
    assert program_of(lambda x, w: (spelling(x, w), F.linear(x, w)), inputs) is None


@pytest.mark.slow
@pytest.mark.parametrize("command", ["g++", "clang++"])
@pytest.mark.parametrize("march", ["skylake-avx512", "cooperlake", "alderlake", "sapphirerapids"])
def test_it_builds_for_other_x86(command, march, tmp_path):
    if not shutil.which(command):
        pytest.skip("needs that compiler")
    done = subprocess.run([*native.compile_command(command, [f"-march={march}"]), "-shared", "-o", tmp_path / "built"])
    assert done.returncode == 0


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")), reason="needs an ARM toolchain"
)
@pytest.mark.parametrize(
    "command, flags",
    [
        # This is what GCC makes of -march=native on a core that it doesn't know, such as Apple's.
        pytest.param("aarch64-linux-gnu-g++", ["-march=armv8-a+dotprod"], marks=pytest.mark.thorough),
        pytest.param("aarch64-linux-gnu-g++", ["-march=armv8-a"], marks=pytest.mark.slow),
        pytest.param("aarch64-linux-gnu-g++", ["-march=armv8.2-a+dotprod"], marks=pytest.mark.slow),
        pytest.param("clang++", ["--target=aarch64-linux-gnu", "-march=armv8.2-a+dotprod"], marks=pytest.mark.slow),
    ],
)
def test_it_runs_on_arm(command, flags, tmp_path):
    if not shutil.which(command):
        pytest.skip("needs that compiler")
    command = native.compile_command(command, [*flags, "-static"])
    subprocess.run([*command, native.HERE / "run_piece.cpp", "-o", tmp_path / "run"], check=True, capture_output=True)
    for name in ("fp32", "bf16", "integers", "quantised"):
        function, inputs, tolerance = PRODUCTS[name]
        program = program_of(function, inputs)
        for rows, by_rows in (2, 0), (9, 0), (50, 1):
            tensors = inputs(rows)
            expected = function(*tensors)
            blobs = [program.code, *(x.flatten().view(torch.uint8).numpy().tobytes() for x in tensors)]
            blobs += [bytes(x.nbytes) for x in expected]
            given = b"".join(struct.pack("q", len(blob)) + blob for blob in blobs)
            done = subprocess.run(
                ["qemu-aarch64", tmp_path / "run", str(rows), str(by_rows)],
                input=given,
                capture_output=True,
                check=True,
            )
            actual = torch.frombuffer(bytearray(done.stdout[-expected[-1].nbytes :]), dtype=expected[-1].dtype)
            torch.testing.assert_close(actual, expected[-1].flatten(), atol=tolerance, rtol=tolerance)


def test_only_weights_that_lose_nothing_are_halved():
    program, sizes = program_of(layer, layer_inputs(64)), []
    for last_bit in 0, 1:
        tensors = saved_in_bf16(layer_inputs(64))(3)
        tensors[3].view(torch.int32)[-1, -1] |= last_bit
        sizes.append(len(call_of(program, 3, tensors, frozen=True).packed))
    assert 0.49 < sizes[0] / sizes[1] < 0.52
