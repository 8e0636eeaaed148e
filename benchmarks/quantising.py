"""What quantising a tensor of 1 GB reads for one shard, and holds in a save: `python -m benchmarks.quantising`."""

import multiprocessing
import tempfile
from pathlib import Path

import regiontensor as rt
from benchmarks import measure, quantisers
from benchmarks.checkpoints import weights
from regiontensor.units import size_text

NAMES = ["fp8_by_tensor", "fp8_by_row", "fp8_by_block", "int4_by_group", "mxfp4", "nvfp4"]


def row(name, source):
    weight = rt.open_checkpoint(source)["w"]
    parts = getattr(quantisers, name)(weight)
    shard = {key: part.chunk(8)[3] if part.ndim else part for key, part in parts.items()}
    reads = rt.RemapLoadPlanner(shard).plan().bytes_read * 8 / weight.nbytes
    measure.FIGURES["warm"] = 0
    with tempfile.TemporaryDirectory() as output, measure.timed():
        rt.save_checkpoint(parts, output, sync=False)
    return f"| `{name}` | {reads:.2f} | {size_text(measure.FIGURES['memory'])} |"


def main():
    print("| Quantiser | A shard of rows reads, times its share | Peak memory of a save |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as source, multiprocessing.get_context("spawn").Pool(1, None, (), 1) as pool:
        rt.save_checkpoint({"w": weights(4096, 16_384).repeat(8, 1)}, Path(source), sync=False)
        for name in NAMES:
            print(pool.apply(row, (name, source)), flush=True)


if __name__ == "__main__":
    main()
