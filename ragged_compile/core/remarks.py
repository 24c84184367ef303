"""The records that say why something ran padded or on a slower path, and the package's warnings and errors."""

import dataclasses
import enum


class FallbackWarning(UserWarning):
    """A call ran correctly, but padded or on a slower path."""


class NotPackedError(RuntimeError):
    """Under `strict=True`, work that could be skipped would have run padded."""


class LateReadError(RuntimeError):
    """Something read an output's padding positions when they could no longer be computed."""


class UnavailableError(RuntimeError):
    """An option names a kernel or a compiler that can't serve the call, or this torch lacks what is needed."""


class Reason(enum.Enum):
    """A kind of fallback, with its remedy.

    `code` is its stable key in `stats().fallbacks`. A `quiet` reason is to be expected, so it never warns.
    """

    def __init__(self, code: str, remedy: str, quiet: bool = False) -> None:
        self.code, self.remedy, self.quiet = code, remedy, quiet

    NO_ATTENTION = "no-attention", "Use F.scaled_dot_product_attention, or matmul, softmax, matmul."
    NO_PADDING_MASK = "no-padding-mask", "Pass the batch's attention mask.", True
    ONE_COLUMN = "one-column", "None needed.", True
    ALL_ROWS_NEEDED = "all-rows-needed", "Mask the pad rows before reading them.", True
    SHARED_SCALE = "shared-scale", "Quantise activations for each token (PerRow), or only the weights."
    GRADIENTS = "gradients", "Move that step out of the compiled function, or use torch.no_grad()."
    BYPASSED = "bypassed", "Call the model or its backbone, or compile the module or function that you do call."
    DATA_PARALLEL = "data-parallel", "Use DistributedDataParallel."
    PAD_ROWS_READ = "pad-rows-read", "Mask them first, or pass pad_rows='zero' if zeros would do there."
    FINISHED_KEPT = "finished-kept", "If nothing reads their results, pad_rows='zero' may drop them.", True
    NOTHING_TO_SKIP = "nothing-to-skip", "None needed: the batch has no padding, or the model reads all of it.", True
    NOTHING_TO_GAIN = (
        "nothing-to-gain",
        "Leave out ragged_compile.compile for this model, or pass a padded batch's mask.",
    )
    TRANSFORMED = "transformed", "None needed: calls outside it still pack."
    TRACED = "traced", "None needed: a tracer records the plain model.", True
    MISMATCH = "mismatch", "Please report this. verify tells more."
    HIDDEN_ROW = "hidden-row", "Use a boolean mask, or don't read rows that see no key."
    LARGE_SCORES = "large-scores", "Mask with -inf or with a boolean mask, if the keys are meant to stay hidden."
    UNSUPPORTED_ATTENTION = "unsupported-attention", "Use [batch, heads, tokens, size] inputs."
    UNSUPPORTED_GRAPH = "unsupported-graph", "Move that operation out of the compiled function."
    NO_RULE = "no-rule", "Keep the batch and token axes apart from the feature axes."
    RECOMPILE_LIMIT = "recompile-limit", "Run with TORCH_LOGS=recompiles to see what keeps changing."
    COMPILING = "compiling", "None needed: later calls of this kind will pack.", True
    NOT_SAVED = "not-saved", "Call warmup with this kind of call, and save again if you load a program."
    STALE_PROGRAM = "stale-program", "Save the program again."
    CACHE_REFUSED = "cache-refused", "Make it yours alone, with chmod go-w, or pass cache= another folder."
    INTERNAL_ERROR = "internal-error", "Please report this; strict=True shows the traceback."
    EAGER_PIECES = "eager-pieces", "Install a C++ compiler (Triton on CUDA), or pass compiler='eager'."
    NO_CPP_KERNELS = "no-cpp-kernels", "Name a working GCC or clang in CXX."
    FEATURE_OFF = "feature-off", "Install one of those versions, or a newer ragged_compile."
    NO_KERNEL = "no-kernel", "On an NVIDIA GPU from sm_80 on, install Triton. Elsewhere, none is known."
    KERNEL_FAILED = "kernel-failed", "Please report this, with the device and library versions."
    NO_CUDA_GRAPH = "no-cuda-graph", "Pass cudagraphs='off' to stop asking for one."
    TOO_SMALL = "too-small", "None needed: counting this batch's tokens would take longer than its padding.", True
    CAPTURED = "captured", "Call the model outside your capture: it replays graphs of its own."
    ALREADY_PACKED = "already-packed", "None needed.", True
    OVERSIZE_BATCH = "oversize-batch", "Raise token_buckets or max_segments to capture it.", True


@dataclasses.dataclass(frozen=True)
class Remark:
    """One fallback: its kind, what happened, and the line of the model's source if that is known."""

    reason: Reason
    detail: str
    source: str = ""

    def __str__(self) -> str:
        where = f" at {self.source}" if self.source else ""
        return f"[{self.reason.code}] {self.detail}{where}. {self.reason.remedy}"


class Refusal(Exception):
    """Work can't be packed. The nearest caller that can carry on padded catches this, and reports its remark."""

    def __init__(self, reason: Reason, detail: str, source: str = "") -> None:
        self.remark = Remark(reason, detail, source)
        super().__init__(str(self.remark))


def first_line(error: BaseException) -> str:
    """Returns an error's type and the first line of its message, which is enough to name the cause."""
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:300]}"
