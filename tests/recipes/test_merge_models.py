"""Each way of merging, on numbers that can be checked by hand. tests/peers compares them with mergekit."""

import pytest
import torch
from recipe_runs import converted, fp8, store
from stored import assert_same


@pytest.mark.parametrize(
    "first, others, settings, expected",
    [
        ([0, 3], [[3, 3], [6, -3]], {}, [3, 1]),
        ([0, 4], [[4, 0]], {"weights": [3, 1]}, [1, 3]),
        ([1, 1], [[2, 1], [3, 5]], {"method": "task_arithmetic", "weights": [1, -0.5]}, [1, -1]),
        ([2, 0], [[0, 2]], {"method": "slerp", "weights": [2, 1]}, [3**0.5, 1]),
        ([1, 2], [[3, 6]], {"method": "slerp"}, [2, 4]),
        ([0, 0], [[3, 6]], {"method": "slerp"}, [1.5, 3]),
        ([1] * 4, [[5, 4, 2, 1], [3, 1, 1, -1], [1, -4, 2, 4]], {"method": "ties", "density": 0.5}, [4, -4, 1, 4]),
    ],
)
def test_methods(first, others, settings, expected):
    positions = {"position_ids": torch.arange(3)}
    for directory, values in zip(["in", *"abc"], [first, *others]):
        store({"w": torch.tensor(values).bfloat16()} | positions, directory=directory)
    found = converted("merge_models", takes_config=False, models=list("abc"[: len(others)]), **settings)
    assert_same(found, {"w": torch.tensor(expected).bfloat16()} | positions)


def test_refusals(refused):
    good = {"w": torch.ones(2), "ids": torch.arange(2)}
    store(good)
    for other, settings, words in [
        (good, {"method": "dare"}, "method='dare'"),
        (good, {"weights": "1"}, "needs 2 finite weights"),
        (good, {"weights": "1,-1"}, "sum is not 0"),
        (good, {"weights": "1,x"}, "must be list[float]"),
        (good, {"density": 0.5}, "`density` is for"),
        (good, {"method": "slerp", "models": "a,a"}, "with 2 other"),
        (good | {"w": torch.ones(1)}, {}, "w is not in both"),
        (good | {"v": torch.ones(1)}, {}, "v is not in both"),
        (good | {"w": fp8(2)}, {}, "w is quantised"),
        (good | {"ids": torch.arange(1, 3)}, {}, "ids differs"),
    ]:
        store(other, directory="a")
        refused("merge_models", words, **{"models": "a"} | settings)
