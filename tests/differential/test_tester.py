"""The generator, the counts and the subprocesses."""

import os
from collections import deque

import pytest

from tests.differential import checks
from tests.differential.__main__ import main
from tests.differential.campaign import Checked, Tally
from tests.differential.case import HEADER
from tests.differential.checks import Verdict
from tests.differential.compare import assert_close
from tests.differential.generator import generate
from tests.differential.ops import OPS
from tests.differential.runs import named, run
from tests.differential.workers import Lost, results_of


@pytest.mark.thorough
def test_every_op_gets_into_networks():
    """An entry whose source never runs would only ever be drawn again."""
    unseen = set(OPS)
    for seed in range(500):
        if not (unseen := unseen - {step.op for step in generate(seed).steps}):
            break
    assert not unseen


def test_the_printed_source_is_the_network():
    case, names = generate(1).case(), {}
    exec(HEADER + str(generate(1).case()), names)
    assert_close(
        "as printed", named(*run(names["model"], names["inputs"])), named(*run(case.model(), case.inputs())), 1e-5
    )


def test_refusals_cannot_hide_everything():
    tally = Tally()
    for seed in range(40):
        tally.add(seed, Checked("files/nnie", Verdict("refused" if seed % 2 else "agreed")))
    assert tally.problems() == ["files/nnie: 20 of 40 networks were refused or skipped"]


def test_a_crash_costs_one_task():
    tasks = deque([(os._exit, 7), (range, 1, 3)])
    results = [result for _, result in results_of(tasks, jobs=1, patience=600)]
    assert results == [Lost("the process ended with code 7", crashed=True), 1, 2]


@pytest.mark.thorough
def test_the_command_counts_and_says_what_it_left_out(monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setitem(checks.CHECKS, "opencv/nnie", checks.CHECKS["opencv/nnie"]._replace(needs=("os:absent",)))
    assert main(["--networks", "2", "--checks", "float_mode/nnie", "opencv"]) == 0
    _, row, *rest = capsys.readouterr().out.splitlines()
    assert row.split()[:5] == ["float_mode/nnie", "2", "0", "0", "0"]
    assert "LEFT OUT opencv/nnie, for want of os:absent" in rest
