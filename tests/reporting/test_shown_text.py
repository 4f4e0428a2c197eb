"""Names stay text on a terminal and on the page, and everything prints in any encoding."""

import io
import os
import re
import sys

import pytest
import torch
from torch import nn

import bitwright as bw
from bitwright.cli import main
from tests.models import Net
from tests.writing import convert, save_photos, tiny

NAME = "a\x1b]0;b\x07\r\x9b\u202e\u2066图"
SHOWN = r"a\x1b]0;b\x07\r\x9b\u202e\u2066图"
RAW = re.compile("[\x1b\x07\r\x9b\u202e\u2066\udcff]")


def named():
    return Net(lambda m, x: m.get_submodule(NAME)(x), **{NAME: tiny().append(nn.GELU())})


def console(monkeypatch, encoding):
    streams = [io.TextIOWrapper(io.BytesIO(), encoding, write_through=True) for _ in range(2)]
    monkeypatch.setattr(sys, "stdout", streams[0])
    monkeypatch.setattr(sys, "stderr", streams[1])
    return lambda: "".join(each.buffer.getvalue().decode(encoding) for each in streams)


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(each) for each in arguments])
    return stop.value.code


@pytest.mark.parametrize("encoding", ["utf-8", pytest.param("cp1252", marks=pytest.mark.thorough), "ascii"])
def test_the_commands_show_names_as_text(tmp_path, monkeypatch, encoding):
    photos, out, shown = save_photos(tmp_path / NAME), tmp_path / f"out{NAME}", console(monkeypatch, encoding)
    given = ["--images", photos, "--out", out, "--size=8", "--steps=1", "--device=cpu"]
    assert run("convert", f"{__name__}:named", *given) == 0
    assert run("simulate", out / "model.cfg", "--out", out / NAME, "--device=cpu") == 0
    (photos / os.fsdecode(b"\xff.png")).write_text("no")
    assert run("convert", f"{__name__}:named", *given) == 2
    assert not RAW.search(shown())
    for kind in ("Warning: ", "Error: ", "Wrote "):
        assert re.search(f"{kind}.*{re.escape(SHOWN[:-1])}", shown())
    assert not RAW.search(page := (out / "model.report.html").read_bytes().decode())
    assert SHOWN in page


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "ascii"])
def test_results_print_from_python(tmp_path, monkeypatch, encoding):
    shown = console(monkeypatch, encoding)
    with pytest.warns(bw.BitwrightWarning, match="The network ends"):
        done = convert(save_photos(tmp_path / "photos"), tmp_path / NAME, named(), progress=True)
    with bw.compress_activations() as compressor:
        nn.Linear(64, 64)(torch.ones(128, 64))
    print(done, done.report, compressor.summary())
    assert (RAW.search(shown()), SHOWN[:-1] in shown(), "u2500" in shown()) == (None, True, False)


@pytest.mark.parametrize("arguments", [["convert", "--help"], ["demo", NAME], ["demo", f"--{NAME}"], [NAME]])
def test_help_and_usage_errors_print_on_a_narrow_ascii_terminal(monkeypatch, arguments):
    monkeypatch.setenv("COLUMNS", "40")
    shown = console(monkeypatch, "ascii")
    run(*arguments)
    assert ("Usage" in shown(), RAW.search(shown())) == (True, None)


def test_usage_errors_show_an_argument_as_text(monkeypatch):
    shown = console(monkeypatch, "utf-8")
    assert (run("demo", NAME), run("demo", f"--{NAME}"), RAW.search(shown())) == (2, 2, None)


def test_a_folder_whose_name_is_no_text_can_be_written(tmp_path):
    out = tmp_path / os.fsdecode(b"\xff")
    for _ in range(2):
        assert r"\udcff" in str(convert(save_photos(tmp_path / "photos"), out, steps=1))
    assert not (out / "model.resume").exists()
