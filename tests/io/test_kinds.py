"""A file of another kind is named for what it is, wherever it is given."""

import gzip
import io
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save, save_file
from torch import nn

import bitwright as bw
from bitwright.io.images import Framing, find_images
from bitwright.io.labels import read_labels
from bitwright.io.weights import load_weights
from bitwright.nnie import Simulator
from bitwright.nnie.dumps import Dumps, compare_dumps
from tests.nnie.test_caffe_fields import CFG, CONV, conv, write


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zipped(*names):
    def write(file):
        with zipfile.ZipFile(file, "w") as archive:
            for name in names:
                archive.writestr(name, "0")

    return written(write)


def tarred(file):
    with tarfile.open(fileobj=file, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("last.pth"))


FILES = {
    "Git LFS pointer.*git lfs pull": b"version git-lfs/spec/v1\noid sha256:00\nsize 12\n",
    "a web page": b"\n<!DOCTYPE html>\n<html><body>404 <img src=a.png></body></html>",
    "it is empty": b"",
    "zeros": bytes(5000),
    "cut short": zipped("a/data.pkl")[:60],
    "Keras or HDF5": b"\x89HDF\r\n\x1a\n" + bytes(99),
    "a Keras": zipped("config.json", "model.weights.h5"),
    "NumPy file": written(lambda file: np.savez(file, np.ones(2))),
    "a NumPy": written(lambda file: np.save(file, np.ones(2))),
    "an archive": zipped("run/last.pth"),
    "archive. Unpack": written(tarred),
    "Unpack it": gzip.compress(b"weights"),
    "index of a sharded": b'{"metadata": {}, "weight_map": {"fc.bias": "model-00001-of-00002.safetensors"}}',
    "spreadsheet.*CSV": zipped("[Content_Types].xml", "xl/workbook.xml"),
    "a spreadsheet": b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(99),
    "HEIC": b"\0\0\0\x18ftypheic" + bytes(99),
    "a Darknet cfg": b"[net]\nbatch=1\n",
}


def simulate(path):
    list(Simulator(path.with_name("net.cfg")).calibration_inputs())


def from_onnx(path):
    pytest.importorskip("onnx_ir")
    bw.load(path)


READERS = {
    "last.pth": lambda path: load_weights(nn.Linear(1, 1), path),
    "model.onnx": from_onnx,
    "model.pt": bw.load,
    "labels.csv": lambda path: read_labels(path, path.parent),
    "a.png": lambda path: Framing(3, 7, 7).load(path),
    "photos": find_images,
    **dict.fromkeys(["net.cfg", "net.prototxt", "net.caffemodel", "list.txt", "mean.txt"], simulate),
    "cnn_net_tree.dot": lambda path: Dumps(path.parent),
    "y_weight.hex": lambda path: compare_dumps(path.with_name("net.cfg"), path.parent),
}


@pytest.mark.parametrize("name", READERS)
def test_each_reader_names_each_kind(tmp_path, name):
    write(tmp_path, conv(), y=CONV).write_text(CFG + "[norm_type] 2\n[mean_file] mean.txt")
    texts = {"list.txt": "a.pgm", "a.pgm": "P2 1 1 255 0 ", "y_weight.hex": "0", "cnn_net_tree.dot": 'label="y\\n"'}
    for each, text in texts.items():
        (tmp_path / each).write_text(text)
    for message, data in FILES.items():
        (tmp_path / name).write_bytes(data)
        with pytest.raises(bw.BitwrightError, match=f"{name} as .*{message}"):
            READERS[name](tmp_path / name)


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("TorchScript", lambda path: torch.jit.trace(nn.Linear(1, 1), torch.ones(1)).save(path)),
        ("torch.export", lambda path: path.write_bytes(zipped("m/archive_format", "m/models/model.json"))),
        ("an ONNX model", lambda path: path.write_bytes(b"\x08\x0a\x12\x07pytorch\x1a\x042.11")),
        ("a caffemodel", lambda path: write(path.parent, "", y=CONV).with_suffix(".caffemodel").rename(path)),
        ("a folder", lambda path: path.mkdir()),
        ("a link to a missing file", lambda path: path.symlink_to("gone")),
    ],
)
def test_another_form_of_a_model_is_not_taken_for_weights(tmp_path, message, make):
    make(tmp_path / "last.pt")
    with pytest.raises(bw.BitwrightError, match=message):
        load_weights(nn.Linear(1, 1), tmp_path / "last.pt")


def test_one_shard_is_not_blamed_on_the_architecture(tmp_path):
    save_file({"bias": torch.ones(1)}, path := tmp_path / "model-00002-of-00002.safetensors")
    with pytest.raises(bw.BitwrightError, match="one piece of a sharded checkpoint"):
        load_weights(nn.Linear(1, 1), path)


def test_our_own_kinds_in_the_wrong_place(tmp_path):
    write(tmp_path, conv(), y=CONV)
    for name, message in [("net.prototxt", "it is a prototxt"), ("net.caffemodel", "it is a caffemodel")]:
        with pytest.raises(bw.BitwrightError, match=message):
            Simulator(tmp_path / name)
    (tmp_path / "net.caffemodel").write_bytes(save({"bias": torch.ones(1)}))
    with pytest.raises(bw.BitwrightError, match="belongs in --weights"):
        Simulator(tmp_path / "net.cfg")
