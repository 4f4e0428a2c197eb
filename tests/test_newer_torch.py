"""With a private name of torch's gone, the same values come by another route, or only one feature fails, clearly."""

import contextlib
import copy
import importlib
import importlib.util
import inspect
import pkgutil
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn

import bitwright as bw
from bitwright import torch_internals
from bitwright.runtime.install import uninstall
from bitwright.torch_internals import aot, autograd, dynamo, parallel
from bitwright.torch_internals.lookup import TorchVersionError
from tests.models import Net, calibrated, conv, gradients, images, loss_of, unit

PACKAGE = torch_internals.__name__
CLEAR = "needs a private part of PyTorch.*Upgrade bitwright"


def network(reentrant=None):
    def forward(m, x):
        if reentrant is None or not m.training:
            return m.b(m.a(x))
        return torch.utils.checkpoint.checkpoint(m.b, m.a(x), use_reentrant=reentrant)

    return Net(forward, a=unit(3), b=Net(lambda m, x: F.relu(m.c(x)) + x, c=conv()))


def trained(reentrant=None):
    torch.manual_seed(0)
    model = calibrated(network(reentrant), x := images()).train()
    for _ in range(2):
        loss_of(model(x)).backward()
    return gradients(model)


def compressed():
    torch.manual_seed(0)
    model = network()
    with bw.compress_activations(seed=0) as compressor:
        loss_of(model(images())).backward()
    return gradients(model), compressor.summary().after


FEATURES = {
    "rounding": lambda: bw.fake_quantize(torch.arange(9.0), bw.GFPQ()),
    "training": trained,
    "checkpointing": lambda: trained(reentrant=False),
    "compression": compressed,
}


@pytest.fixture(scope="module")
def expected():
    return {name: feature() for name, feature in FEATURES.items()}


def failing(expected):
    """Return the features that refuse to run. The others must give what they always did."""
    found = set()
    for name, feature in FEATURES.items():
        try:
            torch.testing.assert_close(feature(), expected[name], rtol=0, atol=0)
        except TorchVersionError:
            found.add(name)
    return found


def remove(patch, path):
    home, _, name = path.rpartition(".")
    patch.delattr(pkgutil.resolve_name(home), name)


def import_without(monkeypatch, *paths):
    """Import the package anew while torch lacks these names, and make the library use that copy.

    They come back afterwards, since torch's own code would have followed a renaming.
    """
    for feature in ("prepare", "calibrate", "compress_activations"):
        getattr(bw, feature)
    old = {name: each for name, each in sys.modules.items() if name.startswith(PACKAGE)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bw, "torch_internals", torch_internals)
        for name in old.keys() - {f"{PACKAGE}.lookup"}:
            patch.delitem(sys.modules, name)
        for path in paths:
            remove(patch, path)
        new = importlib.import_module(PACKAGE)
    users = [each for name, each in sys.modules.items() if name.startswith("bitwright.") and name not in old]
    for user in users:
        for name in torch_internals.__all__:
            if vars(user).get(name) is getattr(torch_internals, name):
                monkeypatch.setattr(user, name, getattr(new, name))
    return new


AT_IMPORT = {
    "torch.nn.modules.batchnorm._BatchNorm": set(),
    "torch.nn.modules.conv._ConvNd": set(),
    "torch.nn.modules.dropout._DropoutNd": set(),
    "torch._C._is_tracing": set(),
    "torch._C._current_graph_task_id": set(),
    "torch._C._dynamo.eval_frame.get_eval_frame_callback": set(),
    "torch._C._dynamo.eval_frame.set_code_exec_strategy": set(),
    "torch._C._dynamo.eval_frame._FrameAction": set(),
    "torch._C._dynamo.eval_frame._FrameExecStrategy": set(),
    "torch.utils._python_dispatch._disable_current_modes": set(),
    "torch._C.DisableTorchFunction": set(),
    "torch._C._autograd._top_saved_tensors_default_hooks": {"checkpointing"},
    "torch._C._autograd._get_sequence_nr": {"compression"},
}


@pytest.mark.parametrize("path", AT_IMPORT)
def test_a_name_that_is_gone_at_import_costs_only_its_feature(path, expected, monkeypatch):
    import_without(monkeypatch, path)
    assert failing(expected) == AT_IMPORT[path]


IMPORTS = """
import pkgutil, sys, torch
for path in sys.argv[1:]:
    home, _, name = path.rpartition(".")
    delattr(pkgutil.resolve_name(home), name)
import actnn, nnieqat, bitwright
[getattr(bitwright, name) for name in bitwright.__all__]
print(bitwright.fake_quantize(torch.tensor([4.0]), bitwright.GFPQ()).item())
"""


def test_everything_imports_with_all_of_them_gone():
    done = subprocess.run([sys.executable, "-c", IMPORTS, *AT_IMPORT], capture_output=True, text=True)
    assert done.stdout == "4.0\n", done.stderr


@pytest.mark.parametrize("name", ["tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"])
def test_a_missing_function_for_nested_values_fails_when_it_is_called(name, monkeypatch):
    new = import_without(monkeypatch, f"torch.utils._pytree.{name}")
    with pytest.raises(bw.BitwrightError, match=f"private part.*{name} is missing"):
        getattr(new, name)([1])


def test_the_stream_comes_by_the_public_route(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=100 + device))
    names = [f"torch._C.{name}" for name in ("_cuda_getDevice", "_cuda_getCurrentRawStream") if hasattr(torch._C, name)]
    new = import_without(monkeypatch, *names)
    assert new.current_stream(new.current_device()) == 103


def test_backward_and_the_compiler_are_noticed_by_other_routes(monkeypatch):
    new = import_without(
        monkeypatch, "torch._C._current_graph_task_id", "torch._C._dynamo.eval_frame.get_eval_frame_callback"
    )
    seen, x = [(new.in_backward(), new.dynamo_is_watching())], torch.ones(1, requires_grad=True)

    @torch.compiler.disable(recursive=False)
    def note(x):
        seen.append((new.in_backward(), new.dynamo_is_watching()))

    x.register_hook(lambda grad: seen.append((new.in_backward(), new.dynamo_is_watching())))
    x.sum().backward()
    torch.compile(lambda x: note(x + 1), backend="eager")(x)
    assert seen == [(False, False), (True, False), (False, True)]


@pytest.mark.parametrize(
    "name",
    [
        "_select_conv_backend",
        "_get_cudnn_enabled",
        "_get_cudnn_benchmark",
        "_get_cudnn_deterministic",
        "_get_deterministic_algorithms",
        "cudnn_convolution",
    ],
)
def test_a_convolution_does_without_its_short_cut(name, monkeypatch):
    x, weight, geometry = images(), torch.randn(4, 3, 3, 3), ((1, 1), (1, 1), (1, 1), False, (0, 0), 1)
    monkeypatch.setattr(torch._C, "_select_conv_backend", lambda *args: SimpleNamespace(name="Cudnn"))
    monkeypatch.delattr(torch._C if name[0] == "_" else torch, name)
    shortcut = torch_internals.cudnn_shortcut(x, weight, *geometry)
    assert shortcut is None or torch.equal(shortcut(x, weight), F.conv2d(x, weight, padding=1))


def test_unknown_hooks_take_the_slow_route_to_the_same_values(expected, monkeypatch):
    monkeypatch.setattr(torch_internals.modules, "_module", SimpleNamespace())
    assert (torch_internals.has_hooks(nn.ReLU()), failing(expected)) == (True, set())


def test_a_modules_tensors_and_wrappers_are_found_under_other_names():
    norm = nn.BatchNorm2d(2)
    public = SimpleNamespace(named_parameters=norm.named_parameters, named_buffers=norm.named_buffers)
    found = torch_internals.own_tensors([(public, "bias", True), (public, "running_var", False), (public, "x", True)])
    assert list(map(id, found)) == list(map(id, [norm.bias, norm.running_var, None]))
    wrapper = torch.compile(norm)
    wrapper._modules["_inner"] = wrapper._modules.pop("_orig_mod")
    assert torch_internals.compiled_original(wrapper) is norm

    model = copy.deepcopy(bw.prepare(network(), images()))
    (hook,) = model._load_state_dict_pre_hooks.values()
    hook.function = vars(hook).pop("hook")
    uninstall(model)
    assert not model._load_state_dict_pre_hooks


BARE = SimpleNamespace(is_inference=bool)
CALLS = {
    "_version": lambda: torch_internals.version(BARE),
    "_base": lambda: torch_internals.view_base(BARE),
    "_sequence_nr": lambda: torch_internals.node_number(BARE),
    "_saved_stride": lambda: torch_internals.saved_value(BARE, "stride"),
    "_raw_saved_input": lambda: torch_internals.packed_in(BARE, "input"),
    "data": lambda: torch_internals.packed_in(SimpleNamespace(_raw_saved_input=BARE), "input"),
    "_scaled_dot_product_other": lambda: torch_internals.fused_attention("other")(),
    "_get_fsdp_state": lambda: parallel.fsdp_peers([BARE]),
    "_schema": lambda: aot.named_arguments(SimpleNamespace(target=BARE)),
    "node": lambda: aot.size_hint(BARE),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_missing_attribute_is_named(name):
    with pytest.raises(bw.BitwrightError, match=f"private part.*{name}.*Upgrade"):
        CALLS[name]()


AT_USE = {
    "torch._C._accelerator_setAllocatorSettings": torch_internals.use_expandable_segments,
    "torch.nn.parallel.DistributedDataParallel._get_active_ddp_module": parallel.ddp_peers,
    "torch.nn.Module._replicate_for_data_parallel": lambda: torch_internals.on_replicas(nn.ReLU(), print),
    "torch._dynamo.variables.torch.get_overridable_functions": lambda: torch_internals.show_to_modes_when_traced([]),
    "torch._guards.detect_fake_mode": lambda: aot.traced_call(print, (), {}),
    "torch._dispatch.python.enable_python_dispatcher": lambda: aot.traced_call(print, (), {}),
    **{
        f"torch._functorch._aot_autograd.{name}": aot._intercept_partitions.__wrapped__
        for name in (
            "graph_compile.maybe_inline_graph_saved_tensors_hooks",
            "autograd_cache.check_cacheable",
            "autograd_cache.BypassAOTAutogradCache",
            "utils.top_saved_tensors_hooks",
        )
    },
}


@pytest.mark.parametrize("path", AT_USE)
def test_a_name_that_is_gone_when_it_is_used_is_named(path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    remove(monkeypatch, path)
    with pytest.raises(bw.BitwrightError, match=f"private part.*{path.rpartition('.')[2]}.*Upgrade"):
        AT_USE[path]()


def test_sharding_is_told_by_a_public_name(monkeypatch):
    from torch.distributed.fsdp import FSDPModule

    monkeypatch.delattr(FSDPModule, "_get_fsdp_state")
    assert parallel.is_sharded(object.__new__(type("Sharded", (FSDPModule, nn.ReLU), {})))


def test_compression_refuses_nodes_that_show_nothing(monkeypatch):
    monkeypatch.setattr(torch.autograd.function, "BackwardCFunction", object)
    with pytest.raises(bw.BitwrightError, match=CLEAR):
        torch_internals.saved_slots(type("Renamed", (), {}))


def test_attention_whose_mask_has_another_name_is_not_run_again_without_it(monkeypatch):
    slots = autograd.saved_slots
    monkeypatch.setattr(autograd, "saved_slots", lambda kind: [each for each in slots(kind) if each != "attn_mask"])
    x = torch.randn(2, 4, 32, 16, requires_grad=True) * 2
    with pytest.raises(bw.BitwrightError, match=r"exact=.*attn_mask"), bw.compress_activations():
        F.scaled_dot_product_attention(x, x, x, torch.randn(32, 32))


@pytest.mark.parametrize("gone", ["_cannot_skip", "_partition"])
def test_compressing_a_compiled_model_fails_clearly_and_others_compile(gone, monkeypatch):
    if gone == "_cannot_skip":
        monkeypatch.setattr(dynamo, gone, AttributeError("_FrameAction"))
        monkeypatch.setattr(aot, "_intercept_partitions", aot._intercept_partitions.__wrapped__)
    else:
        monkeypatch.setattr(aot, gone, lambda other_arguments: None)
    torch.compiler.reset()
    compiled, x = torch.compile(lambda x: x.sin(), backend="aot_eager"), torch.ones(3, requires_grad=True)
    with pytest.raises(bw.BitwrightError, match=f"compiled model {CLEAR}"), bw.compress_activations():
        compiled(x)
    assert torch.equal(compiled(x), x.sin())


def test_marks_that_the_compiler_ignores_do_not_pass_unseen():
    seen = []
    apart = torch_internals.breaks_graph(lambda: seen.append(torch.compiler.is_dynamo_compiling()))
    early = torch_internals.run_while_tracing(lambda: None)
    del apart._torchdynamo_disable, early._dynamo_marked_constant
    torch.compile(lambda x: (apart(), x + 1), backend="eager")(torch.ones(1))
    assert seen == [False]
    with pytest.raises(Exception, match="_dynamo_marked_constant"):
        torch.compile(lambda x: (early(), x + 1), backend="eager", fullgraph=True)(torch.ones(1))


@contextlib.contextmanager
def checkpoint_with(*renamings):
    """Put in place a `torch.utils.checkpoint` whose source has these words changed."""
    source = inspect.getsource(torch.utils.checkpoint)
    for word in renamings:
        source = re.sub(rf"\b{word}\b", f"{word}_renamed", source)
    module = importlib.util.module_from_spec(torch.utils.checkpoint.__spec__)
    exec(compile(source, module.__file__, "exec"), vars(module))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.utils, "checkpoint", module)
        yield


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_are_found_under_other_locals_or_refused(reentrant):
    before = trained(reentrant)
    with checkpoint_with("gen", "new_frame", "ctx"):
        torch.testing.assert_close(trained(reentrant), before, rtol=0, atol=0)
    with checkpoint_with("run_function", "recompute_fn"), pytest.raises(bw.BitwrightError, match=f"Checkp.*{CLEAR}"):
        trained(reentrant)
