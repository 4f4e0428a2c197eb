"""Reading and comparing compiled files, damaged ones too, and the self-test."""

import random
import subprocess
from contextlib import suppress

import pytest
import torch
from torch import nn

import bitwright as bw
from bitwright.nnie import read_wk
from bitwright.nnie.compare import compare_wk
from bitwright.nnie.dumps import load_chip
from bitwright.nnie.precedents import GRADES, forms_in
from bitwright.nnie.wk.comparison import compare
from bitwright.nnie.wk.compression import Inflater
from bitwright.selftest import TRIALS, folder_name, write_selftest
from tests.models import conv, photos, unit
from tests.nnie.mock_mapper import compile_wk

REAL = ["wk/mnist/inst_mnist_cycle.wk", "wk/sfd/sfd_simulator_func.wk", "wk/sfd/sfd_simulator_inst.wk"]


def build():
    layers = unit(3, 16, nn.ReLU6), conv(16, 16, groups=2), nn.Upsample(scale_factor=2), unit(16, 16), conv(16, 4)
    return nn.Sequential(*layers).eval()


@pytest.fixture
def cfg(tmp_path):
    """With `model.wk` beside it."""
    model, x = bw.prepare(build(), photos(1), overrides={"4": bw.NNIE(16)}), photos(20)
    cfg = bw.export_nnie(model, x[:1], tmp_path, calibration=x).cfg
    compile_wk(cfg, cfg.with_suffix(".wk"))
    return cfg


def test_an_export_agrees_with_its_own_file_and_another_does_not(cfg, tmp_path):
    findings = {each.layer: each for each in compare_wk(cfg, cfg.with_suffix(".wk")).findings}
    assert not any(each.faults or each.range_gap for each in findings.values())
    assert [findings[name].equal["codes"] for name in ("0_0", "1", "3_0", "4_hp")] == [16, 16, 16, 4]
    assert findings["1"].hardware_layers == 2
    other = bw.export_nnie(build(), photos(1), tmp_path / "other").cfg
    assert compare_wk(other, cfg.with_suffix(".wk")).first_fault.layer == "0_0"


def test_simulate_with_the_files_ranges_needs_no_list(cfg, run):
    x = photos(2)
    expected = bw.nnie.Simulator(cfg).run(x)
    assert run("simulate", cfg, "--ranges", cfg.with_suffix(".wk"))[0] == 0
    cfg.with_suffix(".calibration.txt").unlink()
    assert torch.equal(bw.nnie.Simulator(cfg, ranges=cfg.with_suffix(".wk")).run(x)["4"], expected["4"])


def test_ranges_from_a_file_with_other_weights_warn(cfg, tmp_path):
    other = bw.export_nnie(bw.prepare(build(), photos(1), overrides={"4": bw.NNIE(16)}), photos(1), tmp_path / "other")
    with pytest.warns(bw.BitwrightWarning, match="other weights than the caffemodel"):
        bw.nnie.Simulator(other.cfg, ranges=cfg.with_suffix(".wk"))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: data[: len(data) - 9], "cut short"),
        (lambda data: data[:40], "cut short"),
        (lambda data: b"", "it is empty"),
        (lambda data: bytes(len(data)), "filled with zeros"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: data[:8] + b"\xd0" + data[9:], "no .wk file of a known mapper"),
        (lambda data: random.Random(0).randbytes(4096), "no .wk file of a known mapper"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(cfg, edit, message, run):
    (wk := cfg.with_suffix(".wk")).write_bytes(edit(wk.read_bytes()))
    for command in (["inspect", wk], ["compare", cfg, wk], ["simulate", cfg, "--ranges", wk]):
        code, text = run(*command)
        assert (code, message in text) == (2, True)


def test_swapped_arguments_are_named(cfg, run):
    assert "it is a compiled .wk file" in run("compare", cfg.with_suffix(".wk"), cfg)[1]
    assert "it is a caffemodel" in run("inspect", cfg.with_suffix(".caffemodel"))[1]


def test_a_chunk_that_was_coded_by_hand():
    # A skipped bit; T[0] twice; the byte 0xa5; T[2]; T[13]; T[3]; T[5], which passes 33 bits; a skipped bit; the end.
    bits = "0" + "001" + "111110100101" + "011" + "110001" + "100" + "101001" + "1" + "111011111"
    data = int(bits[::-1], 2).to_bytes(6, "little")
    inflate, expected = Inflater(), bytes([100, 100, 0xA5, 102, 113, 103, 105])
    assert inflate(b"\x11\x07\0" + bytes(range(100, 137)) + data) == expected
    assert inflate(b"\x01\x07\0" + data) == expected
    with pytest.raises(ValueError, match="does not inflate"):
        inflate(b"\x01\x08\0" + data)


def damaged(data, rng):
    """The header and the tables are at the two ends."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 4, 30])):
        at = rng.choice(
            [rng.randrange(min(len(data), 700)), -1 - rng.randrange(min(len(data), 4000)), rng.randrange(len(data))]
        )
        at %= len(data)
        word = rng.choice([rng.randbytes(1), b"\0", b"\xff", b"\0\0\0\0", b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f"])
        data[at : at + len(word)] = word
    return data[: rng.randrange(len(data))] if rng.random() < 0.05 else data


def fuzz(path, use, rounds):
    """Any error but a BitwrightError fails the test."""
    data, rng, passed = path.read_bytes(), random.Random(0), 0
    for _ in range(rounds):
        path.write_bytes(damaged(data, rng))
        with suppress(bw.BitwrightError):
            use(read_wk(path))
            passed += 1
    assert 0 < passed < rounds


@pytest.mark.parametrize("rounds", [200, pytest.param(4000, marks=pytest.mark.thorough)])
def test_fuzzed_files_are_compared_or_refused(cfg, rounds):
    hardware = bw.nnie.Simulator(cfg).chip.hardware
    fuzz(cfg.with_suffix(".wk"), lambda compiled: (str(compiled), str(compare(hardware, compiled, "", {}))), rounds)


@pytest.mark.parametrize("rounds", [40, pytest.param(1500, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", REAL)
def test_fuzzed_real_files(name, rounds, outside_data, tmp_path):
    (path := tmp_path / "a.wk").write_bytes(outside_data(name).read_bytes())
    fuzz(path, str, rounds)


@pytest.fixture(scope="module")
def selftest(tmp_path_factory):
    write_selftest(folder := tmp_path_factory.mktemp("selftest") / "with a space")
    return folder


def test_the_selftest_has_a_network_for_each_form(selftest):
    assert TRIALS.keys() == GRADES.keys()
    assert len(set(map(folder_name, TRIALS))) == len(TRIALS)
    for form, trial in TRIALS.items():
        cfg = selftest / folder_name(form) / "model.cfg"
        assert ("[image_type] 3" in cfg.read_text()) == trial.yuv
        assert form in {each.name for each in forms_in(load_chip(cfg, None)[0].hardware, ["data"] * trial.yuv)}


def test_the_selftests_script_and_results(selftest, run, tmp_path):
    assert run("compare", selftest)[0] == 2
    for cfg in selftest.glob("*/model.cfg"):
        if cfg.parent.name != "tanh":
            compile_wk(cfg, cfg.with_name("ready"))
    (mapper := tmp_path / "mapper").write_text('#!/bin/sh\ntest -f "$1" && cp ready model.wk\n')
    mapper.chmod(0o755)
    done = subprocess.run(
        ["sh", selftest / "compile.sh", "./mapper"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert (done.stdout.count(": compiled"), done.stdout.count("FAILED")) == (len(TRIALS) - 1, 1)
    code, text = run("compare", selftest)
    assert (code, f"{len(TRIALS) - 1} of {len(TRIALS)} were compiled, and 0 of those have a fault" in text) == (
        1,
        True,
    ), text
    (selftest / "relu/model.wk").write_bytes((selftest / "leaky_relu/model.wk").read_bytes())
    assert "relu: The first layer that goes wrong is 0: its activation is leaky ReLU" in run("compare", selftest)[1]
