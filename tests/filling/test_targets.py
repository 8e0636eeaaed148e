"""`load_into` in one process, and the mistakes that it refuses."""

import copy
import dataclasses
import subprocess
import sys
import weakref

import pytest
import torch
from safetensors.torch import save_file
from stored import assert_same, numbered
from torch import nn

import regiontensor as rt


@pytest.fixture
def store(tmp_path):
    def store(tensors):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors"
        save_file({name: tensor.detach().clone().contiguous() for name, tensor in tensors.items()}, path)
        return rt.open_checkpoint(path)

    return store


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 5))


def tied():
    model = nn.ModuleDict({"embed": nn.Embedding(6, 4), "head": nn.Linear(4, 6, bias=False)})
    model.head.weight = model.embed.weight
    return model


def on_meta(build):
    with torch.device("meta"):
        return build()


def test_a_module_is_filled_in_its_own_memory(store):
    original, model = network(), network().to(memory_format=torch.channels_last)
    before = {name: (tensor.data_ptr(), tensor.stride()) for name, tensor in model.state_dict().items()}
    assert rt.load_into(model, store(original.state_dict())) == ([], [])
    assert_same(model.state_dict(), original.state_dict())
    assert {name: (tensor.data_ptr(), tensor.stride()) for name, tensor in model.state_dict().items()} == before


def test_nested_state_dicts_views_and_casts(store):
    tensors = store({"w": numbered(4, 6) / 7})
    backing = torch.full((6, 9), -1.0)
    target = {"a": {"b": backing[:, 1::2]}, "list": [torch.empty(6, dtype=torch.bfloat16)]}
    rt.load_into(target, {"a.b": tensors["w"].t(), "list": [tensors["w"][2] * 3]})
    expected = torch.full((6, 9), -1.0)
    expected[:, 1::2] = (numbered(4, 6) / 7).t()
    assert torch.equal(backing, expected)
    assert torch.equal(target["list"][0], ((numbered(4, 6) / 7)[2] * 3).bfloat16())


def test_real_tensors_that_share_memory_with_the_target_are_read_first():
    target = {"a": numbered(3, 3), "b": numbered(3, 3, start=9)}
    rt.load_into(target, {"a": target["b"].t(), "b": target["a"]})
    assert_same(target, {"a": numbered(3, 3, start=9).t(), "b": numbered(3, 3)})


def test_a_meta_module_gets_memory_and_its_optimizer_follows(store):
    original, model = network(), on_meta(network).to(memory_format=torch.channels_last)
    model[0].bias.requires_grad_(False).note = "kept"
    parameters = list(model.parameters())
    rt.load_into(model, store(original.state_dict()))
    assert_same(model.state_dict(), original.state_dict())
    assert all(old is new and type(new) is nn.Parameter for old, new in zip(parameters, model.parameters()))
    assert (model[0].bias.requires_grad, model[0].bias.note) == (False, "kept")
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    model(torch.ones(2, 3, 3, 3)).sum().backward()
    assert model[3].weight.grad is not None


@pytest.mark.parametrize("names", [["embed.weight"], ["head.weight"], ["embed.weight", "head.weight"]])
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("watched", [False, True])
def test_ties_stay_and_one_name_is_enough(store, names, device, watched):
    with torch.device(device):
        model = tied()
    watcher = watched and weakref.ref(model.head.weight)
    rt.load_into(model, store({name: numbered(6, 4, start=index) for index, name in enumerate(names)}))
    del watcher
    assert model.head.weight is model.embed.weight
    assert torch.equal(model.head.weight, numbered(6, 4, start=len(names) - 1))


def test_meta_parameters_that_share_only_storage_still_do(store):
    model = on_meta(lambda: nn.ParameterDict({"a": torch.empty(2, 3)}))
    model["same"], model["turned"] = nn.Parameter(model["a"].data), nn.Parameter(model["a"].data.t())
    weight = store({"a": numbered(2, 3)})["a"]
    rt.load_into(model, {"a": weight, "turned": weight.t()})
    model["a"].data.add_(1)
    assert torch.equal(model["same"], numbered(2, 3, start=1))
    assert torch.equal(model["turned"], numbered(2, 3, start=1).t())


def test_a_recurrent_module_computes_with_what_was_loaded(store):
    original, model = nn.GRU(3, 4), on_meta(lambda: nn.GRU(3, 4))
    rt.load_into(model, store(original.state_dict()))
    assert torch.equal(model(torch.ones(2, 3))[0], original(torch.ones(2, 3))[0])


def test_a_non_persistent_meta_buffer_is_never_garbage(store):
    model, tensors = on_meta(tied), store({"embed.weight": numbered(6, 4)})
    model.register_buffer("angles", torch.empty(3, device="meta"), persistent=False)
    with pytest.raises(rt.CheckpointError, match=r"(?s)'angles'.*non-persistent"):
        rt.load_into(model, tensors)
    assert model.head.weight.is_meta
    assert rt.load_into(model, tensors, strict=False).missing_keys == ["angles"]
    assert model.angles.is_meta
    rt.load_into(model, tensors | {"angles": numbered(3)})
    assert torch.equal(model.angles, numbered(3))
    assert "angles" not in model.state_dict()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_buffers_that_come_beside_the_tensors_are_filled(store, device):
    class Traced(dict):
        pass

    model, tensors = on_meta(tied), Traced(store({"embed.weight": numbered(6, 4)}))
    model.head.register_buffer("angles", torch.zeros(3, device=device), persistent=False)
    tensors.non_persistent_buffers = {"head.angles": numbered(3), "elsewhere": numbered(1)}
    assert rt.load_into(model, tensors) == ([], [])
    assert torch.equal(model.head.angles, numbered(3))


@pytest.mark.parametrize("hooked", [False, True])
def test_a_meta_attribute_is_missing_until_it_gets_a_value(store, hooked):
    model, tensors = on_meta(tied), store({"embed.weight": numbered(6, 4)})
    model.head.mask, model.head.turned = torch.empty(3, device="meta"), model.head.weight.detach().t()
    if hooked:
        model.head.register_load_state_dict_pre_hook(lambda *_: None)
    with pytest.raises(rt.CheckpointError, match=r"in no state dict: 'head.mask'\nBuild"):
        rt.load_into(model, tensors)
    rt.load_into(model, tensors | {"head.mask": numbered(3)})
    assert torch.equal(model.head.mask, numbered(3))
    assert torch.equal(model.head.turned, numbered(6, 4).t())


def test_values_that_are_no_tensors_are_assigned(store):
    def state(lr, betas, step, best):
        return {"w": torch.zeros(2), "groups": [{"lr": lr, "betas": betas}], "step": step, "best": best}

    target, given = state(1e-3, (0, 0), 0, None), state(0.05, (0.9, 0.99), 7, store({"b": numbered(2)})["b"])
    plan = rt.RemapLoadPlanner(given).plan(target)
    assert target["step"] == 0
    plan.execute()
    assert (target["groups"], target["step"], target["best"].numpy().tolist()) == (given["groups"], 7, [0, 1])
    assert not isinstance(target["best"], rt.RegionTensor)
    assert rt.load_into({"lr": 1e-3}, {"rate": 0.05}, strict=False) == (["lr"], ["rate"])


@dataclasses.dataclass
class Holder:
    data: torch.Tensor


@pytest.mark.parametrize(
    ("entry", "given", "message"),
    [
        (Holder(torch.zeros(2)), {"w": torch.ones(2)}, "'w' is a Holder"),
        (Holder(torch.zeros(2)), {}, "'w' is a Holder"),
        ([Holder(torch.zeros(2))], {}, "'w' is a list"),
        (torch.optim.SGD([torch.zeros(1)]), {"w": {"state": {}}}, "'w' is a SGD"),
        (object(), {"w": torch.ones(2)}, "'w' is a object"),
        (torch.zeros(()), {"w": 0.5}, "'w' is a float, but its destination is a tensor"),
        ((torch.zeros(2), 1), {"w": (torch.ones(2), 2)}, "'w.1' cannot be assigned"),
    ],
)
def test_an_entry_that_cannot_take_its_value_is_refused(entry, given, message):
    with pytest.raises(rt.CheckpointError, match=message):
        rt.load_into({"w": entry}, given, strict=False)


@pytest.mark.parametrize("build", [tied, network])
def test_a_plan_notices_that_its_module_has_other_tensors(store, build):
    model = build()
    plan = rt.RemapLoadPlanner(store(build().state_dict())).plan(model)
    plan.execute()
    plan.execute()
    model.load_state_dict(build().state_dict(), assign=True)
    with pytest.raises(rt.CheckpointError, match="after the plan was made"):
        plan.execute()


CHANGES = {
    "data": lambda tensor: setattr(tensor, "data", torch.full((2, 2), 7.0)),
    "set_": lambda tensor: tensor.requires_grad_(False).set_(torch.full((2, 2), 7.0)),
    "transposed": lambda tensor: setattr(tensor, "data", tensor.data.T),
    "cast": lambda tensor: setattr(tensor, "data", tensor.data.double()),
    "freed": lambda tensor: tensor.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("role", ["source", "destination"])
@pytest.mark.parametrize("kind", ["dict", "module", "hooks"])
def test_a_plan_refuses_other_memory_before_it_writes(kind, role, change):
    model, sources = nn.Linear(2, 2), {"weight": torch.ones(2, 2), "bias": torch.ones(2)}
    if kind == "hooks":
        model.register_load_state_dict_pre_hook(lambda *arguments: None)
    plan = rt.RemapLoadPlanner(sources).plan(dict(model.named_parameters()) if kind == "dict" else model)
    for value in 2, 3:
        sources["bias"].fill_(value)
        plan.execute()
        assert model.bias.tolist() == [value, value]
    sources["bias"].fill_(4)
    change(sources["weight"] if role == "source" else model.weight)
    with pytest.raises(rt.CheckpointError, match=f"{role} 'weight' was moved"):
        plan.execute()
    assert model.bias.tolist() == [3, 3]


def test_a_plan_without_a_target_follows_values_and_refuses_other_memory():
    source = torch.ones(2)
    plan = rt.RemapLoadPlanner({"w": source}).plan()
    source.mul_(2)
    assert plan.execute()["w"].tolist() == [2, 2]
    source.data = torch.zeros(2)
    with pytest.raises(rt.CheckpointError, match="source 'w'"):
        plan.execute()


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize(("key", "other"), [("w", torch.zeros(2)), ("group", {"lr": 0.5})])
def test_a_plan_refuses_another_entry_under_a_key(store, side, key, other):
    sources = {**store({"w": torch.ones(2)}), "step": torch.tensor(3), "group": {"lr": 0.1}}
    state = {"w": torch.empty(2), "step": 0, "group": {"lr": 1.0}}
    plan = rt.RemapLoadPlanner(sources).plan(state)
    plan.execute()
    plan.execute()
    assert (state["w"].tolist(), state["step"], state["group"]) == ([1, 1], 3, {"lr": 0.1})
    (sources, state)[side][key] = other
    with pytest.raises(rt.CheckpointError, match=f"'{key}.*after the plan was made"):
        plan.execute()


def test_a_plan_runs_again_on_a_module_that_was_on_the_meta_device():
    model, sources = nn.Linear(2, 2, device="meta"), {"weight": torch.ones(2, 2), "bias": torch.ones(2)}
    references = [weakref.ref(model.weight)]  # so the weight is replaced, and the bias is swapped
    plan = rt.RemapLoadPlanner(sources).plan(model)
    for _ in range(3):
        torch._foreach_add_(list(sources.values()), 1)
        plan.execute()
        references.clear()
        assert torch.equal(model.weight, sources["weight"]) and torch.equal(model.bias, sources["bias"])


def test_a_module_inside_a_dict_is_not_passed_over():
    with pytest.raises(TypeError, match="'model' is a module"):
        rt.load_into({"model": tied()}, {"model.head.weight": numbered(6, 4)}, strict=False)


def test_hooks_after_a_load_see_the_values(store):
    model, seen = on_meta(tied), []
    model.head.register_load_state_dict_post_hook(lambda module, keys: seen.append((module.weight.sum().item(), keys)))
    rt.load_into(model, store({"head.weight": torch.ones(6, 4), "other": torch.ones(1)}), strict=False)
    assert seen == [(24, ([], ["other"]))]


def test_autograd_notices_a_load(store):
    model = nn.Linear(2, 2)
    loss = model(torch.ones(1, 2, requires_grad=True)).sum()
    rt.load_into(model, store(model.state_dict()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


MISTAKES = {
    "missing": (lambda t: t.pop("3.bias"), "Missing: '3.bias'"),
    "unexpected": (lambda t: t.update(extra=t["3.bias"]), "Unexpected: 'extra'"),
    "misspelt": (lambda t: t.update({"3.wieght": t.pop("3.weight")}), r"'3.weight' \(the nearest name is '3.wieght'"),
    "transposed": (lambda t: t.update({"3.weight": t["3.weight"].t()}), r"\[16, 5\].*\[5, 16\].*transposed"),
    "broadcast": (lambda t: t.update({"3.bias": t["3.bias"][:1]}), r"'3.bias' has shape \[1\]"),
    "fp8": (lambda t: t.update({"3.bias": t["3.bias"].to(torch.float8_e4m3fn)}), "'3.bias'.*scale"),
    "meta source": (lambda t: t.update({"3.bias": torch.empty(5, device="meta")}), "'3.bias'.*no values"),
    "leaf": (lambda t: t.update({"3.bias": rt.RegionTensor.leaf("b", [5], torch.float32)}), "leaf 'b'"),
    "unwritten": (lambda t: t.update({"3.bias": t["3.bias"].new_empty(5)}), "never written"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_raises_before_anything_is_written(store, mistake):
    make, message = MISTAKES[mistake]
    model, tensors = network(), store(network().state_dict())
    before = copy.deepcopy(model.state_dict())
    make(tensors)
    with pytest.raises((rt.CheckpointError, rt.UnsupportedRegionOp), match=message):
        rt.load_into(model, tensors)
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.empty(2, 2, device="meta"), "meta device"),
        (lambda: torch.zeros(2, 2).to_sparse(), "no plain array"),
        (nn.UninitializedParameter, "lazy"),
        (lambda: rt.RegionTensor.leaf("x", [2, 2], torch.float32), "RegionTensor"),
        (lambda: torch.zeros(1, 2).expand(2, 2), "expanded"),
    ],
)
def test_a_destination_that_cannot_be_filled_is_refused(store, make, message):
    target = {"first": torch.zeros(2, 2), "second": make()}
    with pytest.raises((rt.CheckpointError, ValueError), match=f"'second'.*{message}"):
        rt.load_into(target, store(dict.fromkeys(target, numbered(2, 2))))
    assert not target["first"].any()


def test_fp8_loads_as_it_is_or_with_an_explicit_cast(store):
    weight = numbered(2, 4).to(torch.float8_e4m3fn)
    stored = store({"w": weight})["w"]
    target = {"same": torch.empty_like(weight), "wider": torch.empty(2, 4)}
    rt.load_into(target, {"same": stored, "wider": stored.float()})
    assert_same(target, {"same": weight, "wider": weight.float()})


def test_a_near_name_is_found_among_many():
    tensor = torch.zeros(1)
    given = {f"model.layers.{layer}.experts.{expert}.w": tensor for layer in range(60) for expert in range(256)}
    with pytest.raises(rt.CheckpointError, match=r"nearest name is 'model.layers.59.experts.200.w'(?s:.*)15,352 more"):
        rt.load_into({"layers.59.experts.200.w": torch.zeros(1)}, given)


def test_a_plan_reads_nothing_until_it_runs(store):
    model = on_meta(tied)
    plan = rt.RemapLoadPlanner(store({"head.weight": numbered(6, 4)})).plan(model)
    assert (plan.bytes_read, model.head.weight.is_meta) == (96, True)
    plan.execute()
    assert torch.equal(model.embed.weight, numbered(6, 4))


def test_a_plain_load_imports_nothing_distributed():
    script = (
        "import sys, torch, regiontensor as rt\n"
        "rt.load_into(torch.nn.Linear(2, 2, device='meta'), torch.nn.Linear(2, 2).state_dict())\n"
        "assert not {'torch.distributed.tensor', 'torch.distributed.checkpoint'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_swapped_arguments_say_that_the_target_comes_first():
    module = torch.nn.Linear(2, 2, bias=False)
    tensors = {"weight": rt.RegionTensor.leaf("weight", (2, 2), torch.float32)}
    for given in module, module.state_dict():
        with pytest.raises((TypeError, rt.CheckpointError), match="first"):
            rt.load_into(tensors, given)
