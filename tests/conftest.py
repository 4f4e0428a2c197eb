import gc
import itertools
import os
import tempfile
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
if "PYTEST_XDIST_WORKER_COUNT" in os.environ:
    torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ["PYTEST_XDIST_WORKER_COUNT"])))

# Ultralytics reads these when it is imported. Without them it reports home, and installs what it misses.
os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0")
os.environ["YOLO_CONFIG_DIR"] = (_SETTINGS := tempfile.TemporaryDirectory()).name

import bitwright as bw
from bitwright.cli import main
from bitwright.compress import compressor
from bitwright.kernels.backends import forced_backend

ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the slow variants")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
    elif item.get_closest_marker("thorough") and not item.config.getoption("thorough"):
        pytest.skip("needs --thorough")


@pytest.fixture(autouse=True)
def _quick_collections():
    """`prepare` collects garbage, which would walk all that earlier tests imported and compiled."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _repeatable():
    torch.manual_seed(0)
    compressor._process_block_count = itertools.count()  # or the rounding noise would depend on the tests before
    torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(params=["cpu", ON_GPU])
def device(request):
    """Each device, on its default back end."""
    return request.param


@pytest.fixture(
    params=["reference", "numba", pytest.param("triton", marks=pytest.mark.gpu if torch.cuda.is_available() else ())]
)
def backend_device(request):
    """Forces each back end in turn, and gives the device for its tensors. Without a GPU, Triton is interpreted."""
    if request.param == "triton":
        pytest.importorskip("triton")
    with forced_backend(request.param):
        yield "cuda" if request.param == "triton" and torch.cuda.is_available() else "cpu"


@pytest.fixture(params=[bw.NNIE(), bw.Int8()], ids=["nnie", "int8"])
def target(request, monkeypatch):
    """Each target, which `bw.prepare` then takes by default."""
    monkeypatch.setattr(bw.prepare, "__defaults__", (request.param,))
    return request.param


@pytest.fixture(scope="session")
def outside_data():
    """Finds data that belongs to others, and so is not in the repository."""

    def find(name):
        path = Path(os.environ.get("BITWRIGHT_DATA", "missing")) / name
        if not path.exists():
            pytest.skip(f"set BITWRIGHT_DATA to a folder that holds {name}")
        return path

    return find


@pytest.fixture
def run(capsys):
    """Runs the command, and returns its exit code and all that it printed."""

    def command(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(each) for each in arguments])
        return stop.value.code, "".join(capsys.readouterr())

    return command
