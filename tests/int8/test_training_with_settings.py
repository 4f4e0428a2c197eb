"""The training tests that every target shares, for symmetric, 4-bit and 16-bit settings."""

import pytest

import bitwright as bw
from tests.int8.test_settings import SETTINGS
from tests.qat import test_training_scenarios
from tests.qat.test_training_scenarios import process_group  # noqa: F401 (a fixture of the shared tests)

pytestmark = pytest.mark.usefixtures("target")


@pytest.fixture(params=SETTINGS)
def target(request, monkeypatch):
    monkeypatch.setattr(bw.prepare, "__defaults__", (SETTINGS[request.param],))
    return SETTINGS[request.param]


globals().update(
    {name: test for name, test in vars(test_training_scenarios).items() if name.startswith(("test_", "Test"))}
)
