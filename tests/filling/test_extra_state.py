"""Versions and extra state, as `torch.save` stores them, reach the module whole or not at all."""

import types

import pytest
import torch
from stored import numbered
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import regiontensor as rt


def opened(state, directory):
    torch.save(state, directory / "state.pt")
    return rt.open_checkpoint(directory / "state.pt")


class Migrating(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"] = state[prefix + "weight"].t()
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_module_gets_the_version_that_was_saved(tmp_path, version, is_nested):
    saved, model = Migrating(3, 3), Migrating(3, 3)
    saved._version = version
    state = {"model": saved.state_dict()} if is_nested else saved.state_dict()
    rt.load_into(nn.ModuleDict({"model": model}) if is_nested else model, opened(state, tmp_path))
    assert torch.equal(model.weight, saved.weight if version == 2 else saved.weight.t())


class Holding(nn.Linear):
    def __init__(self, state=None):
        super().__init__(2, 2)
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


A, B, OLD = numbered(2), numbered(3, start=5), torch.zeros(1)


@pytest.mark.parametrize("wrap", [lambda module: module, nn.Sequential, checkpoint_wrapper])
@pytest.mark.parametrize(
    ("state", "present"),
    [
        ({"b": B, "a": A}, None),
        ({"a": A, "b": B}, {"a": None}),
        ([A + index for index in range(12)], []),
        ((A, B), ()),
        ({0: A, 1: B}, {0: OLD, 1: OLD}),
        ({"0.weight": A, "deep": {"pair": (A, B)}}, {"0.weight": OLD, "deep": {"pair": (OLD, OLD)}}),
    ],
)
def test_extra_state_that_is_stored_in_parts_arrives_whole(tmp_path, wrap, state, present):
    tensors, model = opened(wrap(Holding(state)).state_dict(), tmp_path), Holding(present)
    names = list(tensors)
    assert rt.load_into(wrap(model), tensors) == ([], [])
    assert repr(model.state) == repr(state) and list(tensors) == names


@pytest.mark.parametrize(
    ("state", "present", "cause"),
    [
        ({"a": A, "n": 3}, None, "'_extra_state.n' is not a tensor"),
        ([A, {"names": ["x"]}], None, "'_extra_state.1' is not a tensor"),
        ({"a": A, "n": None}, {"a": OLD, "n": 3}, "n'"),
        ([A, None, B], None, "'_extra_state.[01]'"),
        ({"a.b": A}, None, "how it was nested"),
        (types.SimpleNamespace(a=A), types.SimpleNamespace(), "SimpleNamespace"),
    ],
)
def test_a_part_of_an_extra_state_is_never_given_for_the_whole(tmp_path, state, present, cause):
    model = Holding(present)
    before = model.weight.clone()
    with pytest.raises(rt.CheckpointError, match=f"cannot be put together.*{cause}"):
        rt.load_into(model, opened(Holding(state).state_dict(), tmp_path), strict=False)
    assert model.state is present and torch.equal(model.weight, before)


def test_renaming_does_not_hide_what_an_extra_state_lacks(tmp_path):
    tensors, model = opened({"model": Holding({"a": A, "n": 3}).state_dict()}, tmp_path), Holding()
    for name in list(tensors):
        tensors[name.removeprefix("model.")] = tensors.pop(name)
    with pytest.raises(rt.CheckpointError, match=r"'model._extra_state.n' is not a tensor"):
        rt.load_into(model, tensors)
    assert rt.load_into(model, dict(tensors), strict=False) == (["_extra_state"], ["_extra_state.a"])
    assert model.state is None


def test_a_missing_key_that_is_stored_as_another_value_says_so(tmp_path):
    tensors = opened(Holding(5).state_dict(), tmp_path)
    for target in Holding(0), Holding(0).state_dict():
        with pytest.raises(rt.CheckpointError, match="In the checkpoint, but not a tensor: '_extra_state'"):
            rt.load_into(target, tensors)


@pytest.mark.parametrize("place", [lambda each: each, lambda each: {"optimizer": each}])
def test_an_optimizer_is_refused_with_both_steps_of_the_way_out(place):
    with pytest.raises((TypeError, rt.CheckpointError), match=r"state_dict\(\)`, and then call `it.load_state_dict"):
        rt.load_into(place(torch.optim.SGD(nn.Linear(4, 4).parameters())), {})
