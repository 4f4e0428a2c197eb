"""`bitwright selftest`: a tiny network for each form of layer that exports have, for those who have a mapper."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .console import table, track
from .errors import ArgumentError
from .graph.rescaled import Rescaled
from .io.ownership import Claim, append_record, files_in, recorded_files
from .io.staging import claimed, staged
from .nnie.compare import compare_files
from .nnie.export import write_mapper_files
from .nnie.precedents import GRADES
from .nnie.target import NNIE
from .plan.settings import Settings
from .preprocess import Preprocess

SCRIPT, _RECORD = "compile.sh", ".selftest.bitwright"
_LOG, _NAME = "mapper.log", "model"
_WIDE, _IMAGES = 16, 20  # channels; calibration images
_SCRIPT_TEXT = f"""#!/bin/sh
# bitwright selftest, format 1. Compiles the network in each folder here. Usage: sh {SCRIPT} path/to/nnie_mapper
name=${{1:-nnie_mapper}}
mapper=$(command -v "$name") || {{ echo "There is no $name. Give the mapper's path." >&2; exit 2; }}
case $mapper in /*) ;; *) mapper=$PWD/$mapper ;; esac
cd "$(dirname "$0")" || exit 2
for cfg in */{_NAME}.cfg; do
    folder=${{cfg%/*}}
    rm -f "$folder/{_NAME}.wk"
    (cd "$folder" && "$mapper" {_NAME}.cfg >{_LOG} 2>&1)
    if [ -f "$folder/{_NAME}.wk" ]; then echo "$folder: compiled"; else echo "$folder: FAILED, see $folder/{_LOG}"; fi
done
echo "Now run: bitwright compare $PWD"
"""


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


@dataclass(frozen=True)
class _Trial:
    """An op after a first convolution."""

    op: Callable[[], nn.Module]
    side: int = 16
    overrides: dict[str, NNIE] = field(default_factory=dict)
    yuv: bool = False


def _conv(*args: Any, **options: Any) -> Any:
    return partial(nn.Conv2d, _WIDE, _WIDE, *args, **options)


def _resize(**options: Any) -> Any:
    return partial(nn.Upsample, **options)


def _after_relu(op: Callable[..., nn.Module], *args: Any) -> nn.Module:
    """Return an op that cannot merge into the convolution, since a ReLU has."""
    return nn.Sequential(nn.ReLU(), nn.BatchNorm2d(_WIDE), op(*args))


TRIALS = {
    "Convolution": _Trial(_conv(3, padding=1)),
    "Convolution with a kernel of 6 to 11": _Trial(_conv(7, 2, 3)),
    "Convolution with a kernel over 11, a stride over 4, or unusual dilation": _Trial(_conv((13, 3), 5, 6, (1, 2))),
    "Convolution with several channels a group": _Trial(_conv(3, groups=4)),
    "Convolution between Permutes": _Trial(_resize(size=24, mode="bilinear", align_corners=True)),
    "DepthwiseConv 3x3": _Trial(_conv(3, groups=_WIDE)),
    "DepthwiseConv other than 3x3 with stride 1 or 2": _Trial(_conv(5, groups=_WIDE)),
    "Deconvolution 2x2": _Trial(partial(nn.PixelShuffle, 2)),
    "Deconvolution other than 2x2 with stride 2": _Trial(partial(nn.ConvTranspose2d, _WIDE, _WIDE, 4, 2, 1)),
    "InnerProduct": _Trial(lambda: nn.Sequential(nn.Flatten(), nn.Linear(_WIDE * 64, 10)), 8),
    "Max pooling 2x2 or 3x3": _Trial(partial(nn.MaxPool2d, 3, 2, 1)),
    "Max pooling 5x5, 9x9 or 13x13": _Trial(partial(nn.MaxPool2d, 5, 1, 2)),
    "Max pooling of another size": _Trial(_resize(scale_factor=(2, 1))),
    "Average pooling 7x7 or 14x14": _Trial(partial(nn.AdaptiveAvgPool2d, 1), 14),
    "Average pooling of another size": _Trial(partial(nn.AvgPool2d, 3, 1, 1)),
    "Global pooling": _Trial(partial(nn.AdaptiveAvgPool2d, 1)),
    "Upsample by 2": _Trial(_resize(scale_factor=2)),
    "Upsample by another factor": _Trial(_resize(scale_factor=3)),
    "ReLU": _Trial(nn.ReLU),
    "Leaky ReLU": _Trial(partial(nn.LeakyReLU, 0.1)),
    "PReLU in place": _Trial(partial(nn.PReLU, _WIDE)),
    "PReLU": _Trial(partial(_after_relu, nn.PReLU, _WIDE)),
    "Sigmoid in place": _Trial(nn.Sigmoid),
    "Sigmoid in a DepthwiseConv": _Trial(lambda: Rescaled("silu", 2.0 ** (torch.arange(_WIDE) % 4), None)),
    "Sigmoid": _Trial(nn.SiLU),
    "TanH": _Trial(nn.Tanh),
    "BatchNorm and Scale in a Convolution": _Trial(nn.ReLU6),
    "BatchNorm": _Trial(partial(_after_relu, nn.ReLU)),
    "Scale after a BatchNorm": _Trial(nn.Hardswish),
    "Eltwise SUM or MAX": _Trial(partial(_Function, lambda x: x.maximum(F.max_pool2d(x, 3, 1, 1) - x))),
    "Eltwise PROD": _Trial(partial(_Function, lambda x: x * F.adaptive_avg_pool2d(x, 1).sigmoid()), 14),
    "Eltwise with coefficients": _Trial(partial(_Function, lambda x: x.add(F.max_pool2d(x, 3, 1, 1), alpha=0.3))),
    "Power with an exponent": _Trial(partial(nn.LPPool2d, 2, 2)),
    "Concat on channels": _Trial(partial(_Function, lambda x: torch.cat([x, F.max_pool2d(x, 3, 1, 1)], 1))),
    "Concat on height": _Trial(partial(_Function, lambda x: torch.cat([x, F.max_pool2d(x, 3, 1, 1)], 2))),
    "Concat on width": _Trial(partial(_Function, lambda x: torch.cat([x, F.max_pool2d(x, 3, 1, 1)], 3))),
    "Slice on channels": _Trial(partial(_Function, lambda x: torch.add(*x.chunk(2, 1)))),
    "Slice on height or width": _Trial(_resize(scale_factor=2, mode="bilinear")),
    "Permute": _Trial(partial(_Function, lambda x: x.permute(0, 2, 3, 1))),
    "Two Permutes in a row": _Trial(partial(_Function, lambda x: x.permute(0, 3, 1, 2))),
    "Reshape": _Trial(partial(_Function, lambda x: x.reshape(-1, 2, 128, 16))),
    "Reshape to three axes": _Trial(partial(nn.Flatten, 2)),
    "Flatten": _Trial(nn.Flatten),
    "Softmax": _Trial(partial(nn.Softmax, 1)),
    "Normalize": _Trial(lambda: nn.Sequential(_Function(F.normalize), _conv(1)())),
    "LRN": _Trial(lambda: nn.Sequential(nn.LocalResponseNorm(5), _conv(1)())),
    "A 16-bit layer among 8-bit ones": _Trial(_conv(3), overrides={"1": NNIE(16)}),
    "YUV420SP input": _Trial(_conv(3), yuv=True),
}


def folder_name(form: str) -> str:
    return "_".join(re.findall("[a-z0-9]+", form.lower())[:7])


def write_selftest(folder: Path) -> str:
    claim = Claim(
        folder,
        [SCRIPT, *(f"{folder_name(form)}/{_NAME}.cfg" for form in TRIALS)],
        partial(recorded_files, folder, _RECORD),
        "another --out",
        seal=lambda scratch: append_record(scratch, _RECORD, files_in(scratch)),
    )
    with claimed(claim), staged(folder) as scratch, torch.random.fork_rng([]):
        for form in track(list(TRIALS), "Writing"):
            torch.default_generator.manual_seed(0)
            _write(TRIALS[form], scratch / folder_name(form))
        (scratch / SCRIPT).write_text(_SCRIPT_TEXT, newline="\n")
    return (
        f"Wrote {len(TRIALS)} networks in {folder}. Compile them with: sh {folder / SCRIPT} path/to/nnie_mapper\n"
        f"Then read the results with: bitwright compare {folder}"
    )


def _write(trial: _Trial, folder: Path) -> None:
    first = nn.Conv2d(3, _WIDE, 3, padding=1)
    first.weight.data *= 8  # so that values reach the bends of ReLU6 and hard swish
    model, preprocess = nn.Sequential(first, trial.op()).eval(), Preprocess(0.5, 0.5, scale=1 / 256)
    images = preprocess(torch.randint(256, (_IMAGES, 3, trial.side, trial.side)))
    settings = Settings(NNIE(), trial.overrides, preprocess, outputs=("1",))
    cfg = write_mapper_files(model, images[:1], folder, _NAME, settings, images, trial.yuv).cfg
    cfg.write_text(cfg.read_text().replace("[log_level] 0", "[log_level] 3"), newline="\n")  # for the dumps


def is_selftest(path: Path) -> bool:
    return path.is_dir() and (path / SCRIPT).is_file()


def read_results(folder: Path) -> tuple[str, bool]:
    """Return a table of what the mapper made of each form, and whether all is as simulated."""
    places = {form: folder / folder_name(form) for form in TRIALS}
    if not any((place / name).exists() for place in places.values() for name in (_LOG, f"{_NAME}.wk")):
        raise ArgumentError(f"{folder} has no results yet. Run: sh {folder / SCRIPT} path/to/nnie_mapper")
    results = {form: _result(places[form]) for form in track(list(places), "Comparing")}
    rows = [[form, GRADES[form], *result[:2]] for form, result in results.items()]
    faults = [f"{places[form].name}: {fault}" for form, (_, _, fault) in results.items() if fault]
    compiled = sum(result[0] not in ("REFUSED", "not run") for result in results.values())
    refused = sum(result[0] == "REFUSED" for result in results.values())
    lines = [
        table("What the mapper made of each form", ["Form", "Evidence so far", "Compiled file", "Dumps"], rows),
        "",
    ]
    return "\n".join(
        [
            *lines,
            *faults,
            f"{compiled} of {len(rows)} were compiled, and {len(faults) - refused} of those have a fault.",
        ]
    ), not faults


def _result(folder: Path) -> tuple[str, str, str]:
    """Return the verdicts on the compiled file and on the dumps, and any fault."""
    cfg, wk = folder / f"{_NAME}.cfg", folder / f"{_NAME}.wk"
    if not wk.exists():
        return (
            ("REFUSED", "", f"There is no .wk file. See {folder / _LOG}.")
            if (folder / _LOG).exists()
            else ("not run", "", "")
        )
    verdicts, faults = [], []
    has_dumps = any(folder.glob("mapper_quant/*.hex"))
    for result in [wk, folder] if has_dumps else [wk]:
        try:
            comparison = compare_files(cfg, result)
            verdicts.append("DIFFERS" if comparison.first_fault else "agrees")
            faults += [comparison.verdict()] * bool(comparison.first_fault)
        except ArgumentError as error:  # one unreadable result must not hide the others
            verdicts.append("UNREADABLE")
            faults.append(str(error))
    return verdicts[0], verdicts[1] if has_dumps else "none", " ".join(faults)
