"""What the tests of laziness count: plans, bytes and steps."""

import torch

import regiontensor as rt
from regiontensor.regions.expressions import flatten
from regiontensor.testing import first_difference


def real(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def plan_of(tensor):
    return rt.RemapLoadPlanner({"out": tensor}).plan()


def bytes_read(plans):
    return sum(plan.bytes_read for plan in plans)


def steps(plans):
    blocks = [block for plan in plans for blocks in plan._schedule.blocks for block in blocks]
    return sum(1 + len(flatten(block.expression, len(block.sources))) for block in blocks)


def kept_bytes(ledger):
    return sum(storage.nbytes() for storage in ledger.kept)


def check(convert, opened, *tensors):
    """Gives the symbolic result, which has eager's bits and leaves the generator where eager does."""
    stored = opened(**{f"w{index}": tensor for index, tensor in enumerate(tensors)})
    torch.manual_seed(0)
    expected, state = convert(*[tensor.clone() for tensor in tensors]), torch.get_rng_state()
    torch.manual_seed(0)
    result = convert(*stored.values())
    assert torch.equal(torch.get_rng_state(), state)
    assert first_difference(result.materialize(), expected) is None
    return result
