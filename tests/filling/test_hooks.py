"""`load_into` against `load_state_dict`, on modules whose own code takes part in loading."""

import copy
import random
import types
import warnings
from collections import OrderedDict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from stored import assert_same, bits, numbered
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations

import regiontensor as rt


def linear():
    return nn.Linear(4, 4)


class Overriding(nn.Linear):
    """Calls `before` and `after` around torch's own loading, with the module, the state dict and the prefix."""

    def __init__(self, before=None, after=None):
        super().__init__(4, 4)
        self.steps = before, after
        self.helper, self.log = types.SimpleNamespace(table=None), []

    def _load_from_state_dict(self, state, prefix, *rest):
        before, after = self.steps
        self.log.append(prefix)
        with torch.no_grad():
            if before and prefix + "weight" in state:
                before(self, state, prefix + "weight")
            super()._load_from_state_dict(state, prefix, *rest)
            if after and prefix + "weight" in state:
                after(self, state, prefix + "weight")


def in_halves(module, state, key):
    module.weight[:2] = state[key][2:]
    module.weight.data.narrow(0, 2, 2).copy_(state[key][0])


def by_value(module, state, key):
    module.largest = state[key].max().item()
    state[key] = (state[key] / module.largest).to(module.weight.device)


def resized(module, state, key):
    state[key] = state[key].repeat(2, 1)
    module.weight = nn.Parameter(torch.empty(8, 4))


def kept(module, state, key):
    module.register_buffer("kept", state[key].t(), persistent=False)
    module.helper.table, module.pair = state[key] + 1, (state[key][0], 3)


def through_a_temporary(module, state, key):
    temporary = torch.zeros(4, 4)
    module.weight.copy_(temporary.copy_(state[key]).add_(1))
    temporary.zero_()


def through_numpy(module, state, key):
    module.weight.detach().numpy()[0] += 1


def hooked(hook):
    module = linear()
    module.register_load_state_dict_post_hook(hook)
    return module


def double(module, keys):
    for parameter in module.parameters():
        if not nn.parameter.is_lazy(parameter):
            parameter.data.mul_(2)


def scripted(module, keys):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        unit = torch.jit.CompilationUnit("def shift(w, b):\n    w.add_(b)\n    return w.sum()\n")
    module.total = unit.shift(module.weight.data, module.bias.data)


class Extra(nn.Module):
    """Its extra state decides the shape of a child."""

    def __init__(self):
        super().__init__()
        self.child, self.state = linear(), {"rows": 4, "draw": torch.rand(2, device="cpu")}

    def get_extra_state(self):
        return self.state | {"rows": 4}

    def set_extra_state(self, state):
        self.state.update(state)
        self.child = nn.Linear(4, state["rows"], device="cpu")
        self.child.requires_grad_(False).weight.zero_()
        self.child.bias.zero_()


def scalar():
    return nn.ParameterDict({"scale": nn.Parameter(torch.rand(()))})


def tie(first):
    second = linear()
    second.weight = first.weight
    return nn.Sequential(first, second)


def old_weight_norm():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return nn.utils.weight_norm(linear())


def old_spectral_norm():
    module = nn.utils.spectral_norm(linear())
    module.register_state_dict_post_hook(forget_v)
    return module


def forget_v(module, state, prefix, metadata):
    state[prefix + "weight"] = state[prefix + "weight_orig"] / 3
    del state[prefix + "weight_v"], metadata["spectral_norm"]


def observer(channels):
    module = torch.ao.quantization.PerChannelMinMaxObserver()
    module(torch.rand(channels, 2))
    return module


PARTS = {
    "plain": linear,
    "scalar": scalar,
    "tied": lambda: tie(linear()),
    "tied after a hook": lambda: tie(hooked(double)),
    "batch norm": lambda: nn.BatchNorm1d(3),
    "instance norm": lambda: nn.InstanceNorm1d(3, affine=True),
    "absent child": lambda: nn.ModuleDict({"a": None, "b": linear()}),
    "checkpointed": lambda: checkpoint_wrapper(linear()),
    "weight norm": (lambda: parametrizations.weight_norm(linear()), old_weight_norm),
    "spectral norm": (lambda: nn.utils.spectral_norm(linear()), old_spectral_norm),
    "lazy": (lambda: nn.LazyLinear(4, device="cpu"), linear),
    "extra state": Extra,
    "post-hook": lambda: hooked(double),
    "TorchScript": lambda: hooked(scripted),
    "excusing": lambda: hooked(lambda _, keys: keys.missing_keys.clear()),
    "halves": lambda: Overriding(after=in_halves),
    "by value": lambda: Overriding(by_value),
    "resized": lambda: Overriding(resized),
    "kept": lambda: Overriding(kept),
    "temporary": lambda: Overriding(after=through_a_temporary),
    "numpy": lambda: Overriding(after=through_numpy),
    "in place": lambda: Overriding(after=lambda module, state, key: module.weight.add_(state[key].t())),
    "rebound": lambda: Overriding(after=lambda module, state, key: setattr(module.weight, "data", state[key].t() * 2)),
    "derived": lambda: Overriding(after=lambda module, *_: setattr(module, "total", module.weight.sum(0))),
    "from a sibling": lambda: Overriding(after=lambda module, *_: module.bias.copy_(module.weight[1])),
}
NEED_MEMORY = {
    "observer": (lambda: observer(2), lambda: observer(3)),
    "blended": lambda: Overriding(lambda module, state, key: state.update({key: state[key] + module.weight})),
}
EVERY_PART = PARTS | NEED_MEMORY


def build(names, seed, saved=False):
    torch.manual_seed(seed)
    makers = [EVERY_PART[name] for name in names]
    return nn.Sequential(*[(make[saved] if isinstance(make, tuple) else make)() for make in makers])


def described(part):
    """All that a module holds, in a form to compare."""
    if isinstance(part, torch.Tensor):
        assert not isinstance(part, rt.RegionTensor)
        if nn.parameter.is_lazy(part) or part.is_meta:
            return "no values"
        return type(part), part.dtype, part.shape, part.stride(), part.requires_grad, bits(part)
    if isinstance(part, nn.Module | types.SimpleNamespace):
        # These two norms compute `weight` again before each call.
        skipped = ("weight",) if hasattr(part, "weight_u") or hasattr(part, "weight_g") else ()
        return {
            name: described(each) for name, each in vars(part).items() if "hook" not in name and name not in skipped
        }
    if isinstance(part, dict | list | tuple):
        return [described(each) for each in (part.items() if isinstance(part, dict) else part)]
    return None if callable(part) else part


def stored(state, path):
    """`state`, with its tensors opened from a file."""
    save_file({name: each.clone() for name, each in state.items() if isinstance(each, torch.Tensor)}, path)
    symbolic = copy.copy(state)
    symbolic.update(rt.open_checkpoint(path))
    return symbolic


@pytest.fixture(autouse=True)
def keep_the_seed():
    with torch.random.fork_rng(devices=[]):
        yield


@pytest.mark.parametrize(
    ("name", "device"), [*[(name, "cpu") for name in EVERY_PART], *[(name, "meta") for name in PARTS]]
)
def test_each_kind_of_module_gets_what_load_state_dict_gives(tmp_path, name, device):
    state, expected = build([name], 0, saved=True).state_dict(), build([name], 1)
    with torch.device(device):
        model = build([name], 1)
    before, parameters = described(model), list(model.parameters())
    plan = rt.RemapLoadPlanner(stored(state, tmp_path / "a.safetensors")).plan(model)
    assert described(model) == before
    plan.execute()
    expected.load_state_dict(state)
    assert described(model) == described(expected)
    if name not in ("resized", "extra state"):
        assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))


def damage(state, chance):
    for name in list(state):
        value, draw = state[name], chance.random()
        if draw < 0.04 or (name.endswith("num_batches_tracked") and draw < 0.5):
            del state[name]
        elif draw < 0.08:
            state[chance.choice([name + "s", "0.a." + name, "other"])] = torch.ones(1)
        elif isinstance(value, torch.Tensor) and not value.ndim and draw < 0.5:
            state[name] = value[None]
        elif isinstance(value, torch.Tensor) and name.endswith("bias") and draw < 0.2:
            state[name] = value[1:] if draw < 0.11 else value.double() / 3
    return state if chance.random() < 0.5 else OrderedDict(state.items())  # which has no versions


@settings(max_examples=150, derandomize=True)
@given(st.lists(st.sampled_from(list(EVERY_PART)), min_size=1, max_size=4), st.integers(0, 2**32), st.booleans())
def test_any_module_and_any_state_dict(tmp_path_factory, names, seed, strict):
    chance = random.Random(seed)
    state = damage(build(names, 0, saved=True).state_dict(), chance)
    model, expected = build(names, 1), build(names, 1)
    if chance.random() < 0.3:
        for each in model, expected:
            each.register_load_state_dict_post_hook(double)
    path = tmp_path_factory.getbasetemp() / f"{seed}-{'-'.join(names)}-{strict}.safetensors"
    tensors, before = stored(state, path) if chance.random() < 0.8 else copy.deepcopy(state), described(model)
    try:
        missing, unexpected = expected.load_state_dict(state, strict=False)
    except RuntimeError:
        missing = unexpected = None
    else:
        own = dict(expected.named_parameters(remove_duplicate=False))
        filled = {id(own[name]) for name in own if name in state and name not in missing}
        missing = [name for name in missing if id(own.get(name)) not in filled]  # one name of a tie is enough
    if missing is None or (strict and missing + unexpected):
        with pytest.raises(rt.CheckpointError):
            rt.load_into(model, tensors, strict=strict)
        assert described(model) == before
    else:
        assert rt.load_into(model, tensors, strict=strict) == (missing, unexpected)
        assert described(model) == described(expected)


@pytest.mark.parametrize("name", ["weight norm", "batch norm", "halves", "kept", "checkpointed"])
def test_planning_reads_nothing_for_hooks_that_only_convert(tmp_path, name):
    tensors = stored(build([name], 0, saved=True).state_dict(), tmp_path / "a.safetensors")
    (tmp_path / "a.safetensors").unlink()
    assert rt.RemapLoadPlanner(tensors).plan(build([name], 1)).bytes_read > 0


def test_the_last_hook_waits_for_the_plan_and_runs_once():
    seen = []
    model = hooked(lambda module, keys: seen.append(module.bias.tolist()))
    plan = rt.RemapLoadPlanner({"weight": numbered(4, 4), "bias": numbered(4)}).plan(model)
    assert seen == []
    plan.execute()
    assert seen == [[0, 1, 2, 3]]


def test_a_hook_can_refuse_a_load():
    with pytest.raises(rt.CheckpointError, match="Unexpected: 'bad'"):
        rt.load_into(hooked(lambda _, keys: keys.unexpected_keys.append("bad")), linear().state_dict())


def test_a_hook_cannot_excuse_a_tensor_that_stays_on_the_meta_device():
    with torch.device("meta"):
        model = build(["excusing"], 0)
    assert rt.load_into(model, {"0.weight": numbered(4, 4)}, strict=False).missing_keys == ["0.bias"]


@pytest.mark.parametrize("used", [False, True])
def test_a_meta_tensor_that_is_filled_in_part_does_not_count(used):
    def half(module, state, key):
        module.weight[:2] = state.pop(key)[:2]
        if used:
            module.weight[:2].mul_(2)

    with torch.device("meta"):
        model = Overriding(half)
    model.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    with pytest.raises(rt.CheckpointError, match="before all of it is loaded" if used else "Missing: 'weight'"):
        rt.load_into(model, linear().state_dict())
    assert model.bias.is_meta


def test_a_hook_may_apply_the_scale_of_fp8():
    state = {"weight": numbered(4, 4).to(torch.float8_e4m3fn), "bias": numbered(4)}
    rt.load_into(model := Overriding(after=lambda module, *_: module.weight.mul_(3)), state)
    assert torch.equal(model.weight, numbered(4, 4) * 3)
    with pytest.raises(rt.CheckpointError, match=r"'weight'.*scale"):
        rt.load_into(Overriding(), state)


def test_an_override_of_load_state_dict_itself_runs():
    class Renaming(nn.Linear):
        def load_state_dict(self, state):
            super().load_state_dict({name.removeprefix("old."): tensor for name, tensor in state.items()})

    assert rt.load_into(model := Renaming(2, 2, bias=False), {"old.weight": numbered(2, 2)}) == ([], [])
    assert torch.equal(model.weight, numbered(2, 2))


def test_extra_state_gets_real_tensors_and_is_missing_without_them(tmp_path):
    tensors = stored(Extra().child.state_dict(prefix="child."), tmp_path / "a.safetensors")
    assert rt.load_into(Extra(), tensors, strict=False).missing_keys == ["_extra_state"]
    rt.load_into(model := Extra(), tensors | {"_extra_state": {"rows": 4, "draw": tensors["child.bias"]}})
    assert bits(model.state["draw"]) == bits(model.child.bias)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_loading_by_swapping_and_inside_tracing(tmp_path, device):
    names = ["batch norm", "temporary", "resized", "lazy"]
    state, expected = build(names, 0, saved=True).state_dict(), build(names, 1)
    expected.load_state_dict(state)
    with torch.device(device):
        model = build(names, 1)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        with rt.tracing():
            rt.load_into(model, stored(state, tmp_path / "a.safetensors"))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert_same(model.state_dict(), expected.state_dict())
