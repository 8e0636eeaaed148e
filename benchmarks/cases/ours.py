"""regiontensor, through each of its interfaces."""

import torch

from benchmarks import conversions
from benchmarks.cases.common import CORES, allocated_model, destinations, expert_names, output_of, shapes_of
from benchmarks.measure import timed, timed_process
from regiontensor import RegionTensor, load, load_into, open_checkpoint, save_checkpoint


def loading(convert):
    def run(path):
        with timed():
            return load(convert(open_checkpoint(path)))

    return run


def saving(convert, cap=None, sync=False):
    def run(path):
        with timed(cap):
            save_checkpoint(convert(open_checkpoint(path)), output_of(path), sync=sync)
        return output_of(path)

    return run


def filling(path):
    model = allocated_model(path)
    with timed():
        load_into(model, conversions.stack_experts(open_checkpoint(path)))
    return model.state_dict()


def through_dcp(own_reader):
    def run(path):
        import torch.distributed.checkpoint as dcp

        from regiontensor import RemapLoadPlanner, RemapStorageReader

        state = destinations(path)
        with timed():
            tensors, reader = open_checkpoint(path), RemapStorageReader()
            if not own_reader:  # another reader serves only leaves that have no file of their own
                tensors = {name: RegionTensor.leaf(name, each.shape, each.dtype) for name, each in tensors.items()}
                reader = dcp.HuggingFaceStorageReader(str(path), thread_count=CORES)
            dcp.load(state, storage_reader=reader, planner=RemapLoadPlanner(conversions.stack_experts(tensors)))
        return state

    return run


def pretrained(path):
    from transformers import Qwen3MoeForCausalLM

    from regiontensor.hf import from_pretrained

    with timed():
        return from_pretrained(Qwen3MoeForCausalLM, path).state_dict()


def command_line(path):
    function = f"{conversions.__file__}:stack_experts"
    timed_process("-m", "regiontensor", "convert", path, output_of(path), "--with", function, "--no-sync")
    return output_of(path)


def tracing(path):
    shapes = expert_names()
    with timed():
        leaves = {name: RegionTensor.leaf(name, shape, torch.bfloat16) for name, shape in shapes.items()}
        rank = conversions.rank_of_experts(leaves)
        for tensor in rank.values():
            assert tensor.blocks
    return shapes_of(rank)


def importing(path):
    timed_process("-c", "from regiontensor import load, open_checkpoint, save_checkpoint")
