"""Deferred calls share the read of a stored tensor, unless that would hold a whole model."""

import torch
from laziness import check, plan_of, real

import regiontensor as rt


def test_ties_reads_each_model_once_for_its_calls_and_once_for_the_result(opened):
    def ties(base, *models):
        deltas = [model - base for model in models]
        deltas = torch.stack([d * (d.abs() >= d.abs().flatten().kthvalue(1000).values) for d in deltas])
        agrees = deltas.sign() == deltas.sum(0).sign()
        return base + (deltas * agrees).sum(0) / agrees.sum(0).clamp(min=1)

    result = check(ties, opened, *[real(512, 512, seed=seed) for seed in range(4)])
    assert plan_of(result).bytes_read <= 8 * result.nbytes


def test_two_passes_over_a_model_do_not_hold_it():
    tensors = [rt.RegionTensor.leaf(f"w{index}", (4096, 4096), torch.float32) for index in range(40)]
    total = sum(w.norm() for w in tensors)
    assert plan_of(sum((w / total).norm() for w in tensors)).peak_memory < 5 * tensors[0].nbytes
