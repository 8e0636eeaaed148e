"""Wrapper subclasses end up as `load_state_dict` would leave them."""

import pytest
import torch
import torch.distributed as dist
from ranks import World
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from wrapped import Passing, Quantised, all_contents, contents

import regiontensor as rt

WRAPS = {"passing": Passing, "quantised": Quantised.of, "nested": lambda weight: Passing(Quantised.of(weight))}


def weights():
    generator = torch.Generator().manual_seed(0)
    return {"weight": torch.randn(5, 6, generator=generator), "bias": torch.randn(5, generator=generator)}


@pytest.fixture
def path(tmp_path):
    rt.save_checkpoint(weights(), tmp_path / "original")
    return tmp_path / "original"


class Reading(nn.Linear):
    """Its loader reads the weight back, through the wrapper."""

    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)
        with torch.no_grad():
            self.bias.copy_(self.weight.data.sum(1))


def linear(wrap, device="cpu", kind=nn.Linear):
    model = kind(6, 5, device=device, dtype=torch.bfloat16)
    model.weight = nn.Parameter(wrap(model.weight.detach()))
    model.weight.mark = "kept"
    return model


@pytest.mark.parametrize("kind", [nn.Linear, Reading])
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
def test_a_module_ends_up_as_in_eager(path, wrap, device, kind):
    eager, model = linear(wrap, kind=kind), linear(wrap, device, kind)
    eager.load_state_dict(weights())
    weight = model.weight
    rt.load_into(model, rt.open_checkpoint(path))
    assert all_contents(model.state_dict()) == all_contents(eager.state_dict())
    assert model.weight is weight and weight.is_cpu and weight.requires_grad and weight.mark == "kept"
    assert isinstance(weight, nn.Parameter)


@pytest.mark.parametrize("source", [*WRAPS.values(), torch.clone], ids=[*WRAPS, "plain"])
@pytest.mark.parametrize("target", [Passing, Quantised.of, torch.clone], ids=["passing", "quantised", "plain"])
def test_a_source_may_be_a_wrapper_and_is_read_at_each_run(path, target, source):
    eager, state = target(torch.ones(5, 6)), {"w": target(torch.ones(5, 6))}
    rt.load_into(state, {"w": source(rt.open_checkpoint(path)["weight"])})
    assert contents(state["w"]) == contents(eager.copy_(source(weights()["weight"])))
    real = source(torch.ones(5, 6))
    plan = rt.RemapLoadPlanner({"w": real}).plan(state)
    for factor in 2, -3:
        real.copy_(weights()["weight"] * factor)
        plan.execute()
        assert contents(state["w"]) == contents(eager.copy_(real))


def test_planning_reads_and_writes_nothing(path):
    model = linear(Quantised.of)
    before, version = all_contents(model.state_dict()), model.weight._version
    leaves = {name: rt.RegionTensor.leaf(name, tensor.shape, tensor.dtype) for name, tensor in weights().items()}
    rt.RemapLoadPlanner(leaves).plan(model)
    plan = rt.RemapLoadPlanner(rt.open_checkpoint(path)).plan(model)
    assert all_contents(model.state_dict()) == before
    plan.execute()
    assert model.weight._version > version


@pytest.mark.parametrize("kind", [nn.Linear, Reading])
def test_a_mistake_leaves_the_wrapper_as_it_was(path, kind):
    model = linear(Quantised.of, kind=kind)
    before, tensors = all_contents(model.state_dict()), rt.open_checkpoint(path)
    for mistake, message in [
        ({"extra": tensors["bias"]}, "Unexpected"),
        ({"weight": tensors["weight"].T}, "transposed"),
        ({"weight": tensors["weight"].to(torch.float8_e4m3fn)}, "scale"),
    ]:
        with pytest.raises(rt.CheckpointError, match=message):
            rt.load_into(model, tensors | mistake)
        assert all_contents(model.state_dict()) == before


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_wrapper_stays_tied_to_the_tensor_inside_it(path, device):
    model = nn.ModuleDict({"embedding": nn.Embedding(5, 6, device=device), "head": nn.Module()})
    model.head.weight = nn.Parameter(Passing(model.embedding.weight.detach()))
    rt.load_into(model, {"embedding.weight": rt.open_checkpoint(path)["weight"]})
    assert torch.equal(model.head.weight.inner, weights()["weight"])
    assert model.head.weight.inner.data_ptr() == model.embedding.weight.data_ptr()


def test_wrappers_can_be_swapped():
    first, second = Quantised.of(weights()["weight"]), Quantised.of(torch.ones(5, 6))
    expected = contents(second), contents(first)
    rt.load_into({"a": first, "b": second}, {"a": second, "b": first})
    assert (contents(first), contents(second)) == expected


def test_a_plan_notices_that_an_inner_tensor_was_replaced():
    state, source = {"w": Quantised.of(torch.ones(5, 6))}, Quantised.of(weights()["weight"])
    for role, wrapper in ("destination", state["w"]), ("source", source):
        plan = rt.RemapLoadPlanner({"w": source}).plan(state)
        wrapper.scale = wrapper.scale.clone()
        with pytest.raises(rt.CheckpointError, match=rf"{role} 'w\.scale'"):
            plan.execute()


def taking(take):
    wrapper = type("Odd", (Quantised,), {"take": take}).of(torch.ones(5, 6))
    wrapper.cache = "stale"
    return wrapper


def test_a_copy_that_reads_values_keeps_those_of_the_plan():
    def take(self, source):
        scale = source.abs().max().item() / 127
        self.codes.copy_(source / scale)
        self.scale = torch.full((5, 1), scale)

    source, state = weights()["weight"], {"w": taking(take)}
    eager = taking(take).copy_(source)
    plan = rt.RemapLoadPlanner({"w": source}).plan(state)
    source.mul_(0.5)
    plan.execute()
    assert contents(state["w"]) == contents(eager)


@pytest.mark.parametrize(
    ("take", "message"),
    [
        (lambda self, source: source.codes, "quantise the other.*AttributeError"),
        (lambda self, source: (self.codes.copy_(source), setattr(self, "cache", None)), "changes its attributes"),
        (lambda self, source: setattr(self, "codes", source), "shape or dtype"),
        (lambda self, source: self.scale.add_(source[:, :1]), "old values"),
        (lambda self, source: None, "writes none"),
    ],
)
def test_a_copy_that_a_plan_cannot_make_is_refused(path, take, message):
    state = {"w": taking(take)}
    before = contents(state["w"])
    with pytest.raises(rt.CheckpointError, match=f"'w' is a Odd.*{message}"):
        rt.load_into(state, {"w": rt.open_checkpoint(path)["weight"]})
    assert contents(state["w"]) == before and state["w"].cache == "stale"


def test_an_inner_tensor_that_gets_no_value_stays_missing(path):
    kind = type("Odd", (Quantised,), {"take": lambda self, source: self.codes.copy_(source)})
    with pytest.raises(rt.CheckpointError, match="Missing: 'weight'"):
        rt.load_into(linear(kind.of, "meta"), rt.open_checkpoint(path))


def inside_dtensors(path):
    mesh, rank, whole = init_device_mesh("cpu", (2,)), dist.get_rank(), weights()["weight"]
    for device, kind in [("cpu", nn.Linear), ("meta", nn.Linear), ("meta", Hooked)]:
        model = fully_shard(linear(Passing, device, kind), mesh=mesh)
        rt.load_into(model, rt.open_checkpoint(path))
        assert contents(model.weight) == contents(Passing(whole.bfloat16().chunk(2)[rank]))
    for dimension in 0, 1:
        shard, stored = whole.chunk(2, dimension)[rank], rt.open_checkpoint(path)["weight"]
        local = Quantised.of(torch.ones_like(shard))
        state = {"w": DTensor(local, spec_of(whole, shard, mesh, dimension), requires_grad=False)}
        rt.load_into(state, {"w": stored})
        assert contents(local) == contents(Quantised.of(shard))
        rt.load_into(state, {"w": Quantised.of(stored * 2)})
        assert contents(local) == contents(Quantised.of(whole * 2).narrow(dimension, 3 * rank, shard.size(dimension)))


class Hooked(nn.Linear):
    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)


def spec_of(whole, shard, mesh, dimension):
    return DTensor.from_local(shard, mesh, [Shard(dimension)], shape=whole.shape, stride=whole.stride())._spec


def test_inside_dtensors(path):
    with World(2) as world:
        world.run(inside_dtensors, path)
