"""Torch's own samples of each of its operators, on leaves made by hand."""

import collections
import itertools

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import regiontensor as rt
from regiontensor.testing import first_difference

SAMPLES = 48
"""For each operator and dtype, spread evenly over its first few hundred."""

pytestmark = pytest.mark.filterwarnings("ignore")


def as_given(tensor):
    return tensor


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.ndim > 2 else tensor


def column_major(tensor):
    backwards = [*reversed(range(tensor.ndim))]
    return tensor.permute(backwards).contiguous().permute(backwards)


def call(operator, sample, make, arrange):
    """Call `operator` with each tensor of `sample` rebuilt on `make(its whole storage)`."""
    made = {}

    def rebuild(tensor):
        if tensor.layout == torch.strided and id(tensor) not in made:
            flat = tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)
            made[id(tensor)] = arrange(make(flat).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()))
        return made.get(id(tensor), tensor)

    first, arguments, keywords = tree_map_only(torch.Tensor, rebuild, (sample.input, sample.args, sample.kwargs))
    torch.default_generator.manual_seed(0)
    return tree_leaves(operator(first, *arguments, **keywords))


def described(result):
    if not isinstance(result, torch.Tensor):
        return repr(result)
    strides = result.stride() if result.layout == torch.strided and result.numel() else ()
    return result.shape, result.dtype, result.layout, [step for step, size in zip(strides, result.shape) if size > 1]


def verdict(operator, sample, arrange):
    sources = {}

    def leaf(flat):
        sources[name := str(len(sources))] = flat
        return rt.RegionTensor.leaf(name, flat.shape, flat.dtype)

    try:
        expected = call(operator, sample, torch.clone, arrange)
    except Exception:
        return "fails in eager"
    try:
        traced = call(operator, sample, leaf, arrange)
        loaded = [result.materialize(sources) if isinstance(result, rt.RegionTensor) else result for result in traced]
    except rt.UnsupportedRegionOp:
        return "unsupported"
    except Exception as error:
        return f"wrong: {error!r} on {sample.summary()}"
    if list(map(described, traced)) != list(map(described, expected)):
        return f"wrong: {list(map(described, traced))} on {sample.summary()}"
    for first, second in zip(loaded, expected):
        if isinstance(first, torch.Tensor) and first_difference(first.to_dense(), second.to_dense()) is not None:
            return f"wrong: values on {sample.summary()}"
    return "exact"


def in_four_dimensions(samples):
    """Many activations have samples of one dimension only, which say nothing of strides."""
    lone = [sample for sample in samples if torch.is_tensor(sample.input) and not tree_leaves(sample.args)][:1]
    return [type(sample)(torch.rand(2, 4, 4, 6).to(sample.input.dtype), kwargs=sample.kwargs) for sample in lone]


def verdicts_of(dtypes, arrange, first=300):
    from torch.testing._internal.common_methods_invocations import op_db

    verdicts = collections.defaultdict(set)
    for operator, dtype in itertools.product(op_db, dtypes):
        # The three plain `empty` factories take no tensor, and eager's values are garbage.
        if operator.supports_dtype(dtype, "cpu") and not (
            operator.name.startswith("empty") and "like" not in operator.name
        ):
            torch.default_generator.manual_seed(0)
            # `sample_inputs` gives the same, but first calls `inspect.stack`, which is slow with many modules loaded.
            samples = list(itertools.islice(operator.sample_inputs_func(operator, "cpu", dtype, False), first))
            for sample in samples[:: -len(samples) // SAMPLES or -1] + in_four_dimensions(samples):
                verdicts[operator.full_name].add(verdict(operator, sample, arrange))
    return verdicts


def wrong(verdicts):
    return {name: each for name, own in verdicts.items() for each in own if each.startswith("wrong")}


def test_none_is_wrong_on_its_first_sample():
    verdicts = verdicts_of([torch.float32], as_given, first=1)
    assert wrong(verdicts) == {} and len(verdicts) > 500


@pytest.mark.sweep
@pytest.mark.parametrize("arrange", [channels_last, column_major])
def test_none_is_wrong_in_another_layout(arrange):
    assert wrong(verdicts_of([torch.float32], arrange)) == {}


@pytest.mark.sweep
def test_none_is_wrong_and_nine_in_ten_are_exact():
    verdicts = verdicts_of([torch.float32, torch.bfloat16], as_given)
    assert wrong(verdicts) == {}
    exact = [name for name, own in verdicts.items() if own - {"fails in eager"} == {"exact"}]
    print(f"{len(exact)} of {len(verdicts)} operators are exact")
    assert len(exact) >= 0.9 * len(verdicts) > 500
