"""Loads that end on a GPU, and saves that start there. Peers convert on the GPU, which is their fastest way."""

from contextlib import contextmanager

import torch
from safetensors.torch import save_file

from benchmarks.cases.common import files_of, load_files, output_of
from benchmarks.cases.peers import packed
from benchmarks.measure import stored_bytes, timed
from regiontensor import load, open_checkpoint, save_checkpoint

DEVICE = "cuda:0"


@contextmanager
def _timed():
    """A process pays once for its context and for loading each kernel, so neither counts."""
    tensor = torch.ones(256, 256, device=DEVICE)
    for dtype in torch.float8_e4m3fn, torch.uint8, torch.int16, torch.float16, torch.bfloat16, torch.float32:
        torch.cat([tensor.to(dtype).T.contiguous()] * 2).float().mul(tensor[:1]).to(dtype)
    torch.cuda.synchronize()
    with timed():
        yield
        torch.cuda.synchronize()


def ours(convert):
    def run(path):
        with _timed():
            return load(convert(open_checkpoint(path)), device=DEVICE)

    return run


def safetensors(convert, **options):
    def run(path):
        with _timed():
            return packed(convert(load_files(path, device=DEVICE, **options)))

    return run


def fast_safetensors(convert):
    def run(path):
        from fastsafetensors import SafeTensorsFileLoader, SingleGroup

        with _timed():
            loader = SafeTensorsFileLoader(SingleGroup(), DEVICE, nogds=True)
            loader.add_filenames({0: files_of(path)})
            buffers = loader.copy_files_to_device()
            tensors = packed(convert({name: buffers.get_tensor(name) for name in loader.get_keys()}))
        return {name: tensor.cpu() for name, tensor in tensors.items()}  # they may be views of the loader's memory

    return run


def model_streamer(convert):
    def run(path):
        from runai_model_streamer import SafetensorsStreamer

        with _timed(), SafetensorsStreamer() as streamer:
            streamer.stream_files(files_of(path))
            return packed(convert({name: tensor.to(DEVICE) for name, tensor in streamer.get_tensors()}))

    return run


def bus(fraction=1.0):
    """As many bytes from pinned memory into new memory of the GPU. No file is read."""

    def run(path):
        pinned = torch.ones(int(stored_bytes(path) * fraction), dtype=torch.uint8).pin_memory()
        with _timed():
            pinned.to(DEVICE, non_blocking=True)

    return run


def our_save(convert):
    def run(path):
        tensors = convert(load_files(path, device=DEVICE))
        with _timed():
            save_checkpoint(tensors, output_of(path), sync=False)
        return output_of(path)

    return run


def safetensors_save(convert):
    def run(path):
        tensors = convert(load_files(path, device=DEVICE))
        with _timed():
            save_file(tensors, output_of(path) / "model.safetensors")
        return output_of(path)

    return run
