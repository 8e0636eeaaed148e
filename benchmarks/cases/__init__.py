"""The table of cases: a job, its checkpoint and its contenders."""

from functools import partial
from typing import NamedTuple

from benchmarks import conversions as convert
from benchmarks import quantisers
from benchmarks.cases import floors, gpu, ours, peers, tools, web
from regiontensor import load, open_checkpoint

OURS, FLOOR, EAGER = "regiontensor", "floor", "load_file + eager"
HUGE = ", huge pages"
"""A contender whose name ends in this runs with torch's allocator asking for huge pages, as ours does."""

_UNCONVERTED = {
    "runai-model-streamer, no conversion": peers.model_streamer,
    "fastsafetensors, no conversion": peers.fast_safetensors,
}
UNCHECKED = {FLOOR, *_UNCONVERTED}


class Case(NamedTuple):
    title: str
    checkpoint: str
    contenders: dict
    cold: bool = False
    """Whether the checkpoint is dropped from the page cache before each run."""

    gpu: bool = False


def loading(title, checkpoint, conversion, fraction=None, cold=False, others=None, eager=EAGER, **options):
    """`load` of a conversion, against the same conversion on the real tensors.

    The floor needs the size of the results as a `fraction` of the checkpoint's.
    """
    contenders = {OURS: ours.loading(conversion), eager: peers.eager(conversion, **options), **(others or {})}
    return Case(title, checkpoint, contenders | ({FLOOR: floors.reading(fraction, cold)} if fraction else {}), cold)


def saving(title, checkpoint, conversion, cap=None, huge_pages=False, sync=False):
    """Either all contenders sync, or none does."""
    names = ["eager + save_file", f"eager + save_file{HUGE}"][: 1 + huge_pages]
    contenders = {OURS: ours.saving(conversion, cap, sync), **dict.fromkeys(names, peers.saving(conversion, sync))}
    return Case(title, checkpoint, contenders | {FLOOR: partial(floors.copying, sync=sync)})


def both_ways(name, contender):
    return dict.fromkeys([name, name + HUGE], contender)


def copied(title, checkpoint, fraction=None, huge_pages=False):
    """Tensors that own their memory, with no conversion."""
    eager, others = "load_file + clone", {"load_file, pread": peers.eager(convert.unchanged, backend="pread")}
    others |= {eager + HUGE: peers.eager(convert.unchanged, peers.owned)} if huge_pages else {}
    return loading(title, checkpoint, convert.unchanged, fraction, others=others, eager=eager, finish=peers.owned)


def tuned(title, checkpoint, conversion, fraction, by_hand=None):
    """`loading`, against eager with huge pages too, and against a version that is written for speed."""
    others = both_ways("by hand", peers.eager(by_hand)) if by_hand else {}
    return loading(title, checkpoint, conversion, fraction, others={f"eager{HUGE}": peers.eager(conversion), **others})


def quantising(checkpoint, kind):
    """A case for each quantiser."""
    return {
        f"{name}-{kind}": tuned(f"Quantise to {title}, {kind} tensors", checkpoint, quantisers.each(quantise), None)
        for name, title, quantise in [
            ("to-fp8-tensor", "FP8 by tensor", quantisers.fp8_by_tensor),
            ("to-fp8-row", "FP8 by row", quantisers.fp8_by_row),
            ("to-fp8-block", "FP8 by block", quantisers.fp8_by_block),
            ("to-int4", "int4 by group", quantisers.int4_by_group),
            ("to-mxfp4", "MXFP4", quantisers.mxfp4),
            ("to-nvfp4", "NVFP4", quantisers.nvfp4),
        ]
    }


def against_ptq(title, scheme):
    return Case(title, "llama", {OURS: tools.quantising(scheme), **both_ways("llm-compressor", tools.ptq(scheme))})


def to_gpu(title, checkpoint, conversion, fraction=1.0):
    contenders = {
        OURS: gpu.ours(conversion),
        "load_file + eager": gpu.safetensors(conversion),
        "load_file, pread + eager": gpu.safetensors(conversion, backend="pread"),
        "fastsafetensors + eager": peers.buffered(gpu.fast_safetensors(conversion)),
        "runai-model-streamer + eager": peers.buffered(gpu.model_streamer(conversion)),
    }
    return Case(f"To a GPU: {title}", checkpoint, contenders | {FLOOR: gpu.bus(fraction)}, gpu=True)


_LOADERS = {
    "transformers": peers.pretrained,
    **_UNCONVERTED,
    **both_ways("empty + copy_ by hand", peers.sliced_by_hand(slice)),
}
_CACHED = {"dcp.load + eager": peers.dcp_then_convert(), **_LOADERS}
_CACHED |= {name: peers.buffered(contender) for name, contender in _UNCONVERTED.items()}
_COLD = {
    "load_file, pread + eager": peers.eager(convert.stack_experts, backend="pread"),
    "dcp.load + eager": peers.dcp_then_convert(16),
    **_LOADERS,
}
_BY_HAND = both_ways("get_slice by hand", peers.sliced_by_hand(convert.share))
_RANK = {"conversion": convert.rank_of_experts, "fraction": 1 / 8, "others": _BY_HAND, "finish": peers.owned}
_CAP = 640_000_000
_DCP = {"dcp.load + eager": peers.dcp_then_convert(), "dcp.load into views": peers.dcp_into_views}

CASES = {
    "whole": loading("Whole load, cached", "experts", convert.stack_experts, 1, others=_CACHED),
    "whole-cold": loading("Whole load, from disk", "experts", convert.stack_experts, 1, True, _COLD),
    "rank": loading("One rank of 8, cached", "experts", **_RANK),
    "rank-cold": loading("One rank of 8, from disk", "experts", cold=True, **_RANK),
    "save": saving("File to file", "experts", convert.stack_experts, huge_pages=True),
    "save-synced": saving("File to file, synced", "experts", convert.stack_experts, huge_pages=True, sync=True),
    "fp8": tuned("FP8 to bf16, 67 M elements", "fp8", convert.dequantise_fp8, 2, convert.dequantise_fp8_by_rows),
    "transpose": tuned("Transpose, 132 MB", "matrix", convert.transpose, 1),
    "trace": Case("Trace 44,544 experts", "nothing", {OURS: ours.tracing, "meta tensors": peers.tracing}),
    "columns": tuned("Column shard, 1 of 8", "dense", convert.columns, 1 / 8),
    "rotary": tuned("Rotary permute", "dense", convert.rotary, 1 / 8),
    "interleave": tuned("Elementwise interleave", "dense", convert.interleave, 1 / 2),
    "cast": tuned("Cast to float16", "dense", convert.cast, 1),
    "mxfp4": tuned("MXFP4 to bf16, 133 M elements", "mxfp4", convert.dequantise_mxfp4, 64 / 17, convert.mxfp4_by_rows),
    "lora": tuned("LoRA merge", "adapted", convert.merge_adapter, 1),
    **quantising("ragged", "large"),
    **quantising("slim", "small"),
    "gather": tuned("150,000 permuted rows", "embedding", convert.permute_rows, 1),
    "load-into": Case(
        "load_into an allocated model",
        "experts",
        {OURS: ours.filling, "load_state_dict": peers.load_state_dict, "copy_ by hand": peers.filling_by_hand},
    ),
    "dcp-own-reader": Case("dcp.load, our reader", "experts", {OURS: ours.through_dcp(True), **_DCP}),
    "dcp-torch-reader": Case("dcp.load, torch's reader", "experts", {OURS: ours.through_dcp(False), **_DCP}),
    "pretrained": Case(
        "hf.from_pretrained", "experts", {OURS: ours.pretrained, **both_ways("transformers", peers.pretrained)}
    ),
    "command": Case(
        "convert, whole process", "experts", {OURS: ours.command_line, **both_ways("eager script", peers.script)}
    ),
    "dcp-source": Case(
        "DCP directory to one file",
        "distributed",
        {OURS: ours.saving(convert.unchanged), "dcp_to_torch_save": peers.dcp_to_torch_save, FLOOR: floors.copying},
    ),
    "pth-source": Case(
        ".pth file",
        "pickled",
        {
            OURS: ours.loading(convert.unchanged),
            "torch.load": peers.torch_load(False),
            **both_ways("torch.load, mapped + clone", peers.torch_load(True)),
            FLOOR: floors.reading(),
        },
    ),
    "http": Case(
        "One rank of 8 over HTTP, 20 ms",
        "dense",
        {
            OURS: web.served(lambda url: load(convert.rows(open_checkpoint(url)))),
            "fsspec ranges by hand": web.served(peers.ranges_by_hand),
        },
    ),
    "huge": copied("One 4 GB tensor", "huge", 1, huge_pages=True),
    "tiny": copied("100,000 tiny tensors", "tiny"),
    "tiny-save": saving("100,000 tiny tensors, file to file", "tiny", convert.unchanged),
    "small": loading("A 1 MB checkpoint", "small", convert.stack_experts),
    "import": Case("Import, whole process", "nothing", {OURS: ours.importing, "safetensors.torch": peers.importing}),
    "mapped": loading("Dense model, left mapped and untouched", "dense", convert.unchanged, finish=convert.unchanged),
    "capped-tenth": saving("Stack and cast 0.27 GB, capped", "experts_tenth", convert.stack_and_cast, _CAP),
    "capped": saving("Stack and cast 2.7 GB, capped", "experts", convert.stack_and_cast, _CAP),
    "tiny-tenth": saving("10,000 tiny tensors, file to file", "tiny_tenth", convert.unchanged),
    "ptq-block": against_ptq("Quantise to FP8 by block", "FP8_BLOCK"),
    "ptq-row": against_ptq("Quantise to FP8 by row", "FP8_DYNAMIC"),
    "ptq-mxfp4": against_ptq("Quantise to MXFP4", "MXFP4A16"),
    "merge": Case("Average of three models", "llamas", {OURS: tools.merging, **both_ways("mergekit", tools.mergekit)}),
    "gpu-whole": to_gpu("whole load", "experts", convert.stack_experts),
    "gpu-rank": to_gpu("one rank of 8", "experts", convert.rank_of_experts, 1 / 8),
    "gpu-cast": to_gpu("cast to float16", "dense", convert.cast),
    "gpu-fp8": to_gpu("FP8 to bf16", "fp8", convert.dequantise_fp8),
    "gpu-transpose": to_gpu("transpose", "matrix", convert.transpose),
    "gpu-tiny": to_gpu("10,000 tiny tensors", "tiny_tenth", convert.unchanged),
    "gpu-save": Case(
        "From a GPU to a file",
        "experts",
        {OURS: gpu.our_save(convert.stack_experts), "save_file": gpu.safetensors_save(convert.stack_experts)}
        | {FLOOR: floors.copying},
        gpu=True,
    ),
}
