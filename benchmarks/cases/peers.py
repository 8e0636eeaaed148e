"""The other ways to do each job, each as well as its own documentation allows."""

import json
import mmap
import os
from contextlib import ExitStack

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from benchmarks import conversions
from benchmarks.cases.common import (
    CORES,
    allocated_model,
    destinations,
    expert_names,
    files_of,
    load_files,
    output_of,
    shapes_of,
    stored_shapes,
)
from benchmarks.measure import timed, timed_process


def touched(tensors):
    """A tensor that is still a mapping of its file has not been read. Touching each page is the least that reads it."""
    for tensor in tensors.values():
        if tensor.nbytes > mmap.PAGESIZE and not tensor.untyped_storage().resizable():
            tensor.view(-1).view(torch.uint8)[:: mmap.PAGESIZE].max()
    return tensors


def packed(tensors):
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def owned(tensors):
    return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}


def eager(convert, finish=lambda tensors: touched(packed(tensors)), **options):
    def run(path):
        with timed():
            return finish(convert(load_files(path, **options)))

    return run


def saving(convert, sync=False):
    def run(path):
        with timed():
            save_file(convert(load_files(path)), file := output_of(path) / "model.safetensors")
            if sync:
                os.fsync(os.open(file, os.O_RDONLY))
        return output_of(path)

    return run


def _experts_into(state, path, take):
    """Copy each stored tensor to its place. `take` says which part of its first dimension a result holds."""
    with ExitStack() as stack:
        for file in [stack.enter_context(safe_open(name, "pt")) for name in files_of(path)]:
            for name in file.offset_keys():
                prefix, found, rest = name.partition(".experts.")
                if not found:
                    stored = file.get_slice(name)
                    part = stored[take(stored.get_shape()[0])]
                    state[name] = state[name].copy_(part) if name in state else part.clone()
                    continue
                (expert, kind, _), own = rest.split("."), range(64)[take(64)]
                if int(expert) in own:
                    stored = file.get_tensor(name)
                    fused = f"{prefix}.experts.{'down' if kind == 'down_proj' else 'gate_up'}_proj"
                    if fused not in state:
                        rows = len(stored) * (1 if kind == "down_proj" else 2)
                        state[fused] = torch.empty(len(own), rows, stored.shape[1], dtype=stored.dtype)
                    first = len(stored) if kind == "up_proj" else 0
                    state[fused][int(expert) - own.start, first : first + len(stored)] = stored
    return state


def sliced_by_hand(take):
    def run(path):
        with timed():
            return _experts_into({}, path, take)

    return run


def filling_by_hand(path):
    state = allocated_model(path).state_dict()
    with timed():
        return _experts_into(state, path, slice)


def load_state_dict(path):
    model = allocated_model(path)
    with timed():
        model.load_state_dict(conversions.stack_experts(load_files(path)))
    return model.state_dict()


def pretrained(path):
    from transformers import Qwen3MoeForCausalLM

    with timed():
        return touched(Qwen3MoeForCausalLM.from_pretrained(path).state_dict())


def dcp_then_convert(threads=CORES):
    def run(path):
        import torch.distributed.checkpoint as dcp

        state = {name: torch.empty_like(tensor, device="cpu") for name, tensor in stored_shapes(path).items()}
        with timed():
            dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(path), thread_count=threads))
            return conversions.stack_experts(state)

    return run


def dcp_into_views(path):
    """Stock `dcp.load`, given a view of the fused tensors for each stored one."""
    import torch.distributed.checkpoint as dcp

    state = destinations(path)
    with timed():
        views = {name: tensor for name, tensor in state.items() if ".experts." not in name}
        for name in state.keys() - views.keys():
            prefix, _, fused = name.rpartition(".")
            kinds = fused.split("_")[:-1]
            for expert, matrix in enumerate(state[name]):
                views |= {
                    f"{prefix}.{expert}.{k}_proj.weight": part for k, part in zip(kinds, matrix.chunk(len(kinds)))
                }
        dcp.load(views, storage_reader=dcp.HuggingFaceStorageReader(str(path), thread_count=CORES))
    return state


def model_streamer(path):
    """It converts nothing, and its tensors are views of a buffer that it would reuse, so it has less to do."""
    from runai_model_streamer import SafetensorsStreamer

    with timed(), SafetensorsStreamer() as streamer:
        streamer.stream_files(files_of(path))
        dict(streamer.get_tensors())


def fast_safetensors(path):
    """It converts nothing."""
    from fastsafetensors import fastsafe_open

    with timed(), fastsafe_open(files_of(path), nogds=True) as opened:
        for name in opened.keys():  # noqa: SIM118
            opened.get_tensor(name)


def buffered(contender):
    """These two loaders bypass the page cache unless they are told not to."""

    def run(path):
        os.environ.update(RUNAI_STREAMER_FS_STRATEGY="sync_buffered", FASTSAFETENSORS_ODIRECT="0")
        return contender(path)

    return run


def dcp_to_torch_save(path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    with timed():
        dcp_to_torch_save(path, output_of(path) / "model.pth")
    return torch.load(output_of(path) / "model.pth")


def torch_load(mapped):
    def run(path):
        with timed():
            tensors = torch.load(path / "model.pth", mmap=mapped)
            return owned(tensors) if mapped else tensors

    return run


def ranges_by_hand(url):
    """One rank's rows, by fsspec's concurrent range requests."""
    import fsspec

    web = fsspec.filesystem("http")
    files = [
        f"{url}/{name}"
        for name in set(json.loads(web.cat(f"{url}/model.safetensors.index.json"))["weight_map"].values())
    ]
    wanted = {}
    for file, start in zip(files, web.cat_ranges(files, 0, 1 << 16)):
        base = 8 + int.from_bytes(start[:8], "little")
        for name, entry in json.loads(start[8:base]).items():
            if name != "__metadata__":
                (first, stop), (length, *others) = entry["data_offsets"], entry["shape"]
                own, pitch = conversions.share(length), (stop - first) // length
                wanted[name] = file, base + first + own.start * pitch, base + first + own.stop * pitch, others
    files, starts, stops, shapes = map(list, zip(*wanted.values()))
    return {
        name: torch.frombuffer(data, dtype=torch.bfloat16).view(-1, *shape)
        for name, data, shape in zip(wanted, web.cat_ranges(files, starts, stops), shapes)
    }


_SCRIPT = """
import glob, sys
from safetensors.torch import load_file, save_file
from benchmarks.conversions import stack_experts
files = glob.glob(sys.argv[1] + "/*.safetensors")
tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}
save_file(stack_experts(tensors), sys.argv[2] + "/model.safetensors")
"""


def script(path):
    timed_process("-c", _SCRIPT, path, output_of(path))
    return output_of(path)


def tracing(path):
    shapes = expert_names()
    torch.cat([torch.stack([torch.empty(1, device="meta")])] * 2)  # the first call imports for half a second
    with timed():
        tensors = {name: torch.empty(shape, dtype=torch.bfloat16, device="meta") for name, shape in shapes.items()}
        rank = conversions.rank_of_experts(tensors)
    return shapes_of(rank)


def importing(path):
    timed_process("-c", "import safetensors.torch")
