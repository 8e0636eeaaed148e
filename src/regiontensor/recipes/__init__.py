"""Ready conversions. Each is ordinary torch code from a dict of tensors to a new one, and changes `config` to match."""

from regiontensor.recipes.attention import fuse_qkv
from regiontensor.recipes.dequantizing import dequantize
from regiontensor.recipes.experts import stack_experts
from regiontensor.recipes.lora import merge_lora
from regiontensor.recipes.merging import merge_models
from regiontensor.recipes.quantizing import quantize_fp8, quantize_mxfp4
from regiontensor.recipes.ranks import merge_ranks
from regiontensor.recipes.vocabulary import pad_vocabulary

__all__ = [
    "dequantize",
    "fuse_qkv",
    "merge_lora",
    "merge_models",
    "merge_ranks",
    "pad_vocabulary",
    "quantize_fp8",
    "quantize_mxfp4",
    "stack_experts",
]
