"""The table of cases: a job, its checkpoint and its contenders."""

from typing import NamedTuple

from benchmarks import conversions as convert
from benchmarks.cases import floors, ours, peers, web
from regiontensor import load, open_checkpoint

OURS, FLOOR, EAGER = "regiontensor", "floor", "load_file + eager"


class Case(NamedTuple):
    title: str
    checkpoint: str
    contenders: dict
    cold: bool = False
    """Whether the checkpoint is dropped from the page cache before each run."""


def loading(title, checkpoint, conversion, fraction=None, cold=False, others=None, **finish):
    """`load` of a conversion, against the same conversion on the real tensors."""
    contenders = {OURS: ours.loading(conversion), EAGER: peers.eager(conversion, **finish), **(others or {})}
    return Case(title, checkpoint, contenders | ({FLOOR: floors.reading(fraction, cold)} if fraction else {}), cold)


def saving(title, checkpoint, conversion):
    contenders = {OURS: ours.saving(conversion), "eager + save_file": peers.saving(conversion), FLOOR: floors.copying}
    return Case(title, checkpoint, contenders)


_LOADERS = {
    "transformers": peers.pretrained,
    "dcp.load + eager": peers.dcp_then_convert,
    "runai-model-streamer": peers.model_streamer,
    "fastsafetensors": peers.fast_safetensors,
}
_BY_HAND = {"get_slice by hand": peers.sliced_by_hand}
_RANK = {"conversion": convert.rank_of_experts, "fraction": 1 / 8, "others": _BY_HAND, "finish": peers.owned}
_DCP = {"dcp.load + eager": peers.dcp_then_convert, "dcp.load into views": peers.dcp_into_views}

CASES = {
    "whole": loading("Whole load, cached", "experts", convert.stack_experts, 1, others=_LOADERS),
    "whole-cold": loading("Whole load, from disk", "experts", convert.stack_experts, 1, True, _LOADERS),
    "rank": loading("One rank of 8, cached", "experts", **_RANK),
    "rank-cold": loading("One rank of 8, from disk", "experts", cold=True, **_RANK),
    "save": saving("File to file", "experts", convert.stack_experts),
    "fp8": loading("FP8 to bf16, 67 M elements", "fp8", convert.dequantise_fp8),
    "transpose": loading("Transpose, 132 MB", "matrix", convert.transpose, 1),
    "trace": Case("Trace 44,544 experts", "nothing", {OURS: ours.tracing, "meta tensors": peers.tracing}),
    "columns": loading("Column shard, 1 of 8", "dense", convert.columns, 1 / 8),
    "rotary": loading("Rotary permute", "dense", convert.rotary, 1 / 8),
    "interleave": loading("Elementwise interleave", "dense", convert.interleave, 1 / 2),
    "cast": loading("Cast to float16", "dense", convert.cast, 1),
    "mxfp4": loading("MXFP4 to bf16, 133 M elements", "mxfp4", convert.dequantise_mxfp4),
    "lora": loading("LoRA merge", "adapted", convert.merge_adapter, 1),
    "gather": loading("150,000 permuted rows", "embedding", convert.permute_rows, 1),
    "load-into": Case(
        "load_into an allocated model",
        "experts",
        {OURS: ours.filling, "load_state_dict": peers.load_state_dict, "copy_ by hand": peers.filling_by_hand},
    ),
    "dcp-own-reader": Case("dcp.load, our reader", "experts", {OURS: ours.through_dcp(True), **_DCP}),
    "dcp-torch-reader": Case("dcp.load, torch's reader", "experts", {OURS: ours.through_dcp(False), **_DCP}),
    "pretrained": Case("hf.from_pretrained", "experts", {OURS: ours.pretrained, "transformers": peers.pretrained}),
    "command": Case("convert, whole process", "experts", {OURS: ours.command_line, "eager script": peers.script}),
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
            "torch.load, mapped + clone": peers.torch_load(True),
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
    "huge": loading("One 4 GB tensor", "huge", convert.unchanged, 1, finish=peers.owned),
    "tiny": loading("100,000 tiny tensors", "tiny", convert.unchanged, finish=peers.owned),
    "tiny-save": saving("100,000 tiny tensors, file to file", "tiny", convert.unchanged),
    "small": loading("A 1 MB checkpoint", "small", convert.stack_experts),
    "import": Case("Import, whole process", "nothing", {OURS: ours.importing, "safetensors.torch": peers.importing}),
    "mapped": loading("Dense model, left mapped and untouched", "dense", convert.unchanged, finish=convert.unchanged),
    "capped-tenth": Case("Stack and cast 0.27 GB, capped at 640 MB", "experts_tenth", {OURS: ours.capped}),
    "capped": Case("Stack and cast 2.7 GB, capped at 640 MB", "experts", {OURS: ours.capped}),
    "tiny-tenth": Case("10,000 tiny tensors, file to file", "tiny_tenth", {OURS: ours.saving(convert.unchanged)}),
}
