"""SIGTERM is Ctrl-C, no kill leaves a mix of two exports, and a rerun tidies up."""

import ctypes
import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import bitwright as bw
from bitwright import cli, demo
from bitwright.conversion import export_claim
from bitwright.io.ownership import tensor_notes
from bitwright.io.staging import claimed, staged
from bitwright.tuning import resume
from bitwright.tuning.distillation import Distillation
from tests.writing import contents, convert, export, other, save_photos, tiny

ROOT = Path(__file__).parents[1]
X = torch.rand(8, 3, 8, 8, generator=torch.Generator().manual_seed(0))
MINE = {"notes.txt": b"a", "model.calibration/mine.txt": b"b", ".bitwright-00000000/new/photo.jpg": b"c"}


@pytest.fixture(autouse=True)
def _default_handlers():
    """A runner may ignore or handle these."""
    wanted = {signal.SIGTERM: signal.SIG_DFL, signal.SIGHUP: signal.SIG_DFL, signal.SIGINT: signal.default_int_handler}
    before = {number: signal.signal(number, handler) for number, handler in wanted.items()}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def send(number):
    assert signal.getsignal(number) is not signal.SIG_DFL, "it would end the process"
    signal.raise_signal(number)


def before_each(monkeypatch, owner, name, action):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: (action(*arguments), real(*arguments))[1])


def at_step_3(monkeypatch, action):
    before_each(monkeypatch, Distillation, "step", lambda self, inputs, number, done: number == 3 and action())


def steps_in(path):
    return json.loads(tensor_notes(path)["bitwright"])["steps"]


def finetune(path, progress=False):
    return bw.finetune(bw.prepare(tiny(), X), X, steps=4, checkpoint=path, progress=progress)


def add_mine(folder):
    for name, data in MINE.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return contents(folder)


def visible(folder):
    return {name: data for name, data in contents(folder).items() if name in MINE or not name.startswith(".bitwright")}


def assert_not_mixed(found, old, new):
    """It is all of one export, or a part of one that has no cfg to open it by."""
    assert found.items() >= MINE.items()
    assert found in (old, new) or "model.cfg" not in found
    assert found.items() <= old.items() or found.items() <= new.items()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_stopped_convert_saves_its_progress_and_goes_on(tmp_path, monkeypatch, number):
    photos, out = save_photos(tmp_path / "photos"), tmp_path / "out"
    with monkeypatch.context() as patch:
        at_step_3(patch, lambda: send(number))
        with pytest.raises(KeyboardInterrupt):
            convert(photos, out, steps=4)
    assert (steps_in(out / "model.resume"), signal.getsignal(number)) == (2, signal.SIG_DFL)
    convert(photos, out, steps=4)
    assert ((out / "model.cfg").exists(), (out / "model.resume").exists()) == (True, False)


def test_a_second_signal_does_not_stop_the_saving(tmp_path, monkeypatch):
    def stop():
        before_each(monkeypatch, resume, "save_file", lambda *_: send(signal.SIGHUP))
        send(signal.SIGTERM)

    at_step_3(monkeypatch, stop)
    with pytest.raises(KeyboardInterrupt):
        finetune(tmp_path / "a")
    assert steps_in(tmp_path / "a") == 2


def test_a_terminal_that_has_hung_up_does_not_stop_the_saving(tmp_path, monkeypatch):
    def hang_up():
        monkeypatch.setattr(sys.stderr, "write", lambda text: Path("/").read_text())  # an OSError
        send(signal.SIGHUP)

    at_step_3(monkeypatch, hang_up)
    with pytest.raises(KeyboardInterrupt):
        finetune(tmp_path / "a", progress=True)
    monkeypatch.undo()
    assert steps_in(tmp_path / "a") == 2


def test_the_programs_own_handler_nohup_and_other_threads_are_left_alone(tmp_path, monkeypatch):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(finetune, tmp_path / "a").result().steps == 4
    seen = []
    signal.signal(signal.SIGTERM, lambda number, frame: seen.append(number))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    at_step_3(monkeypatch, lambda: (send(signal.SIGTERM), send(signal.SIGHUP)))
    assert (finetune(tmp_path / "b").steps, seen) == (4, [signal.SIGTERM])
    assert signal.getsignal(signal.SIGHUP) is signal.SIG_IGN


def test_every_command_ends_on_sigterm_as_on_ctrl_c(monkeypatch):
    monkeypatch.setattr(demo, "run_demo", lambda out: send(signal.SIGTERM))
    with pytest.raises(SystemExit, match="130"):
        cli.main(["demo"])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("call", [lambda f: ctypes.CFUNCTYPE(None)(f)(), lambda f: weakref.finalize(set(), f)])
def test_a_stop_that_arrives_in_a_callback_or_a_finalizer_is_not_lost(monkeypatch, call, number):
    def work(out):
        call(lambda: send(number))
        for _ in range(6000):
            time.sleep(0.01)
        return ""

    monkeypatch.setattr(demo, "run_demo", work)
    before = sys.unraisablehook
    with pytest.raises(SystemExit, match="130"):
        cli.main(["demo"])
    assert sys.unraisablehook is before


def test_a_signal_waits_for_the_swap(tmp_path, monkeypatch):
    export(tmp_path / "new", seed=1)
    export(tmp_path / "out", 20)
    before_each(monkeypatch, Path, "rename", lambda *_: (send(signal.SIGTERM), send(signal.SIGINT)))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with pytest.raises(SystemExit):
        export(tmp_path / "out", seed=1)
    assert (contents(tmp_path / "out"), len([*(tmp_path / "out").iterdir()])) == (contents(tmp_path / "new"), 7)


@pytest.fixture
def torn(tmp_path, monkeypatch):
    """Copies of a folder as a kill would leave it at each move of a swap, and its contents before and after."""
    out, copies = tmp_path / "out", []
    with pytest.warns(bw.BitwrightWarning, match="gets 3"):
        export(out, 3)
    old = add_mine(out)
    with monkeypatch.context() as patch:
        for owner, name in [(Path, "rename"), (Path, "rmdir")]:
            before_each(patch, owner, name, lambda *_: copies.append(shutil.copytree(out, tmp_path / str(len(copies)))))
        with pytest.warns(bw.BitwrightWarning, match="gets 2"):
            export(out, 2, seed=1)
    return copies, old, contents(out)


def test_a_kill_at_each_step_of_the_swap_is_undone_or_completed(torn):
    copies, old, new = torn
    outcomes = Counter()
    for folder in copies:
        assert_not_mixed(visible(folder), old, new)
        with claimed(export_claim(bw.NNIE(), folder, "model", "")):
            outcomes[[old, new].index(contents(folder))] += 1
        assert len([*folder.glob(".bitwright-*")]) == 1  # the user's
    assert min(outcomes[0], outcomes[1]) > 8


def test_a_file_put_into_a_torn_folder_is_kept(torn):
    folder = torn[0][3]
    (folder / "model.cfg").write_text("mine")
    before = visible(folder)
    with pytest.raises(bw.BitwrightError, match=r"was killed.*model.cfg has been put there"):
        export(folder)
    assert visible(folder) == before


WRITER = """
import pathlib, sys
from bitwright.io.staging import staged
with staged(pathlib.Path(sys.argv[1])) as scratch:
    (scratch / "half").write_text("a")
    print(flush=True)
    input()
"""


def test_a_live_runs_scratch_folder_stays_and_a_killed_ones_goes(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path], **pipes) as writer:
        writer.stdout.readline()
        export(tmp_path)
        assert len([*tmp_path.glob(".bitwright-*/new/half")]) == 1
        writer.kill()
        writer.wait()
    export(tmp_path)
    assert not [*tmp_path.glob(".bitwright-*")]


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOTSUP])
def test_a_file_system_without_locks_is_written_and_others_scratch_folders_stay(tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", refuse)
    with staged(tmp_path) as scratch:
        (scratch / "half").write_text("a")
        export(tmp_path)
    assert {"half", "model.cfg"} <= {each.name for each in tmp_path.iterdir()}
    assert not [*tmp_path.glob(".bitwright-*")]


def test_the_releases_leftovers_go_and_a_users_folder_of_such_a_name_stays(tmp_path):
    left = tmp_path / ".bitwright-k3_x9a0q/new/.bitwright-aaaaaaaa/new"
    left.mkdir(parents=True)
    (left / "model.cfg").write_text("[proto")
    add_mine(tmp_path)
    (tmp_path / ".bitwright-settings").mkdir()
    export(tmp_path)
    assert {each.name for each in tmp_path.glob(".b*")} == {".bitwright-00000000", ".bitwright-settings"}
    assert contents(tmp_path).items() >= MINE.items()


# The command, which tells each point that it passes, and waits there for leave to go on.
PACED = """
import pathlib, sys
from bitwright import cli, conversion
from bitwright.nnie import calibration
from bitwright.tuning.distillation import Distillation

def pace(owner, name, phase):
    def paced(*arguments, real=getattr(owner, name)):
        print("@", phase(*arguments), flush=True)
        sys.stdin.readline()
        return real(*arguments)
    setattr(owner, name, paced)

pace(conversion, "choose_layout", lambda *_: "start")
pace(Distillation, "step", lambda *_: "training")
pace(calibration, "save_image", lambda *_: "export")
pace(pathlib.Path, "rename", lambda *paths: "export" if all(".bitwright-" in str(x) for x in paths) else "swap")
pace(pathlib.Path, "replace", lambda *_: "saving")
cli.main()
"""


def run_paced(out, photos, stop=None):
    """Run `convert`, and signal it just after it leaves point `stop[0]`. Return its points and its exit status."""
    command = [sys.executable, "-c", PACED, "convert", "tests.writing:tiny", "--size=8", "--steps=12", "--device=cpu"]
    pipes, points = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}, []
    with subprocess.Popen([*command, "--images", photos, "--out", out], cwd=ROOT, bufsize=0, **pipes) as process:
        for line in process.stdout:
            if line.startswith(b"@"):
                points.append(line.split()[1].decode())
                process.stdin.write(b"\n")
                if stop is not None and stop[0] == len(points) - 1:
                    time.sleep(stop[2])
                    process.send_signal(stop[1])
                    process.communicate()
                    break
    return points, process.returncode


@pytest.mark.thorough
def test_convert_stopped_at_20_random_moments_never_leaves_a_mixed_export(tmp_path):
    photos, first, chance = save_photos(tmp_path / "photos"), tmp_path / "first", random.Random(0)
    convert(save_photos(tmp_path / "other", 24), first, other(), mean=0.5)
    old, untouched = add_mine(first), contents(photos)
    points, _ = run_paced(whole := shutil.copytree(first, tmp_path / "whole"), photos)
    new = contents(whole)
    for trial, phase in enumerate(["start", "saving", "training", "training", "export", "export", *["swap"] * 4] * 2):
        number = signal.SIGKILL if (trial + trial // 10) % 2 else signal.SIGTERM
        point = chance.choice([index for index, each in enumerate(points) if each == phase])
        out = shutil.copytree(first, tmp_path / str(trial))
        _, status = run_paced(out, photos, (point, number, chance.uniform(0, 0.003)))
        left, has_resume = visible(out), (out / "model.resume").exists()
        left.pop("model.resume", None)
        assert_not_mixed(left, old, new)
        if number == signal.SIGTERM:
            assert (status, left in (old, new), len([*out.glob(".bitwright-*")])) == (130, True, 1)
            assert has_resume or phase == "start"
        print(number.name, phase, point, "old" if left == old else "new" if left == new else "torn", has_resume)
        convert(photos, out, "tests.writing:tiny", steps=12)
        assert contents(out).keys() == new.keys()
        assert (contents(out).items() >= MINE.items(), contents(photos)) == (True, untouched)
        assert bw.NNIE().exported_files(out, "model") == {each for each in new.keys() - MINE if "report" not in each}
