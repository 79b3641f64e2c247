"""Layouts that compiled code and the Python runtime share. Exported libraries bake them in.

Each enum numbers the int64 words of a record. Words may be appended, never moved.
"""

from __future__ import annotations

from enum import IntEnum, auto

MAX_ARGUMENTS = 32
MAX_DIMENSIONS = 64
MESSAGE_BYTES = 320

# DLPack's type code, and the bits of one element.
DLPACK_TYPES = {
    "int8": (0, 8),
    "int32": (0, 32),
    "int64": (0, 64),
    "uint8": (1, 8),
    "float16": (2, 16),
    "float32": (2, 32),
    "bfloat16": (4, 16),
}

# tvm-ffi's type indices.
ANY_NONE, ANY_INT, ANY_BOOL, ANY_FLOAT, ANY_DLTENSOR, ANY_TENSOR = 0, 1, 2, 3, 7, 70
# In the result slot, with a buffer's address: put a refusal there instead of raising it.
ANY_MESSAGE_BUFFER = -0x7EC0

# A refusal is "Kind: message". Besides TypeError and ValueError, Python can mend these two.
NEEDS_COPY = "LayoutError"
MAY_OVERLAP = "OverlapError"

NUMPY_TYPE_SLOTS = 1024
# Of the header of packed weights: 1 if threads may share a sum, whose bits then depend on them.
ANY_ORDER_WORD = 3


class _Words(IntEnum):
    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[int]) -> int:
        return count


class Host(_Words):
    """What the process lends to a library: threads, CPython's functions, and array types."""

    THREADS = auto()  # a fixed count, or 0 to follow OpenMP
    THREAD_LIMIT = auto()
    GOMP_PARALLEL = auto()
    OMP_THREAD_NUM = auto()
    OMP_NUM_THREADS = auto()
    OMP_MAX_THREADS = auto()
    NONE = auto()
    INCREF = auto()
    AS_DOUBLE = auto()
    AS_INDEX = auto()
    ERROR_OCCURRED = auto()
    ERROR_CLEAR = auto()
    STRING = auto()
    VECTORCALL = auto()
    RELEASE_GIL = auto()
    TAKE_GIL = auto()
    OBJECT_HEADER = auto()  # bytes; an object's type is the header's last word
    NUMPY_ARRAY = auto()
    NUMPY_TYPES = auto()  # int32[NUMPY_TYPE_SLOTS]: a DLDataType for each type number
    TORCH_TENSOR = auto()
    TORCH_PARAMETER = auto()
    TORCH_EXPORT = auto()
    TORCH = auto()  # a `layouts.Torch` record, or 0. The three words above then stay 0
    RUNTIME = auto()  # the `Runtime` that all libraries share: that of the first to attach
    CORES = auto()  # a larger team than this takes turns, so it must not spin


OPENMP_FUNCTIONS = {
    Host.GOMP_PARALLEL: "GOMP_parallel",
    Host.OMP_THREAD_NUM: "omp_get_thread_num",
    Host.OMP_NUM_THREADS: "omp_get_num_threads",
    Host.OMP_MAX_THREADS: "omp_get_max_threads",
}


def dlpack_word(dtype: str) -> int:
    """A DLDataType of one lane, as an integer."""
    code, bits = DLPACK_TYPES[dtype]
    return code | bits << 8 | 1 << 16


class Runtime(_Words):
    """What a kernel asks of its library. Each of these functions takes the record first."""

    ANNOUNCE = auto()  # (tasks, Launch): describes the launch that follows
    LAUNCH = auto()  # (body, closure), as TVM's parallel loops have them
    TAKE_SCRATCH = auto()  # (bytes, where to put the address)
    RETURN_SCRATCH = auto()  # (): the last that this thread took
    UNWIND = auto()  # (where to put the bytes that could not be had), after a kernel has failed
    THREADS = auto()  # (where to put the count)
    RUN_PROGRAM = auto()  # (Replay)


class Launch(_Words):
    STAGE = auto()
    STAGE_WITH_SCRATCH = auto()
    TEAM = auto()  # the body runs once, and leads a team that stands by for its stages


class Replay(_Words):
    """Kernel calls to make in turn, on one team."""

    STEPS = auto()  # the address of the first `Invocation`
    NEXT = auto()  # the step to start from; afterwards, the one that was refused
    STOP = auto()
    MESSAGE = auto()  # the address of MESSAGE_BYTES for a refusal


class Invocation(_Words):
    FUNCTION = auto()
    HANDLE = auto()
    VALUES = auto()  # tvm-ffi arguments, the last of which is set to the count of threads
    COUNT = auto()
    FETCH = auto()  # memory that a later step will share out and read
    FETCH_BYTES = auto()


class Binding(_Words):
    """One callable kernel. A `Kind` for each parameter follows these words."""

    FUNCTION = auto()
    HANDLE = auto()
    RECOVER = auto()  # a Python callable for refused calls, or 0 to return the refusal
    COUNT = auto()


class Kind(_Words):
    READ = auto()
    WRITTEN = auto()
    FLOAT = auto()
    INT = auto()


class DnnlPlan(_Words):
    """One oneDNN matmul, ready to execute on one thread's stream."""

    M = auto()
    N = auto()
    K = auto()
    PRIMITIVE = auto()
    STREAM = auto()
    ARGUMENT_COUNT = auto()
    ARGUMENTS = auto()
    SOURCE = auto()  # memory objects, which the kernel points at its own buffers
    RESULT = auto()
    SCRATCHPAD = auto()
    SCRATCHPAD_BYTES = auto()
    SET_DATA = auto()  # dnnl_memory_set_data_handle
    EXECUTE = auto()  # dnnl_primitive_execute
    FIRST_ROW = auto()  # of the call's rows, where these M start


class PlanHeader(_Words):
    """An attention plan is int32: these words, then a `PlanRequest` for each request.

    Its length is checked exactly, so more words would need a new PLAN_VERSION.
    """

    VERSION = auto()
    REQUESTS = auto()
    QUERY_HEADS = auto()
    KV_HEADS = auto()
    HEAD_DIM = auto()


class PlanRequest(_Words):
    QUERIES = auto()
    KEYS = auto()
    ITEM_ROWS = auto()  # a work item takes this many (query, head) rows of one KV head,
    SPLITS = auto()  # and one of this many ranges of keys


PLAN_VERSION = 0x7EC00001
