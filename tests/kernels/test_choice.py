"""A back end that cannot work gives way to plain torch, with one warning that names the cause and the cure."""

import contextlib
import os
import subprocess
import sys
import sysconfig
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import bitwright as bw
from bitwright.kernels import backends, choice
from bitwright.kernels.backends import backend_for, backend_name, forced_backend
from tests.models import TinyResNet, calibrated, gradients, images, loss_of

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _nothing_chosen(monkeypatch):
    monkeypatch.setattr(choice, "_chosen", {})
    monkeypatch.setattr(choice, "_warned", set())
    monkeypatch.setattr(backends, "_by_device", {})


@contextlib.contextmanager
def one_warning(text):
    with pytest.warns(bw.BitwrightWarning, match=f"plain torch.*{text}") as caught:
        yield
    assert [each.category for each in caught].count(bw.BitwrightWarning) == 1


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A sound machine with two GPUs, up to Triton's compiler, which `builds` stands in for."""
    pytest.importorskip("triton")
    from bitwright.kernels.gpu import launch, probing

    machine = SimpleNamespace(capabilities=[(9, 0), (8, 6)], builds=lambda: None)
    (tmp_path / "Python.h").touch()
    monkeypatch.setitem(sysconfig.get_config_vars(), "INCLUDEPY", str(tmp_path))
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: machine.capabilities[index])
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(probing, "INTERPRETED", False)
    monkeypatch.setattr(launch, "_load", lambda *args: machine.builds())
    return machine


def test_a_sound_machine_gets_triton_with_no_warning(machine):
    assert [backend_name(each) for each in ("cuda", "cuda:1", "cpu", "meta")] == ["triton"] * 2 + ["numba", "reference"]


@pytest.mark.parametrize(
    ("fault", "text"),
    [
        ("headers", "Python.h.*python3-dev"),
        ("compiler", "C compiler.*Install gcc"),
        ("libcuda", "libcuda.*TRITON_LIBCUDA_PATH"),
        ("disk", "No space.*TRITON_CACHE_DIR"),
        ("missing", "Triton cannot be loaded.*Install"),
        ("old", "3.1.0 is older.*Install"),
        ("unknown", "PTX is too new.*driver"),
    ],
)
def test_triton_that_cannot_work_warns_once(fault, text, machine, monkeypatch, tmp_path):
    errors = {
        "libcuda": AssertionError("libcuda.so cannot found!"),
        "disk": OSError(28, "No space left on device"),
        "unknown": RuntimeError("many\nlines\nPTX is too new"),
    }
    machine.builds = raising(errors.get(fault, subprocess.CalledProcessError(1, "gcc")))
    if fault == "headers":
        (tmp_path / "Python.h").unlink()
    elif fault == "compiler":
        monkeypatch.setenv("CC", str(tmp_path / "cc"))
    elif fault == "missing":
        monkeypatch.setitem(sys.modules, "triton", None)
    elif fault == "old":
        monkeypatch.setattr("triton.__version__", "3.1.0")
    with one_warning(text):
        assert {backend_name(each) for each in ("cuda", "cuda:1", "cuda")} == {"reference"}


def test_an_old_gpu_is_not_tried_and_leaves_the_new_one_its_kernels(machine):
    machine.capabilities[1] = (6, 1)
    assert backend_name("cuda:0") == "triton"
    machine.builds = raising(SystemExit("LLVM ERROR"))
    with one_warning("capability 6.1"):
        assert backend_for(SimpleNamespace(device=torch.device("cuda", 1))) is None
    assert backend_for(SimpleNamespace(device=torch.device("cuda", 0))).__name__.endswith("gpu")


def test_a_useless_triton_cache_is_left_aside_for_our_kernels_alone(machine, monkeypatch, tmp_path):
    import triton

    monkeypatch.setenv("TRITON_CACHE_DIR", folder := str(tmp_path / "Python.h" / "cache"))
    machine.builds = lambda: Path(triton.knobs.cache.dir, "entry").mkdir(exist_ok=True)
    assert (backend_name("cuda"), triton.knobs.cache.dir, os.environ["TRITON_CACHE_DIR"]) == ("triton", folder, folder)


@pytest.mark.parametrize("fault", ["ImportError", "NUMBA_DISABLE_JIT"])
def test_numba_that_cannot_work_warns_once(fault, monkeypatch, tmp_path):
    x = images()
    with forced_backend("numba"):
        expected = bw.fake_quantize(x, bw.GFPQ())
    if fault == "ImportError":
        (tmp_path / "numba.py").write_text("raise ImportError('Numba needs NumPy 2.1 or less')")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "numba")
    else:
        monkeypatch.setattr("numba.config.DISABLE_JIT", 1)
    with one_warning("NumPy 2.1 or less.*pip install" if fault == "ImportError" else fault):
        assert all(torch.equal(bw.fake_quantize(x, bw.GFPQ()), expected) for _ in range(2))


def trained(device="cpu"):
    """The gradients of fused steps for both targets, and of a compressed one."""
    torch.manual_seed(0)
    x, found = images(4, 32, device), []
    for target in (bw.NNIE(), bw.Int8(), None):
        model = TinyResNet().to(device, memory_format=torch.channels_last)
        model = calibrated(model, x, target=target).train() if target else model
        for _ in range(2):
            with contextlib.nullcontext() if target else bw.compress_activations(8, adaptive=True, seed=0):
                loss_of(model(x)).backward()
        found.append(gradients(model))
    return found


def on_cpu(error):
    error.device = torch.device("cpu")
    return error


@pytest.fixture(scope="module")
def in_plain_torch():
    with forced_backend("reference"):
        return trained()


@pytest.mark.parametrize(
    "kernel",
    [
        "round_weights_into",
        "channel_scales_into",
        "epilogue_into",
        "gate_gradient",
        "pack_into",
        "partial_sums",
        "unfold_into",
        "unpack_into",
    ],
)
def test_a_kernel_that_fails_to_build_later_gives_way_in_that_call(kernel, in_plain_torch):
    """As when the cache served the probe, on a machine with no compiler."""

    def fail(*args):
        raise on_cpu(choice.BuildError(0))

    backends._by_device[torch.device("cpu")] = SimpleNamespace(**{kernel: fail})
    with one_warning("Triton"):
        torch.testing.assert_close(trained(), in_plain_torch, rtol=0, atol=0)


def test_the_first_choice_may_come_under_the_compiler(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    compiled = torch.compile(lambda x: bw.fake_quantize(x, bw.GFPQ()), backend="eager", fullgraph=True)
    with one_warning("Numba"):
        assert torch.equal(compiled(x := images()), bw.fake_quantize(x, bw.GFPQ()))


def test_a_launcher_of_another_shape_is_not_called_directly(monkeypatch):
    from bitwright.torch_internals import cuda

    monkeypatch.setattr(cuda, "current_device", int)
    monkeypatch.setattr(cuda, "current_stream", int)
    calls = []
    known = SimpleNamespace(run=lambda *args: calls.append(args), function=1, packed_metadata=2)
    assert (cuda.triton_launcher(known, (16,))[0], calls[0][0]) == (known.run, 0)
    for other in (SimpleNamespace(run=known.run), SimpleNamespace(**vars(known) | {"run": lambda grid: None})):
        assert cuda.triton_launcher(other, (16,)) is None


# On a GPU, with Triton itself.


@pytest.mark.gpu
def test_a_repeated_launch_goes_straight_to_the_compiled_kernel():
    from bitwright.kernels.gpu import sums

    parts = torch.randn(7, 24, device="cuda")
    for _ in range(2):
        torch.testing.assert_close(sums.sum_parts(parts), parts.sum(0))
    assert sums._launch(7, 24, parts.get_device()).direct is not None


@pytest.mark.gpu
def test_the_probe_neither_waits_nor_disturbs_a_capture(monkeypatch, tmp_path):
    from bitwright.kernels.gpu import probing

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(probing._probe, "functions", [probing._probe._jit()])
    x, graph = images(device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        try:
            torch.cuda.set_sync_debug_mode("error")
            assert backend_for(x) is not None
        finally:
            torch.cuda.set_sync_debug_mode("default")
        y = x + 1
    graph.replay()
    assert (torch.equal(y, x + 1), bool(list(tmp_path.rglob("*.cubin")))) == (True, True)


@pytest.mark.gpu
def test_kernels_are_launched_directly():
    from bitwright.kernels.gpu.affine import _qparams_launch

    launch = _qparams_launch.__wrapped__(4, 255, False)
    out, ends = torch.zeros(2, 4, 4, device="cuda"), torch.ones(4, device="cuda")
    for each in out:
        launch(each, -ends, ends)
    assert (launch.direct is not None, torch.equal(*out), bool(out.any())) == (True, True, True)


def report_training():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = trained("cuda")
    assert all(grad is None or grad.isfinite().all() for grads in found for grad in grads.values())
    print(backend_name("cuda"), *[each.message for each in caught if each.category is bw.BitwrightWarning], sep="\n")


def report_rounding():
    warnings.simplefilter("error", bw.BitwrightWarning)
    x = images()
    assert torch.equal(bw.fake_quantize(x.cuda(), bw.GFPQ()).cpu(), bw.fake_quantize(x, bw.GFPQ()))
    print(backend_name("cuda"))


def in_new_process(function, **variables):
    command = [sys.executable, "-c", f"from tests.kernels.test_choice import {function}; {function}()"]
    environment = os.environ | {name: str(each) for name, each in variables.items()}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_training_on_a_gpu_whose_compiler_fails(cache, tmp_path):
    if cache == "warm":
        assert in_new_process("report_rounding", TRITON_CACHE_DIR=tmp_path) == ["triton"]
    name, *warned = in_new_process("report_training", TRITON_CACHE_DIR=tmp_path, CC="false")
    # Some versions of Triton need no compiler once their one launcher is cached.
    assert (name, len(warned)) == ("reference", 1) or (cache, name, warned) == ("warm", "triton", [])


@pytest.mark.gpu
def test_a_gpu_keeps_triton_with_a_damaged_or_unwritable_cache(tmp_path):
    assert in_new_process("report_rounding", TRITON_CACHE_DIR=tmp_path) == ["triton"]
    for file in (binaries := list(tmp_path.rglob("*.cubin"))):
        file.write_bytes(bytes(file.stat().st_size))
    for folder in (tmp_path, binaries[0] / "cache"):
        assert in_new_process("report_rounding", TRITON_CACHE_DIR=folder) == ["triton"]
