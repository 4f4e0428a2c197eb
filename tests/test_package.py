"""What importing the packages does and gives."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import bitwright as bw

IMPORTS = """
import sys, torch
before = set(sys.modules)
import bitwright
print(*sorted(set(sys.modules) - before))
import actnn, nnieqat, quant_impl
print(torch.cuda.is_initialized(), *{"numba", "triton", "onnx", "torchvision", "rich"} & set(sys.modules) - before)
"""


def test_importing_does_no_work():
    lines = subprocess.run([sys.executable, "-c", IMPORTS], capture_output=True, text=True, check=True).stdout
    assert lines.splitlines() == ["bitwright bitwright.errors", "False"]


def test_the_reference_lists_just_the_public_names():
    page = (Path(__file__).parents[1] / "docs/reference.md").read_text().split("## Command line")[0]
    listed = {name for row in page.splitlines() for name in re.findall(r"(?:^\| |`, )`(\w+)", row.split(" | ")[0])}
    assert listed - {"bitwright"} | {"int8"} == set(bw.__all__)
    assert all(getattr(bw, name).__doc__ for name in bw.__all__)


@pytest.mark.parametrize("command", [[], ["convert"], ["simulate"], ["compare"], ["demo"]])
def test_help_needs_no_torch(command):
    line = [sys.executable, "-X", "importtime", "-m", "bitwright", *command, "--help"]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in result.stderr.splitlines()}
    assert ("Usage" in result.stdout, imported & {"typer", "torch", "numpy"}) == (True, {"typer"})
