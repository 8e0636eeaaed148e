"""A storage reader that takes every liberty that `dcp.load` allows, and leaves for it to serve."""

import pickle
import weakref

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.futures import Future

import regiontensor as rt


class MemoryReader(dcp.StorageReader):
    """Cuts each tensor into a grid of chunks, and delivers copies of the items in the order that `arrange` gives."""

    def __init__(self, tensors, pieces=1, arrange=list, own_tensors=False):
        self.tensors, self.pieces, self.arrange, self.own_tensors = tensors, pieces, arrange, own_tensors
        self.items, self.resolved = [], []

    def read_metadata(self):
        entries = {}
        for name, tensor in self.tensors.items():
            boxes = [((), ())]
            for size in tensor.shape:
                step = -(-size // self.pieces) or 1
                boxes = [((*o, at), (*s, min(step, size - at))) for o, s in boxes for at in range(0, size, step)]
            chunks = [ChunkStorageMetadata(*map(torch.Size, box)) for box in boxes]
            entries[name] = TensorStorageMetadata(TensorProperties(tensor.dtype), tensor.shape, chunks)
        self.metadata = dcp.Metadata(entries)
        return self.metadata

    def read_data(self, plan, planner):
        self.items = self.arrange(pickle.loads(pickle.dumps(plan.items)))
        for item in self.items:
            index = item.storage_index
            chunk, values = self.metadata.state_dict_metadata[index.fqn].chunks[index.index], self.tensors[index.fqn]
            assert chunk.offsets == index.offset
            for axis, box in enumerate(zip(item.storage_offsets, item.lengths)):
                values = values.narrow(axis, chunk.offsets[axis], chunk.sizes[axis]).narrow(axis, *box)
            tensor = planner.resolve_tensor(item)
            self.resolved.append((weakref.ref(tensor.untyped_storage()), tensor.untyped_storage().nbytes()))
            assert tensor.shape == values.shape
            planner.commit_tensor(item, values.clone() if self.own_tensors else tensor.detach().copy_(values))
            del tensor
            self.observe()
        done = Future()
        done.set_result(None)
        return done

    def observe(self):
        pass

    def prepare_local_plan(self, plan):
        return plan

    prepare_global_plan = prepare_local_plan
    reset = set_up_storage_reader = validate_checkpoint_id = lambda *_: None


def leaf(name, *shape, dtype=torch.float32):
    return rt.RegionTensor.leaf(name, shape, dtype)
