"""Checkpoints as training scripts and frameworks write them."""

import argparse
import collections
import dataclasses
import datetime
import enum
import functools
import io
import pickle
import random
import struct
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

import bitwright as bw
from bitwright.io.weights import load_weights
from tests.models import assert_same_state, calibrated, images, randomize_norms


def network():
    body = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))
    return randomize_norms(nn.Sequential(collections.OrderedDict(body=body, head=nn.Conv2d(4, 2, 1))))


def prefixed(state, prefix):
    return {prefix + key: x for key, x in state.items()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "last.ckpt"


def assert_loads(path, trained, model=None):
    load_weights(model := model or network(), path)
    assert_same_state(model.state_dict(), trained.state_dict())


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass(slots=True)
class Run:
    rate: float
    net: object = None


class AttributeDict(dict):
    pass


class History(list):
    pass


class Tagged(torch.Tensor):
    pass


Pair = collections.namedtuple("Pair", "a b")


def odds_and_ends():
    optimizer = torch.optim.Adam((model := network()).parameters())
    model(images()).sum().backward()
    optimizer.step()
    return {
        "optimizer": optimizer.state_dict(),
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2]).state_dict(),
        "whole objects": [optimizer, nn.CrossEntropyLoss(torch.ones(2)), functools.partial(print, 1), network],
        "torch": [torch.__version__, torch.device("cpu"), torch.float16, torch.Size([1]), torch.get_rng_state()],
        "tensors": [torch.eye(2).to_sparse(), torch.ones(2, device="meta"), torch.ones(2, dtype=torch.uint16)],
        "numpy": [np.float64(0.5), np.arange(3), np.array([None]), np.random.default_rng(), np.random.get_state()],
        "python": [Path("runs"), datetime.datetime.now(datetime.UTC), {1}, frozenset([1]), b"\xff", range(2), 1j],
        "containers": [collections.deque([1]), collections.defaultdict(list, a=[1]), History([1]), Pair(1, 2)],
        "config": AttributeDict(args=argparse.Namespace(lr=1), run=Run(0.1), by_colour={Colour.RED: Colour.RED}),
    }


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_weights_load_beside_any_object(path, zipped, protocol):
    trained, others = network(), odds_and_ends()
    if not zipped:
        others["tensors"].pop()  # which torch cannot read back from that format
    content = {**others, "model": trained.state_dict()}
    torch.save(content, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_loads(path, trained)


def test_the_tar_format_of_the_first_model_zoo_loads(path):
    trained = nn.Linear(3, 2, bias=False)

    class Pickler(pickle.Pickler):
        def persistent_id(self, each):
            return "2" if each is trained.weight else None

    Pickler(content := io.BytesIO(), 2).dump({"weight": trained.weight})
    storages = [pickle.dumps(1, 2), pickle.dumps((1, "cpu", torch.FloatStorage), 2), struct.pack("<q", 6)]
    tensors = [pickle.dumps(1, 2), pickle.dumps((2, 1, None), 2), struct.pack("<6q", 2, 2, 3, 3, 1, 0)]
    members = {
        "pickle": content.getvalue(),
        "tensors": b"".join(tensors),
        "storages": b"".join([*storages, trained.weight.detach().numpy().tobytes(), pickle.dumps([], 2)]),
    }
    with tarfile.open(path, "w") as tar:
        for name, data in members.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(member, io.BytesIO(data))
    assert_loads(path, trained, nn.Linear(3, 2, bias=False))


def test_a_tar_file_with_a_link_is_not_unpacked(path, monkeypatch):
    with tarfile.open(path, "w") as tar:
        (member := tarfile.TarInfo("storages")).type, member.linkname = tarfile.SYMTYPE, "elsewhere"
        tar.addfile(member)
    monkeypatch.setattr(tarfile.TarFile, "extract", lambda *_, **__: pytest.fail("unpacked"))
    with pytest.raises(bw.BitwrightError, match="an archive"):
        load_weights(network(), path)


@pytest.mark.parametrize("name", ["serialization._load", "serialization._is_zipfile", "_utils._rebuild_tensor_v2"])
def test_a_torch_without_a_private_name_still_reads_safetensors(path, name, monkeypatch):
    torch.save((trained := network()).state_dict(), path)
    monkeypatch.delattr(f"torch.{name}")
    with pytest.raises(bw.BitwrightError, match=r"^Reading a file from torch\.save needs a private part"):
        load_weights(network(), path)
    save_file(trained.state_dict(), path)
    assert_loads(path, trained)


def other():
    return network().state_dict()


LAYOUTS = {
    "in a tuple": lambda state: (state, {"lr": 1}, 7),
    "in a dataclass": lambda state: Run(0.1, state),
    "in a dict of another class": lambda state: AttributeDict(model=AttributeDict(state)),
    "parameters and subclasses": lambda state: {
        key: nn.Parameter(x) if "weight" in key else x.as_subclass(Tagged) for key, x in state.items()
    },
    "compiled in parts": lambda state: {key.replace("body.", "body._orig_mod."): x for key, x in state.items()},
    "parallel in parts": lambda state: {f"model.{key}".replace(".0.", ".0.module."): x for key, x in state.items()},
    "weighted loss": lambda state: {"state_dict": {**prefixed(state, "model."), "ce.weight": torch.ones(2)}},
    "loss in the module itself": lambda state: {"state_dict": {**state, "criterion.pos_weight": torch.ones(2)}},
    "metrics": lambda state: {
        **prefixed(state, "resnet."),
        "confusion.confmat": torch.eye(2),
        "top1.tp": torch.ones(1),
    },
    "same teacher": lambda state: {**prefixed(other(), "teacher."), **prefixed(state, "student.")},
    "other teacher": lambda state: {**prefixed(state, "cnn._orig_mod."), "teacher.fc.weight": torch.eye(2)},
    "flat average": lambda state: {**prefixed(other(), "ema.module."), **prefixed(state, "model.")},
    "average inside": lambda state: {**state, **prefixed(other(), "model_ema.")},
    "nested average": lambda state: {"params_ema": other(), "params": state, "ema": {"model": other()}},
    "counted by thop": lambda state: {**state, "total_ops": torch.ones(1), "body.total_params": torch.ones(1)},
    "beside the whole model": lambda state: {"model": network(), "state_dict": state},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_model_is_found(path, layout):
    torch.save(LAYOUTS[layout]((trained := network()).state_dict()), path)
    assert_loads(path, trained)


def test_a_wrapper_in_the_model_and_not_in_the_file(path):
    torch.save((trained := network()).state_dict(), path)
    model = network()
    model.body = nn.Sequential(collections.OrderedDict(module=model.body))
    load_weights(model, path)
    assert torch.equal(model.body.module[0].weight, trained.body[0].weight)


def test_the_observers_are_those_of_the_chosen_model(path):
    state = calibrated(network(), images()).state_dict()
    torch.save({**prefixed(state, "model."), **prefixed(other(), "teacher.")}, path)
    assert "settings" in load_weights(network(), path)
    torch.save({**prefixed(other(), "model."), **prefixed(state, "teacher.")}, path)
    assert load_weights(network(), path) == {}


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (lambda state: {**state, "body.2.weight": torch.ones(4)}, "body.2.weight is not in the model"),
        (lambda state: {**state, "pos_embed": torch.ones(4)}, "pos_embed is not in the model"),
        (lambda state: prefixed({**state, "semantic.weight": torch.eye(2)}, "model."), "semantic.weight is not in"),
        (lambda state: {**prefixed(state, "backbone."), "fc.weight": torch.eye(2)}, "more layers beside it: fc"),
        (lambda state: {key: x for key, x in state.items() if key != "head.bias"}, "head.bias is missing"),
        (lambda state: {**state, "head.bias": np.ones(2)}, "head.bias is a pickled numpy"),
        (lambda state: {**prefixed(state, "left."), **prefixed(other(), "right.")}, "several models: left; right"),
        (lambda state: network(), "a whole pickled model, torch.nn.modules.container.Sequential"),
        (lambda state: {"model": network(), "fitness": torch.ones(1)}, "a whole pickled model"),
    ],
)
def test_another_architecture_is_refused_and_nothing_is_loaded(path, layout, message):
    torch.save(layout(other()), path)
    model = network()
    before = {key: x.clone() for key, x in model.state_dict().items()}
    with pytest.raises(bw.BitwrightError, match=message):
        load_weights(model, path)
    assert_same_state(model.state_dict(), before)


def test_unknown_layers_beside_a_whole_model_are_pointed_out(path):
    torch.save({**prefixed((trained := network()).state_dict(), "model."), "probe.weight": torch.eye(2)}, path)
    with pytest.warns(bw.BitwrightWarning, match="layers beside the model: probe"):
        assert_loads(path, trained)


def test_tied_weights(path):
    def tied():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight = model[0].weight
        return model

    save_model(trained := tied(), path)
    assert_loads(path, trained, tied())
    save_file(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).state_dict(), path)
    with pytest.raises(bw.BitwrightError, match=r"1\.weight differs from 0\.weight"):
        load_weights(tied(), path)


class Versioned(nn.Linear):
    _version = 2
    note = None

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata["version"] == 1:
            state[f"{prefix}weight"] = state.pop(f"{prefix}kernel")
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def test_modules_get_their_version_and_extra_state(path):
    trained, model = Versioned(2, 2), Versioned(2, 2)
    trained.note = {"classes": ["cat"]}
    state = nn.ModuleDict({"model": trained}).state_dict()
    state["model.kernel"], state._metadata["model"]["version"] = state.pop("model.weight"), 1
    torch.save(state, path)
    load_weights(model, path)
    assert (torch.equal(model.weight, trained.weight), model.note) == (True, trained.note)


def test_a_lazy_module_takes_its_shape_from_the_file(path):
    torch.save((trained := nn.Linear(3, 2)).state_dict(), path)
    assert_loads(path, trained, nn.LazyLinear(2))


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_nothing_in_a_pickle_is_imported_or_called(path, tmp_path, zipped, monkeypatch):
    class Creates:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    (tmp_path / "settings_of_a_run.py").write_text("class Config: pass")
    monkeypatch.syspath_prepend(tmp_path)
    content = {"model": (trained := network()).state_dict(), "hook": Creates()}
    content["config"] = __import__("settings_of_a_run").Config()
    torch.save(content, path, _use_new_zipfile_serialization=zipped)
    del sys.modules["settings_of_a_run"]
    assert_loads(path, trained)
    path.write_bytes(pickle.dumps(Creates()))
    with pytest.raises(bw.BitwrightError, match=r"a pickle that torch\.save did not write"):
        load_weights(network(), path)
    assert ((tmp_path / "created").exists(), "settings_of_a_run" in sys.modules) == (False, False)


def test_a_container_that_holds_itself_is_searched_once(path):
    content = {"model": (trained := network()).state_dict()}
    content.update(dict.fromkeys(range(1000), content))
    torch.save(content, path)
    assert_loads(path, trained)


@pytest.mark.parametrize("form", ["zip", "legacy", "safetensors"])
def test_a_file_that_is_cut_short_says_so(path, form):
    if form == "safetensors":
        save_file(other(), path)
    else:
        torch.save(other(), path, _use_new_zipfile_serialization=form == "zip")
    data = path.read_bytes()
    for kept in random.Random(0).sample(range(20, len(data)), 20):
        path.write_bytes(data[:kept])
        with pytest.raises(bw.BitwrightError, match="cut short"):
            load_weights(network(), path)


def test_the_record_of_a_class_in_an_old_file_writes_no_patch(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({}, path, _use_new_zipfile_serialization=False)
    file = io.BytesIO(path.read_bytes())
    header = b"".join(pickle.dumps(pickle.load(file), 2) for _ in range(3))
    record = b"(Vmodule\nctorch._utils\n_rebuild_parameter\n}Vdump_patches\nI1\nsbVfile\nVsource\ntQ."
    path.write_bytes(header + record + pickle.dumps([], 2))
    with pytest.raises(bw.BitwrightError, match="no state_dict"):
        load_weights(network(), path)
    assert list(tmp_path.iterdir()) == [path]
