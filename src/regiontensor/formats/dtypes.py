"""The dtypes of the safetensors format."""

import torch

_FORMAT = {
    "BOOL": ("bool", 8),
    "F4": ("float4_e2m1fn_x2", 4),
    "F6_E2M3": ("float6_e2m3fn", 6),
    "F6_E3M2": ("float6_e3m2fn", 6),
    "U8": ("uint8", 8),
    "I8": ("int8", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "I16": ("int16", 16),
    "U16": ("uint16", 16),
    "F16": ("float16", 16),
    "BF16": ("bfloat16", 16),
    "I32": ("int32", 32),
    "U32": ("uint32", 32),
    "F32": ("float32", 32),
    "C64": ("complex64", 64),
    "F64": ("float64", 64),
    "I64": ("int64", 64),
    "U64": ("uint64", 64),
}

BITS: dict[str, int] = {name: bits for name, (_, bits) in _FORMAT.items()}
"""The width of one value as a file's shapes count them: F4 shapes count 4-bit values, where torch's count pairs."""

DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, attribute) for name, (attribute, _) in _FORMAT.items() if hasattr(torch, attribute)
}
"""Those that the installed torch has."""

NAMES: dict[torch.dtype, str] = {dtype: name for name, dtype in DTYPES.items()}
