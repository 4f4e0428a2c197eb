"""Files as users have them: odd images, Windows text, and damage."""

import random
import re
import struct
import subprocess
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from PIL import Image
from torch import nn

import bitwright as bw
from bitwright.errors import ArgumentError
from bitwright.io import images
from bitwright.io.files import MIB, read_text
from bitwright.io.images import Framing, evenly, find_images
from bitwright.io.staging import staged
from bitwright.nnie import Preprocess, Simulator, caffe
from bitwright.nnie.caffe import read_blob, read_caffemodel, read_prototxt
from bitwright.nnie.config import read_config
from bitwright.nnie.dumps import compare_dumps
from bitwright.nnie.fixed_point import to_fixed_point
from tests.models import Net, conv

ORANGE = (200, 100, 50)


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.png", Image.new("L", (9, 7), 77), (77,) * 3),
        ("grey_alpha.png", Image.new("LA", (9, 7), (77, 255)), (77,) * 3),
        ("alpha.png", Image.new("RGBA", (9, 7), (*ORANGE, 128)), ORANGE),
        ("print.jpg", Image.new("CMYK", (9, 7), (55, 155, 205, 0)), ORANGE),
        ("palette.gif", Image.new("RGB", (9, 7), ORANGE), ORANGE),
        *(
            (f"deep.{suffix}", Image.fromarray(np.full((7, 9), 77 * 257, np.uint16)), (77,) * 3)
            for suffix in ("png", "tif", "pgm")
        ),
    ],
)
def test_image_modes(name, image, colour, tmp_path):
    image.save(tmp_path / name)
    loaded = Framing(3, 8, 10).load(tmp_path / name)
    assert (loaded.shape, loaded.dtype) == ((3, 8, 10), torch.uint8)
    assert (loaded - torch.tensor(colour).reshape(3, 1, 1)).abs().max() <= 1
    assert Framing(1, 8, 10, crop=0.875).load(tmp_path / name).shape == (1, 8, 10)


def test_exif_rotation(tmp_path):
    stored, exif = np.arange(6, dtype=np.uint8).reshape(2, 3), Image.Exif()
    exif[0x0112] = 6  # a quarter turn clockwise
    Image.fromarray(stored).save(tmp_path / "phone.png", exif=exif)
    assert Framing(1, 3, 2).load(tmp_path / "phone.png").tolist() == [[[3, 0], [4, 1], [5, 2]]]


def test_folder_with_odd_names_and_strays(tmp_path):
    wanted = [tmp_path / name for name in ("A.JPG", "with space/b c.Png", "图片/子目录/猫.jpeg")]
    strays = [tmp_path / name for name in ("Thumbs.db", "._A.JPG", "__MACOSX/a.jpg", ".cache/a.png", "x.jpg/a.txt")]
    for path in wanted + strays:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), ORANGE).save(path, "PNG")
    (tmp_path / "with space" / "loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == wanted
    assert all(Framing(3, 8, 8).load(path)[:, 0, 0].tolist() == list(ORANGE) for path in wanted)


def test_evenly_covers_the_list():
    assert evenly(list(range(100)), 4) == [0, 25, 50, 75]
    assert evenly([1, 2], 4) == [1, 2]


@pytest.mark.parametrize("kept", [0, 20, 2000])
def test_corrupt_image_is_named(kept, tmp_path):
    path = tmp_path / "坏 1.png"
    images.save_image(torch.randint(0, 256, (3, 64, 64), dtype=torch.uint8), path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ArgumentError, match=path.name):
        Framing(3, 8, 8).load(path)


def test_folder_and_image_limits(tmp_path):
    with pytest.raises(ArgumentError, match="holds no images"):
        find_images(tmp_path)
    tmp_path.joinpath(*"d" * (images.MAX_DEPTH + 1)).mkdir(parents=True)
    with pytest.raises(ArgumentError, match="32 levels"):
        find_images(tmp_path)
    (tmp_path / "huge.pgm").write_bytes(b"P5 13000 13000 255 ")
    with pytest.raises(ArgumentError, match="over 150,000,000 pixels"):
        Framing(1, 8, 8).load(tmp_path / "huge.pgm")


def test_staged_restores_all_if_one_move_fails(tmp_path, monkeypatch):
    (tmp_path / "a").write_text("old")
    rename = type(tmp_path).rename

    def failing(source, destination):
        if destination == tmp_path / "b":
            raise PermissionError(13, "Permission denied")
        return rename(source, destination)

    def write():
        with staged(tmp_path) as stage:
            for name in "ab":
                (stage / name).write_text("new")

    monkeypatch.setattr(type(tmp_path), "rename", failing)
    with pytest.raises(ArgumentError, match="Permission denied"):
        write()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


@pytest.fixture
def cfg(tmp_path):
    def forward(m, x):
        a, b = m.pool(m.a(x).relu()).chunk(2, 1)
        return m.fc(torch.cat([m.up(a + b), m.up(m.norm(a))], 1).permute(0, 2, 3, 1).flatten(1)).softmax(1)

    modules = {"up": nn.Upsample(scale_factor=2), "norm": nn.BatchNorm2d(2), "fc": nn.Linear(256, 2)}
    model, x = Net(forward, a=conv(3, 4), pool=nn.MaxPool2d(2), **modules), torch.rand(1, 3, 8, 8)
    with pytest.warns(bw.BitwrightWarning, match="20 to 50"):
        return bw.export_nnie(model, x, tmp_path, preprocess=Preprocess(), calibration=x).cfg


def simulate(cfg):
    simulator = Simulator(cfg)
    return list(simulator.run(*next(simulator.calibration_inputs())).values())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_text_from_windows(cfg, encoding):
    expected = simulate(cfg)
    (cfg.parent / "model.caffemodel").rename(cfg.parent / "模型 一.caffemodel")
    cfg.write_text(cfg.read_text().replace("model.caffemodel", "模型 一.caffemodel"))
    for path in (cfg, cfg.with_suffix(".prototxt"), *cfg.parent.glob("*.txt")):
        text = path.read_text().replace("/", "\\")
        if path.suffix != ".txt":
            text = "# 网络配置 {\n\n" + text.replace("\n", "  # 说明\n")
        path.write_text(text, encoding=encoding, newline="\r\n")
    torch.testing.assert_close(simulate(cfg), expected, rtol=0, atol=0)


HANZI = [bytes([row, cell]).decode("gbk") for row in range(0xB0, 0xD7) for cell in range(0xA1, 0xFF)]
FORMS = ["{}", "{}.jpg,1\n", "[image_list] ./{}/list.txt\n", "D:\\{}\\{}_01.png\n", "# coding: gbk\n{};{}\n"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_short_text_is_read_as_written(encoding, tmp_path):
    rng, path = random.Random(0), tmp_path / "text"
    for _ in range(500):
        letters = HANZI if encoding == "gbk" else rng.choice([HANZI, "abcéüñßÅžłдяλβ한あ😀—°"])
        text = rng.choice(FORMS).format(*("".join(rng.choices(letters, k=rng.randint(1, 4))) for _ in range(2)))
        path.write_bytes(data := text.encode(encoding))
        if encoding == "gbk":
            with suppress(UnicodeDecodeError):
                text = data.decode()  # a few words in GBK are valid UTF-8 too, and then that wins
        assert read_text(path, MIB) == text


def test_binary_files_are_not_text(tmp_path):
    rng = random.Random(0)
    for data in [bytes(64), "no mark".encode("utf-16-le"), *(rng.randbytes(1000) for _ in range(200))]:
        (tmp_path / "junk").write_bytes(data)
        with pytest.raises(ArgumentError, match="not text"):
            read_text(tmp_path / "junk", MIB)


def test_layer_names_in_a_caffemodel(tmp_path):
    weights = caffe.message("Weights")
    for name in ("卷积1".encode(), "卷积2".encode("gbk"), b"\xff"):
        weights.layer.add(name=name).blobs.add(data=[1])
    (tmp_path / "weights").write_bytes(weights.SerializeToString())
    assert list(read_caffemodel(tmp_path / "weights")) == ["卷积1", "卷积2"]


def test_the_compiled_schema_is_up_to_date(tmp_path):
    pytest.importorskip("grpc_tools")
    folder, fresh = Path(caffe.__file__).parent, tmp_path / "fresh"
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", "-I", folder, "-o", fresh, "caffe.proto"], check=True)
    wanted, stored = (FileDescriptorSet.FromString(path.read_bytes()) for path in (fresh, folder / "caffe.binpb"))
    assert stored == wanted, "Run: make schema"


def test_paths_from_another_machine(cfg):
    expected = simulate(cfg)
    cfg.write_text(cfg.read_text().replace("./", "D:\\工作\\my net\\"))
    with pytest.warns(bw.BitwrightWarning, match="are missing, so those in"):
        torch.testing.assert_close(simulate(cfg), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("read", "max_mib"), [(read_config, 1), (read_prototxt, 4), (read_caffemodel, 2048)])
def test_size_limits(read, max_mib, tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(max_mib * MIB + 1)
    with pytest.raises(ArgumentError, match=f"the limit is {max_mib} MiB"):
        read(tmp_path / "large")


@pytest.mark.parametrize("opening", ["layer {", "layer <"])
def test_endless_nesting_is_refused(opening, tmp_path):
    (tmp_path / "deep").write_text(opening * 100_000)
    with pytest.raises(ArgumentError, match=r"line 1:8 .* check the braces") as raised:
        read_prototxt(tmp_path / "deep")
    assert len(str(raised.value)) < 500


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("dim: 8", "dim: 100000", "over 1,073,741,824 values"),
        ("pad: 1", "pad: 100000", "over 1,073,741,824 values"),
        ('"Softmax"', '"Interp"', r"\(Interp\)"),
        ('type: "Softmax"', "", "no type"),
        ("num_output: 4", "num_output: 5", "Layer 'a'"),
    ],
)
def test_bad_prototxt_is_explained(cfg, old, new, message):
    path = cfg.with_suffix(".prototxt")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ArgumentError, match=message):
        Simulator(cfg)


def test_blobs_unpacked_or_in_double(tmp_path):
    unpacked, double = struct.pack("<BfBf", 0x2D, 1.5, 0x2D, -2), struct.pack("<BBdd", 0x42, 16, 1.5, -2)
    for data in (unpacked, double):
        (tmp_path / "blob").write_bytes(data)
        assert read_blob(tmp_path / "blob").tolist() == [1.5, -2]
    (tmp_path / "blob").write_bytes(struct.pack("<Bf", 0x2D, torch.nan))
    with pytest.raises(ArgumentError, match="NaN"):
        read_blob(tmp_path / "blob")


WORDS = [b"", b"0", b"1", b"-1", b"3", b"nan", b"1e99", b"4294967295", b"9" * 30, b'"', b"{", b"}", b"\n", b"x" * 300]


def damaged(data, rng):
    """Mostly changes that keep the syntax, since those reach furthest."""
    tokens, lines, at = re.split(rb"(\w+)", data), data.split(b"\n"), rng.randrange(len(data))
    numbers = [index for index, token in enumerate(tokens) if token.isdigit()]
    match rng.randrange(6):
        case 0:
            return data[:at] + rng.randbytes(1) + data[at + 1 :]
        case 1:
            return data[:at]
        case 2:
            lines[rng.randrange(len(lines))] = rng.choice([b"", rng.choice(lines)])
            return b"\n".join(lines)
        case 3:
            tokens[rng.randrange(len(tokens))] = rng.choice([rng.choice(WORDS), rng.choice(tokens)])
        case _:
            tokens[rng.choice(numbers or [0])] = rng.choice(WORDS)
    return b"".join(tokens)


def fuzz(paths, read, rounds):
    """Any error but a BitwrightError fails the test, and so does a warning other than about a path, key or scale."""
    rng, passed = random.Random(0), 0
    for _ in range(rounds):
        path = rng.choice(paths)
        data = path.read_bytes()
        path.write_bytes(damaged(data, rng))
        with warnings.catch_warnings(record=True, action="always") as caught, suppress(bw.BitwrightError):
            read()
            passed += 1
        for each in caught:
            assert each.category is bw.BitwrightWarning, each
            assert re.search(r"are missing, so those in|\] is not simulated|\] in 4096ths", str(each.message))
        path.write_bytes(data)
    assert 0 < passed < rounds


@pytest.mark.parametrize("pattern", ["*.cfg", "model.prototxt", "*.caffemodel", "*.txt"])
@pytest.mark.parametrize("rounds", [40, pytest.param(200, marks=pytest.mark.thorough)])
def test_fuzzed_model_files(cfg, pattern, rounds):
    fuzz(sorted(cfg.parent.glob(pattern)), lambda: simulate(cfg), rounds)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "bmp", "gif", "webp", "ppm"])
def test_fuzzed_images(suffix, tmp_path):
    path = tmp_path / f"a.{suffix}"
    images.save_image(torch.randint(0, 256, (3, 4, 4), dtype=torch.uint8), path)
    fuzz([path], lambda: Framing(3, 8, 8).load(path), 200)


def write_dumps(cfg):
    """The first layer, as the mapper dumps it."""
    simulator, fmt = Simulator(cfg), bw.GFPQ()
    inputs = next(simulator.calibration_inputs())
    simulator.run(*inputs)
    layer, (x,), (y,) = next(simulator.chip.trace(inputs, quantized=True))
    z, (weight, bias) = simulator.chip.z["a"], layer.blobs
    z_weight = fmt.window(weight.min(), weight.max())
    files = {
        "a_weight.hex": fmt.encode(weight, z_weight),
        "a_bias.hex": (bias / 2 ** (int(z + z_weight) / 16)).round().int(),
        "a_input0_4_8_8_quant.nonlinear.hex": fmt.encode(x, z),
        "a_output0_4_8_8_quant.linear.hex": to_fixed_point(y.relu()),
    }
    for name, words in files.items():
        (cfg.parent / name).write_text("".join(f"{word % 2**32:x}\n" for word in words.flatten().tolist()))
    for name, blob in [("a_blob0_weight.float", weight), ("a_blob1_bias.float", bias)]:
        (cfg.parent / name).write_text("".join(f"{value:.9g}\n" for value in blob.flatten().tolist()))
    (cfg.parent / "cnn_net_tree.dot").write_text(f'a [label="a\\n input size: 3*8*8\\n data_delta: {8 * int(z)}"];')
    cfg.with_suffix(".caffemodel").unlink()


@pytest.mark.parametrize("pattern", ["a_*", "*.dot", "model.prototxt", "*.cfg"])
def test_fuzzed_dumps(cfg, pattern):
    write_dumps(cfg)
    (finding,) = compare_dumps(cfg, cfg.parent).findings
    assert (finding.faults, finding.largest_error) == ([], 0)
    fuzz(sorted(cfg.parent.glob(pattern)), lambda: compare_dumps(cfg, cfg.parent), 200)
