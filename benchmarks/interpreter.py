"""The interpreter's share of a load, which limits what more cores can give: `python -m benchmarks.interpreter`.

It counts the calls that planning and running make, those of C functions too. Each is made under the interpreter's lock.
"""

import sys
import tempfile
import threading
from itertools import count
from pathlib import Path

import torch
from safetensors.torch import save_file

import regiontensor as rt
from benchmarks import conversions
from benchmarks.cache import set_cached

CASES = {"copy": conversions.unchanged, "cast": conversions.cast, "FP8": conversions.dequantise_fp8}
_SHAPE = 280 * 128, 113 * 128


def plan_of(case, directory):
    tensors = rt.open_checkpoint(Path(directory) / f"{'fp8' if case == 'FP8' else 'bf16'}.safetensors")
    return rt.RemapLoadPlanner(CASES[case](tensors), threads=2).plan()


def calls_for_each_gigabyte(case, directory):
    set_cached(Path(directory).iterdir(), True)
    plan_of(case, directory)  # imports
    calls = count()

    def hook(frame, event, argument):
        event.endswith("call") and next(calls)

    threading.setprofile(hook), sys.setprofile(hook)
    loaded = plan_of(case, directory).execute()
    sys.setprofile(None), threading.setprofile(None)
    return next(calls) * 1e9 / loaded["weight"].nbytes


def main():
    with tempfile.TemporaryDirectory() as directory:
        codes = torch.randint(120, _SHAPE, dtype=torch.uint8).view(torch.float8_e4m3fn)
        scale = torch.rand(_SHAPE[0] // 128, _SHAPE[1] // 128)
        save_file({"weight": codes, "scale": scale}, f"{directory}/fp8.safetensors")
        save_file({"weight": codes.bfloat16()}, f"{directory}/bf16.safetensors")
        for case in CASES:
            print(f"{case}: {calls_for_each_gigabyte(case, directory):,.0f} calls for each GB of results")


main()
