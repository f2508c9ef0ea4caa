"""What a manifest holds, and the checks that make one from an untrusted store safe to load."""

from __future__ import annotations

import functools
import importlib.metadata
import itertools
import math
import platform
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from pydantic import Field, TypeAdapter, ValidationError

from stepsafe.storage.backends.files import is_inside, is_temporary
from stepsafe.storage.errors import CorruptCheckpoint
from stepsafe.storage.format.retention import Retention
from stepsafe.storage.format.sealed import seal

FULL_FILE = 16 << 20
"""The tensor bytes that fill a data file."""
# The header comes on top, so that tensors whose sizes are powers of two fill a file exactly.
LARGEST_FILE = FULL_FILE + (64 << 10)
MOST_DIMENSIONS = 64
# Strides may leave gaps, but a tensor may not ask for more memory than this many times its elements.
SPARSEST_LAYOUT = 16

# The views that stepsafe itself puts in a job's folder.
VIEW_FILES = ("latest.json", "metrics.jsonl", "gallery.html")
VIEW_FOLDERS = ("outputs", "samples", "tensorboard")
# In bytes of UTF-8. Disks allow 255 for a name. S3 allows 1,024 for a key, which includes the job's own path.
_LONGEST_NAME = 255
_LONGEST_PATH = 768

Count = Annotated[int, Field(ge=0, lt=1 << 62, strict=True)]
Dimensions = Annotated[tuple[Count, ...], Field(max_length=MOST_DIMENSIONS)]
FileName = Annotated[str, Field(pattern=r"^[0-9]+-[0-9]+[0-9a-z-]*\.[a-z]+$", max_length=100)]

_LIBRARIES = ("torch", "numpy", "diffusers", "transformers", "jax")


class Dtype(NamedTuple):
    itemsize: int
    # None where safetensors has no such type. The file then holds the tensor's bytes, as U8.
    in_safetensors: str | None


DTYPES = {
    "bool": Dtype(1, "BOOL"),
    **{f"int{bits}": Dtype(bits // 8, f"I{bits}") for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": Dtype(bits // 8, f"U{bits}") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": Dtype(bits // 8, f"F{bits}") for bits in (16, 32, 64)},
    "bfloat16": Dtype(2, "BF16"),
    "complex32": Dtype(4, None),
    "complex64": Dtype(8, "C64"),
    "complex128": Dtype(16, None),
    "float8_e4m3fn": Dtype(1, "F8_E4M3"),
    "float8_e4m3fnuz": Dtype(1, "F8_E4M3FNUZ"),
    "float8_e5m2": Dtype(1, "F8_E5M2"),
    "float8_e5m2fnuz": Dtype(1, "F8_E5M2FNUZ"),
    "float8_e8m0fnu": Dtype(1, None),
    "float4_e2m1fn_x2": Dtype(1, None),
}


class DataFile(NamedTuple):
    size: Annotated[int, Field(ge=0, le=LARGEST_FILE)]
    xxh3: str


class Piece(NamedTuple):
    """The bytes of a tensor that lie in one data file, in row-major order."""

    file: str
    offset: Count
    size: Count
    xxh3: str


@dataclass(frozen=True)
class StoredTensor:
    """Either its own `pieces`, or a window into the memory of the tensor numbered `base`."""

    name: str
    dtype: str
    shape: Dimensions
    pieces: tuple[Piece, ...] = ()
    stride: Dimensions | None = None
    base: Count | None = None
    offset: Count = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def extent(self) -> int:
        """The bytes from its first element to the end of its last."""
        return self.size if self.stride is None else span(self.shape, self.stride) * DTYPES[self.dtype].itemsize


class Attachment(NamedTuple):
    """The bytes of a view, kept as the tensor with this number."""

    tensor: Count
    xxh3: str


@dataclass(frozen=True)
class Contents:
    """A state once its data files are written."""

    tree: Any
    tensors: list[StoredTensor]
    files: dict[FileName, DataFile]
    attachments: dict[str, Attachment] = field(default_factory=dict)


@dataclass(frozen=True)
class Manifest:
    step: Count
    position: str
    parent: str | None
    created: str
    metrics: dict[str, float]
    metadata: dict[str, Any]
    environment: dict[str, Any]
    retention: Retention
    log: FileName | None
    contents: Contents

    @property
    def views(self) -> dict[str, str]:
        """The hash of each view that this checkpoint published, by its path in the job."""
        return {path: attachment.xxh3 for path, attachment in self.contents.attachments.items()}

    def to_bytes(self) -> bytes:
        tensors = [
            {key: value for key, value in vars(tensor).items() if value is not None} for tensor in self.contents.tensors
        ]
        contents = {**vars(self.contents), "tensors": tensors}
        return seal({**vars(self), "retention": self.retention.to_json(), "contents": contents})

    @staticmethod
    def from_json(fields: dict[str, Any], where: str) -> Manifest:
        try:
            manifest = _adapter().validate_python(fields)
            _check(manifest.contents)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            raise CorruptCheckpoint(f"{where} is malformed at {'.'.join(map(str, first['loc']))[:200]}") from None
        except ValueError as error:
            raise CorruptCheckpoint(f"{where} is malformed: {str(error)[:200]}") from None
        return manifest


def span(shape: Sequence[int], stride: Sequence[int]) -> int:
    """How many elements of memory a strided tensor reaches over."""
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def overlaps_itself(shape: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether two elements may lie at the same address, as after `expand` or `unfold`."""
    reached = 1
    for step, size in sorted(zip(stride, shape, strict=True)):
        if size > 1 and step < reached:
            return 0 not in shape
        reached += (size - 1) * step
    return False


def is_view_path(path: str) -> bool:
    """Whether a new checkpoint may publish a file there: every store can hold it, and it blocks none of the job's."""
    if not isinstance(path, str) or not is_outside_state(path) or any("\ud800" <= each <= "\udfff" for each in path):
        return False
    names = path.encode().split(b"/")
    if len(path.encode()) > _LONGEST_PATH or max(map(len, names)) > _LONGEST_NAME or is_temporary(path):
        return False
    first, slash, _ = path.partition("/")
    return first not in (("job.json", *VIEW_FILES) if slash else VIEW_FOLDERS)


def is_outside_state(path: str) -> bool:
    """Whether a path is in the job's folder, but is neither its identity nor its state. A stored view must be so."""
    return is_inside(path) and path != "job.json" and not path.startswith("state-")


@functools.cache
def _adapter() -> TypeAdapter[Manifest]:
    return TypeAdapter(Manifest)


def _check(contents: Contents) -> None:
    for tensor in contents.tensors:
        if tensor.dtype not in DTYPES or math.prod(size or 1 for size in tensor.shape) >= 1 << 58:
            raise ValueError(f"{tensor.name} has an impossible dtype or shape")
        if tensor.stride is not None and len(tensor.stride) != len(tensor.shape):
            raise ValueError(f"{tensor.name} has strides that do not fit its shape")
    for tensor in contents.tensors:
        if tensor.base is None:
            _check_pieces(tensor, contents.files)
        else:
            _check_window(tensor, tensor.base, contents.tensors)
    # Overlapping pieces would let a small file fill any amount of memory.
    pieces = sorted(piece for tensor in contents.tensors for piece in tensor.pieces)
    if any(a.file == b.file and a.offset + a.size > b.offset for a, b in itertools.pairwise(pieces)):
        raise ValueError("two pieces overlap")
    for path, attachment in contents.attachments.items():
        if not is_outside_state(path) or attachment.tensor >= len(contents.tensors):
            raise ValueError(f"{path!r} cannot be a view")


def _check_pieces(tensor: StoredTensor, files: dict[str, DataFile]) -> None:
    itemsize = DTYPES[tensor.dtype].itemsize
    if sum(piece.size for piece in tensor.pieces) != tensor.size:
        raise ValueError(f"the pieces of {tensor.name} do not add up to its shape")
    for piece in tensor.pieces:
        inside = piece.file in files and 0 < piece.size <= files[piece.file].size - piece.offset
        if not inside or piece.size % itemsize or piece.offset % itemsize:
            raise ValueError(f"a piece of {tensor.name} does not fit its file")
    if tensor.stride is not None and (
        overlaps_itself(tensor.shape, tensor.stride) or tensor.extent > SPARSEST_LAYOUT * tensor.size
    ):
        raise ValueError(f"{tensor.name} has impossible strides")


def _check_window(tensor: StoredTensor, base: int, tensors: list[StoredTensor]) -> None:
    if base >= len(tensors) or tensors[base].base is not None or tensor.stride is None or tensor.pieces:
        raise ValueError(f"{tensor.name} is an alias of no stored tensor")
    if tensor.offset % DTYPES[tensor.dtype].itemsize or tensor.offset + tensor.extent > tensors[base].extent:
        raise ValueError(f"{tensor.name} reaches outside the tensor that it is an alias of")


def describe_environment() -> dict[str, Any]:
    """It imports nothing and starts no device: only what the process already uses is described."""
    found: dict[str, Any] = {"stepsafe": _own_version(), "python": platform.python_version()}
    found["machine"] = platform.machine()
    found.update(
        {name: str(getattr(sys.modules[name], "__version__", "")) for name in _LIBRARIES if name in sys.modules}
    )
    if torch := sys.modules.get("torch"):
        found["cpu"] = torch.backends.cpu.get_cpu_capability()
        found["threads"] = torch.get_num_threads()
        found |= kernel_switches()
        if torch.cuda.is_initialized():
            found["gpu"] = torch.cuda.get_device_name()
    return found


def kernel_switches() -> dict[str, Any]:
    """torch's settings that choose kernels for the whole process, and so decide low bits."""
    torch = sys.modules["torch"]
    backends = torch.backends
    return {
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "cudnn.benchmark": backends.cudnn.benchmark,
        "cudnn.deterministic": backends.cudnn.deterministic,
        # set_float32_matmul_precision and allow_tf32 set these. Their own getters raise once these were set directly.
        "CUDA matmul precision": _precision(backends.cuda.matmul),
        "CUDA convolution precision": _precision(backends.cudnn.conv),
        "CPU matmul precision": _precision(backends.mkldnn.matmul),
    }


def _precision(backend: Any) -> str:
    return "ieee" if backend.fp32_precision == "none" else str(backend.fp32_precision)


@functools.cache
def _own_version() -> str:
    try:
        return importlib.metadata.version("stepsafe")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"
