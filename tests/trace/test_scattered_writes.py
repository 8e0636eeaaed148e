"""Writes to scattered indices make few blocks."""

import pytest
import torch
from laziness import check, plan_of, real

import regiontensor as rt
from regiontensor.trace.wrapping import value_of


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.__setitem__(torch.randperm(len(w))[:1000], 0),
        lambda w: w.__setitem__(torch.rand(w.shape) < 0.01, 0),
        lambda w: w.__setitem__((slice(None), torch.randperm(w.shape[1])[:60]), torch.tensor([-0.0]).to(w.dtype)),
        lambda w: w.index_fill_(0, torch.randperm(len(w))[:1000] - 500, 2),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_scattered_writes_of_one_value_stay_one_block(write, dtype, opened):
    result = check(lambda w: (write(w), w)[1], opened, real(4000, 128).to(dtype))
    assert len(result.blocks) == 1 and plan_of(result[:500]).bytes_read == result.nbytes // 8


@pytest.mark.parametrize(("rows", "deferred"), [(20, []), (1000, ["index_put_"])])
def test_scattered_rows_are_blocks_while_those_are_cheaper(rows, deferred, opened):
    result = check(lambda w: w.index_put_((torch.randperm(len(w))[:rows],), real(rows, 128)), opened, real(4000, 128))
    assert [each.operation for each in plan_of(result).deferred] == deferred and len(result.blocks) <= 2 * 20 + 1


def test_more_scattered_rows_of_a_huge_tensor_are_blocks():
    w = rt.RegionTensor.leaf("w", (128256, 8192), torch.bfloat16)
    w[torch.randperm(len(w))[:300]] = torch.zeros(300, 8192, dtype=torch.bfloat16)
    assert not plan_of(w).deferred and len(value_of(w).blocks) <= 2 * 300 + 1
