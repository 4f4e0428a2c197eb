"""The benchmarks still import, and the main one runs. Nothing here looks at a time."""

import importlib
import json
import pkgutil
import sys

import pytest
import torch
from PIL import Image

import benchmarks
from benchmarks import plot, training


@pytest.mark.parametrize("name", [each.name for each in pkgutil.iter_modules(benchmarks.__path__)])
def test_each_imports_and_says_what_it_is(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__


def test_a_measured_step_can_be_plotted(tmp_path, monkeypatch):
    case = training.Case("squeezenet1_1", 4, "float32", 32)
    methods = {name: method for name, method in training.METHODS.items() if name != "torchao QAT"}
    rows = training.measure(case, methods, torch.device("cpu"))
    assert rows["bitwright"]["saved"] < rows["float"]["saved"] / 2
    for row in rows.values():
        row["peak"] = row["saved"]  # a CPU has no peak
    (tmp_path / "figures.json").write_text(json.dumps({"machine": "CPU", "cases": {str(case): rows}}))
    monkeypatch.setattr(sys, "argv", ["plot", str(tmp_path / "figures.json"), str(tmp_path / "plot.png")])
    plot.main()
    colours = {colour[:3] for _, colour in Image.open(tmp_path / "plot.png").getcolors(1 << 20)}
    assert {tuple(bytes.fromhex(plot.COLOURS[name][1:])) for name in methods} <= colours
