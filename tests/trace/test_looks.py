"""A value that tracing looks at is computed only a few times, and kept only if that is cheap."""

import pytest
import torch
from laziness import bytes_read, kept_bytes, plan_of, real

from regiontensor.distributed.fingerprints import Checksums
from regiontensor.regions.ledger import Ledger
from regiontensor.trace.wrapping import value_of


def test_looks_at_a_maximum_read_once_and_change_nothing_else(opened, plans):
    w = opened(w=real(512, 512))["w"]
    largest = w.abs().max()
    before = Checksums().of(value_of(w / largest).blocks)
    assert largest > 0 and largest.isfinite() and largest.item() == real(512, 512).abs().max()
    assert bytes_read(plans) == w.nbytes == plan_of(w / largest).bytes_read
    assert largest.sources() == {"w"} and Checksums().of(value_of(w / largest).blocks) == before


@pytest.mark.parametrize("reduce", [lambda w: w.amax(1), lambda w: w.amax(0), lambda w: w.sum(1), torch.sigmoid])
def test_many_items_of_one_result_compute_it_a_few_times(reduce, opened, plans):
    found, expected = reduce(opened(w=real(400, 512))["w"]).flatten(), reduce(real(400, 512)).flatten()
    assert [found[index].item() for index in range(400)] == expected[:400].tolist()
    assert bytes_read(plans) <= 3 * 400 * 512 * 4


def test_a_loop_of_looks_stops_planning_and_sees_writes(opened, plans):
    scale, expected = (w.abs().amax(1) / 448 for w in (opened(w=real(400, 512))["w"], real(400, 512)))
    before = Checksums().of(value_of(scale).blocks)
    assert [scale[index].item() for index in range(400)] == expected.tolist() and len(plans) < 50
    assert scale.sources() == {"w"} and Checksums().of(value_of(scale).blocks) == before
    scale[1::2] *= 2
    expected[1::2] *= 2
    assert scale.tolist() == expected.tolist()


def test_a_look_at_a_shard_of_scales_reads_only_that(opened, plans):
    w = opened(w=real(4096, 1024))["w"]
    assert w.abs().amax(1)[:512].tolist() == real(4096, 1024).abs().amax(1)[:512].tolist()
    assert bytes_read(plans) == w.nbytes // 8


def test_checking_a_result_does_not_keep_it(opened):
    w = opened(w=real(512, 512))["w"]
    with (ledger := Ledger()).open():
        merged = w.add_(w[:, :4] @ w[:4])
        assert not merged.isnan().any() and not merged.isinf().any()
        assert merged.half().sources() == {"w"} and kept_bytes(ledger) == 0
