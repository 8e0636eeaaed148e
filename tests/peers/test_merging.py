"""`merge_models` gives the model that mergekit gives when it computes in float32."""

import pytest
import torch
from mergekit.config import MergeConfiguration
from mergekit.merge import MergeOptions, run_merge
from recipe_runs import converted, llama

import regiontensor as rt

pytestmark = pytest.mark.usefixtures("recipe_directory")


@pytest.mark.parametrize(
    "method, weights, parameters",
    [
        ("average", [0.5, 0.3, 0.9], {}),
        ("slerp", [0.7, 0.3], {"t": 0.3}),
        ("task_arithmetic", [0.6, -0.3], {}),
        ("ties", [0.6, 0.3, 1.0], {"density": 0.4}),
    ],
)
def test_against_mergekit(method, weights, parameters):
    has_base = method in ("task_arithmetic", "ties")
    paths = ["in", "a", "b", "c"][: len(weights) + has_base]
    for path in paths:
        llama(directory=path)
    models = [{"model": path, "parameters": {"weight": weight}} for path, weight in zip(paths[has_base:], weights)]
    job = {"merge_method": "linear"} if method == "average" else {"merge_method": method, "base_model": "in"}
    job |= {"models": [{"model": "a"}] if method == "slerp" else models, "parameters": parameters}
    run_merge(MergeConfiguration.model_validate(job), "theirs", MergeOptions(write_model_card=False, quiet=True))
    settings = {"models": paths[1:], "method": method, "weights": weights} | (parameters if method == "ties" else {})
    found = converted("merge_models", takes_config=False, **settings)
    torch.testing.assert_close(found, rt.load(rt.open_checkpoint("theirs")), rtol=0, atol=1e-6)
