"""The benchmarks import and use only the public API, as the examples do, and the main one runs. No test times them."""

import ast
import importlib
import json
import pkgutil
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from PIL import Image

import benchmarks
import bitwright
from benchmarks import plot, rewrites, training

ROOT = Path(__file__).parents[1]
SCRIPTS = sorted(path for folder in ("benchmarks", "examples") for path in (ROOT / folder).rglob("*.py"))


def is_public(dotted):
    """Return whether each step of a dotted name is in its module's `__all__`, or is a member without an underscore."""
    first, *rest = dotted.split(".")
    if first != "bitwright":
        return first != "tests"
    owner = bitwright
    for name in rest:
        if name.startswith("_") or (isinstance(owner, ModuleType) and name not in owner.__all__):
            return False
        owner = getattr(owner, name, None)
    return True


def private_names(source):
    """Return the non-public names that the source imports, or reaches as attributes of what it imports."""
    nodes, used, bound = list(ast.walk(ast.parse(source))), set(), {}
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                used.add(alias.name)
                package = alias.name.partition(".")[0]
                bound[alias.asname or package] = alias.name if alias.asname else package
        elif isinstance(node, ast.ImportFrom) and not node.level:
            for alias in node.names:
                used.add(name := f"{node.module}.{alias.name}")
                bound[alias.asname or alias.name] = name
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if first in bound and all(map(str.isidentifier, rest.split("."))):  # not what a call returns
                used.add(f"{bound[first]}.{rest}")
    return sorted(name for name in used if not is_public(name))


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.relative_to(ROOT).as_posix())
def test_each_script_uses_only_the_public_api(path):
    assert private_names(path.read_text("utf-8")) == []


@pytest.mark.parametrize(
    "source",
    [
        "import bitwright.kernels",
        "from bitwright import kernels",
        "from bitwright.api import prepare",
        "from bitwright.nnie import chip",
        "from bitwright.nnie.simulator import Simulator",
        "def main():\n    from bitwright.io.images import Framing",
        "import bitwright as bw\nbw.nnie.chip",
        "from bitwright import nnie as n\nn.Simulator._mean",
        "from tests import helpers",
    ],
)
def test_a_private_name_is_found(source):
    assert private_names(source)


def test_the_rewrites_have_their_documented_errors(capsys):
    rewrites.main()
    documented = (ROOT / "docs" / "benchmarks.md").read_text("utf-8").partition("## Rewrites")[2]
    assert capsys.readouterr().out in documented


@pytest.mark.parametrize("name", [each.name for each in pkgutil.iter_modules(benchmarks.__path__)])
def test_each_imports_and_says_what_it_is(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__


def test_a_measured_step_can_be_plotted(tmp_path, monkeypatch):
    case = training.Case("squeezenet1_1", 4, "float32", 96)
    monkeypatch.setitem(training.CASES, "cpu", case)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # which the benchmark turns on
    monkeypatch.setattr(sys, "argv", ["training", "--device", "cpu", "--json", str(tmp_path / "figures.json")])
    training.main()
    rows = json.loads((tmp_path / "figures.json").read_text())["cases"][str(case)]
    assert 0 < rows["nnie"]["bytes"] < rows["float"]["bytes"] / 2
    monkeypatch.setattr(sys, "argv", ["plot", str(tmp_path / "figures.json"), str(tmp_path / "plot.png")])
    plot.main()
    colours = {colour[:3] for _, colour in Image.open(tmp_path / "plot.png").getcolors(1 << 20)}
    assert {tuple(bytes.fromhex(plot.COLOURS[name][1:])) for name in ("float", "nnie")} <= colours
