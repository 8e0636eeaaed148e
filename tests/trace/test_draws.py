"""Random numbers are drawn again at load time, and not kept."""

import pickle
import threading

import pytest
import torch
from laziness import check, kept_bytes, real

import regiontensor as rt
from regiontensor.distributed.fingerprints import Checksums
from regiontensor.regions.ledger import Ledger
from regiontensor.trace.wrapping import value_of

DRAWS = [
    lambda w: w * torch.bernoulli(torch.full_like(w, 0.5)),
    lambda w: w.masked_fill_(torch.rand_like(w.T).T < 0.5, 0),
    lambda w: w.index_put_((torch.rand_like(w) < 0.5,), torch.tensor(0.0)),
    lambda w: torch.nn.functional.dropout(w.bfloat16(), 0.3),
    lambda w: w + rt.tracing()(torch.randn)(w.shape, generator=torch.Generator().manual_seed(1)),
    lambda w: w * w.sigmoid().bernoulli(),
    lambda w: (w[:, 1:].normal_(), w)[1],
]


@pytest.mark.parametrize("draw", DRAWS)
def test_a_draw_is_replayed_and_not_kept(draw, opened):
    check(draw, opened, real(301, 257))
    with (ledger := Ledger()).open():
        result = draw(rt.RegionTensor.leaf("w", (301, 257), torch.float32))
        assert kept_bytes(ledger) < 10_000 and result.sources() == {"w"}


def test_replaying_leaves_the_generator_alone():
    """Another thread draws meanwhile, and gets the numbers that it would get alone."""
    noise = torch.randn_like(rt.RegionTensor.leaf("w", (1024, 1024), torch.float32))
    expected, state, drawn = noise.materialize(), torch.get_rng_state(), []
    thread = threading.Thread(target=lambda: drawn.extend(torch.rand(1) for _ in range(5000)))
    thread.start()
    assert torch.equal(pickle.loads(pickle.dumps(noise)).materialize(), expected)
    thread.join()
    torch.set_rng_state(state)
    assert drawn == [torch.rand(1) for _ in range(5000)]


def test_ranks_can_tell_that_their_draws_differ():
    w = rt.RegionTensor.leaf("w", (256, 256), torch.float32)
    digests = [torch.manual_seed(seed) and Checksums().of(value_of(torch.rand_like(w)).blocks) for seed in (0, 0, 1)]
    assert digests[0] == digests[1] != digests[2]
