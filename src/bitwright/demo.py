"""`bitwright demo`: the whole workflow on handwritten digits, with nothing to download."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .api import freeze, prepare
from .console import table, track
from .conversion import export_claim
from .errors import require
from .io.ownership import typed_path
from .io.staging import check_writable, claimed
from .nnie import Preprocess, Simulator
from .nnie.target import NNIE, export_nnie
from .runtime.calibration import calibrate

_PREPROCESS = Preprocess(mean=0.3, std=0.4)  # with one std, the cfg gives the network exactly this
_HELD_OUT, _BATCH = 500, 64


def run_demo(out: Path) -> str:
    """Train a small CNN, train it further under NNIE's arithmetic, export it to `out`, and return its scores."""
    out = typed_path(out)
    with claimed(export_claim(NNIE(), out, "digits", "another --out")):
        check_writable(out)
    torch.manual_seed(0)
    (train, labels), (test, answers) = _digits()
    model = nn.Sequential(
        *_unit(1, 16), *_unit(16, 32), nn.MaxPool2d(2), *_unit(32, 32), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    ).append(nn.Linear(32, 10))
    _fit(model, train, labels, epochs=12, rate=1e-2, title="Training")
    exact, taught = _predict(model, test), _predict(model, train).softmax(1)
    results = {"Float": exact}

    prepare(model, train[:1], preprocess=_PREPROCESS)
    calibrate(model, track(train.split(_BATCH), "Calibrating"))
    results["Calibrated"] = _predict(model, test)
    _fit(model, train, taught, epochs=8, rate=1e-4, title="Fine-tuning")
    freeze(model)
    results["Fine-tuned"] = _predict(model, test)

    export = export_nnie(model, test[:1], out, name="digits", calibration=train[:50])
    (results["Exported files, simulated"],) = Simulator(export.cfg).run(test).values()

    rows = []
    for name, logits in results.items():
        divergence = F.kl_div(logits.log_softmax(1), exact.log_softmax(1), reduction="batchmean", log_target=True)
        rows.append([name, f"{(logits.argmax(1) == answers).float().mean():.1%}", f"{divergence:.5f}"])
    header = ["Model", "Accuracy", "KL from float"]
    return (
        table(f"\nOn {len(test)} held-out digits", header, rows, numeric=header[1:])
        + f"\n\nIn float, the files match the model to a relative {export.float_error:.1e}. They are in {out}."
    )


def _digits() -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    data = require("sklearn.datasets", "demo").load_digits()
    order = torch.randperm(len(data.target))
    inputs = _PREPROCESS((torch.tensor(data.images)[order, None] * 255 / 16).round())
    labels = torch.tensor(data.target)[order]
    return (inputs[_HELD_OUT:], labels[_HELD_OUT:]), (inputs[:_HELD_OUT], labels[:_HELD_OUT])


def _unit(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]


def _fit(model: nn.Module, inputs: Tensor, targets: Tensor, epochs: int, rate: float, title: str) -> None:
    """Run an ordinary loop. It is the same before and after `prepare`."""
    batches = [each for _ in range(epochs) for each in torch.randperm(len(inputs)).split(_BATCH)]
    optimizer = torch.optim.Adam(model.train().parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for batch in track(batches, title):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs[batch]), targets[batch]).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def _predict(model: nn.Module, inputs: Tensor) -> Tensor:
    return model.eval()(inputs)
