"""Sharded state dicts, with the attributes of Megatron Core's. `tests/trainers` has the library itself."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from wrapped import Passing

import regiontensor as rt

WHOLE = torch.arange(96.0).view(2, 8, 6)


@dataclass
class Box:
    key: str
    data: torch.Tensor
    global_shape: tuple
    global_offset: tuple
    allow_shape_mismatch: bool = False

    @property
    def prepend_axis_num(self):
        return len(self.global_shape) - self.data.ndim

    def global_slice(self):
        starts = self.global_offset[self.prepend_axis_num :]
        own = [slice(start, start + size) for start, size in zip(starts, self.data.shape)]
        return (*self.global_offset[: self.prepend_axis_num], *own)


@dataclass
class Factory:
    """The second half of the gate and of the up projection, transposed. Its parts are copies."""

    key: str
    data: torch.Tensor
    up_key: str = "w"

    def build(self):
        gate, up = [part.contiguous() for part in self.data.T.chunk(2)]
        parts = [Box(self.key, gate, WHOLE.shape, (1, 2, 0)), Box(self.up_key, up, WHOLE.shape, (1, 6, 0))]
        return {"dimension": SimpleNamespace(unwrap=lambda: 0), "parts": parts}

    def merge_fn(self, loaded):
        return torch.cat(loaded["parts"], loaded["dimension"]).T


def extra_state(data):
    return SimpleNamespace(key="_extra_state", data=data, global_shape=(1,), global_offset=(0,))


def sharded():
    return {
        "layers": [Box("w", torch.zeros(8, 3, dtype=torch.bfloat16), WHOLE.shape, (layer, 0, 3)) for layer in (0, 1)],
        "gated": Factory("w", torch.zeros(6, 4)),
        "wrapped": Box("w", Passing(torch.zeros(2, 6)), WHOLE.shape, (0, 4, 0)),
        "none": extra_state(None),
        "empty": extra_state(torch.empty(0)),
        "plain": torch.zeros(6),
    }


def check(state, whole):
    assert all(torch.equal(box.data, layer[:, 3:].bfloat16()) for box, layer in zip(state["layers"], whole))
    assert torch.equal(state["gated"].data, whole[1, [2, 3, 6, 7]].T)
    assert torch.equal(state["wrapped"].data.inner, whole[0, 4:6])
    assert torch.equal(state["plain"], whole[0, 0])


@pytest.fixture
def stored(tmp_path):
    rt.save_checkpoint({"w": WHOLE}, tmp_path / "original")
    return rt.open_checkpoint(tmp_path / "original")["w"]


def test_each_entry_gets_its_box(stored):
    state = sharded()
    assert rt.load_into(state, {"w": stored, "plain": stored[0, 0]}) == ([], [])
    check(state, WHOLE)
    assert rt.RemapLoadPlanner({"w": stored}).plan({"gated": state["gated"]}).bytes_read == 6 * 4 * 4


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_through_dcp_load(stored):
    def load(state, tensors):
        dcp.load(state, storage_reader=rt.RemapStorageReader(), planner=rt.RemapLoadPlanner(tensors), no_dist=True)

    load(state := sharded(), {"w": stored, "plain": stored[0, 0]})
    check(state, WHOLE)
    with pytest.raises(dcp.CheckpointException, match="Missing: 'w'"):
        load(state, {"plain": stored[0, 0]})


def test_a_plan_follows_real_sources_and_notices_new_data():
    state, whole = sharded(), WHOLE.clone()
    plan = rt.RemapLoadPlanner({"w": whole, "plain": whole[0, 0]}).plan(state)
    for _ in range(2):
        whole.mul_(-2)
        plan.execute()
        check(state, whole)
    state["gated"].data = torch.zeros(6, 4)
    with pytest.raises(rt.CheckpointError, match="destination 'gated'"):
        plan.execute()


def test_a_source_may_be_the_memory_of_the_target():
    whole = WHOLE.clone()
    rt.load_into({"layers": [Box("w", whole[1 - layer], WHOLE.shape, (layer, 0, 0)) for layer in (0, 1)]}, {"w": whole})
    assert torch.equal(whole, WHOLE.flip(0))


@pytest.mark.parametrize("rows", [3, 6, 8, 11])
def test_a_vocabulary_is_padded_with_zeros_or_cut(stored, rows):
    box = Box("w", torch.ones(4, 6), (8, 6), (4, 0), allow_shape_mismatch=True)
    rt.load_into({"embedding": box}, {"w": stored.flatten(0, 1)[:rows]})
    assert torch.equal(box.data, torch.cat([WHOLE.flatten(0, 1)[:rows], torch.zeros(8, 6)])[4:8])


def test_keys_are_those_of_the_whole_tensors(stored):
    state = sharded() | {"state": extra_state(torch.ones(1))}
    assert rt.load_into(state, {"gated": stored}, strict=False) == (["plain", "w", "state"], ["gated"])


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (Box("w", torch.zeros(2, 6), (2, 4, 6), (0, 0, 0)), r"'w' has shape \[2, 8, 6\], but .* \[2, 4, 6\]"),
        (Box("w", torch.zeros(2, 6), (2, 8, 12), (0, 0, 0), allow_shape_mismatch=True), "'w' has shape"),
        (Box("w", torch.zeros(2, 6), (3, 8, 6), (0, 0, 0), allow_shape_mismatch=True), "'w' has shape"),
        (Box("w", torch.zeros(2, 6), WHOLE.shape, (0, 7, 0)), r"'last' has shape \[1, 6\]"),
        (Box("w", None, WHOLE.shape, (0, 0, 0)), "no `data`"),
        (Box("w", torch.zeros(2, 6, device="meta"), WHOLE.shape, (0, 0, 0)), "meta device"),
        (Box("step", torch.zeros(()), (), ()), "'step' is a int"),
        (Factory("w", torch.zeros(6, 4), up_key="up"), "'up' is missing"),
    ],
)
def test_a_mistake_leaves_the_target_as_it_was(stored, entry, message):
    state = sharded() | {"last": entry}
    with pytest.raises(rt.CheckpointError, match=message):
        rt.load_into(state, {"w": stored, "plain": stored[0, 0], "step": 3}, strict=False)
    check(state, torch.zeros_like(WHOLE))
