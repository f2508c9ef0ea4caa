"""The tensor element types that the format stores."""

from __future__ import annotations

from typing import NamedTuple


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
