"""A sample of random networks. `python -m tests.differential` runs many more."""

from functools import cache

import pytest

from tests.differential.campaign import Checked, Tally, shrunk_failure
from tests.differential.checks import CHECKS, judge, missing_for
from tests.differential.generator import generate

NETWORKS, ONNX_NETWORKS = 30, 4  # PyTorch's exporter takes seconds for each


@cache
def case_of(seed):
    return generate(seed).case()


@pytest.mark.parametrize("name", CHECKS)
def test_random_networks_agree(name):
    if missing := missing_for(name):
        pytest.skip(f"needs {', '.join(missing)}")
    tally = Tally()
    for seed in range(ONNX_NETWORKS if name.startswith("onnxruntime") else NETWORKS):
        verdict = judge(name, case_of(seed))
        assert verdict.outcome != "failed", shrunk_failure(generate(seed), name, verdict.kind)
        tally.add(seed, Checked(name, verdict))
    assert (tally.problems(), tally.outcomes[name]["agreed"] > 0) == ([], True)
