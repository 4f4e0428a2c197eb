"""The table of checks, and the verdict on one network: agreement, a refusal for a true cause, or a failure."""

import importlib
import re
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import bitwright as bw
from tests.differential import export_checks, model_checks
from tests.differential.compare import Difference, NotComparable
from tests.differential.runs import backward


class Check(NamedTuple):
    function: Callable  # (case, target, note)
    target: str
    needs: tuple[str, ...] = ()  # modules, or attributes of one


CHECKS = {
    **{
        f"{function.__name__}/{target}": Check(function, target)
        for function in (model_checks.float_mode, model_checks.fused, model_checks.rounded, model_checks.finely_rounded)
        for target in ("nnie", "int8")
    },
    "files/nnie": Check(export_checks.nnie_files, "nnie"),
    "opencv/nnie": Check(export_checks.opencv, "nnie", ("cv2:dnn.readNetFromCaffe", "pytest")),
    "onnxruntime/int8": Check(export_checks.onnxruntime, "int8", ("onnx", "onnx_ir", "onnxscript", "onnxruntime")),
}

# Any other warning of the library's is a failure.
EXPECTED_WARNINGS = (
    r"The mapper gets \d+ calibration inputs",
    r"The network starts at",
    r"The network ends after",
    r"The result of .* holds values up to .* beside others",
    r"Of the model's outputs, the files lack",
    r"onnxruntime runs \d+ of the \d+ layers in float",
    r"This CPU has no VNNI",
    r"The file does not round at",  # as at a layer whose result is overwritten; the outputs are still compared
)
AFTER_A_LOST_BIAS = r"far from float|rounded otherwise|cannot hold the bias|hardswish\d+:step0"
# It takes no output padding as large as the stride, and merges a Pad into a pool that is too small for it.
ONNXRUNTIME_LIMITS = r"may be too large for stride|Pad should be smaller than kernel"


def missing_for(name):
    """Return what this machine lacks for a check."""
    missing = []
    for need in CHECKS[name].needs:
        module, _, path = need.partition(":")
        try:
            found = importlib.import_module(module)
            for attribute in filter(None, path.split(".")):
                found = getattr(found, attribute)
        except (ImportError, AttributeError):
            missing.append(need)
    return missing


@dataclass
class Verdict:
    outcome: str = "agreed"  # or "refused", "skipped" or "failed"
    kind: str = ""  # of failure; shrinking keeps it
    detail: str = ""
    notes: list[str] = field(default_factory=list)  # refusals' causes, warnings and explained differences, to count


class _Notes:
    def __init__(self, notes, caught):
        self.notes, self.caught = notes, caught

    def __call__(self, text):
        self.notes.append(text)

    def was_warned(self, pattern):
        return any(re.search(pattern, str(each.message)) for each in self.caught)


def judge(name, case):
    check, verdict = CHECKS[name], Verdict()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            try:
                if check.function.__module__ == model_checks.__name__:
                    _require_backward(case)
                check.function(case, check.target, _Notes(verdict.notes, caught))
            except NotComparable as reason:
                verdict.outcome = "skipped"
                verdict.notes.append(f"skipped: {reason}")
            except bw.BitwrightError as error:
                verdict.outcome = "refused"
                verdict.notes += [f"refused: {cause}" for cause in _true_causes(error, case, check)]
            verdict.notes += dict.fromkeys(f"warned: {_expected(each, case)}" for each in caught)
        except Difference as difference:
            is_by_bias = (check.target == "nnie" or name == "finely_rounded/int8") and re.search(
                AFTER_A_LOST_BIAS, str(difference)
            )
            if is_by_bias and export_checks.has_zero_activation(case):
                return Verdict(
                    "skipped", notes=["skipped: after a tensor that is always zero, the chip loses the bias"]
                )
            return Verdict("failed", difference.kind, str(difference))
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            place = next((each for each in reversed(frames) if "bitwright" in Path(each.filename).parts), frames[-1])
            kind = f"{type(error).__name__} in {Path(place.filename).name}, {place.name}"
            return Verdict("failed", kind, "".join(traceback.format_exception(error, limit=-6)))
    return verdict


def _require_backward(case):
    try:
        backward(case.model(), case.inputs())
    except RuntimeError as error:
        if not re.search("modified (by an )?inplace", str(error)):
            raise
        raise NotComparable("the original itself overwrites a tensor that its backward needs") from error


def _true_causes(error, case, check):
    """Return the causes that the refusal names. Each must be one that the network's steps have declared."""
    heading, *problems = str(error).partition("\nWhat you can do:")[0].split("\n  ")
    if heading.startswith("Nothing to quantize") and check.target == "int8" and case.options.override:
        layers = re.findall(r"self\.(\w+) = .*nn\.(?:Conv|Linear)", case.source)
        if layers == [case.options.override]:
            return ["the only layer is kept in float"]
    if case.mixes_images and "Expected more than 1 value per channel" in heading:
        return ["a BatchNorm without running statistics cannot take one image"]
    if "or it was always zero" in heading and export_checks.has_zero_tensor(case):
        return ["a tensor is always zero, and so has no range"]
    if "depend on the memory layout" in heading and case.options.channels_last and ".contiguous()" in case.source:
        return ["contiguous() copies in one layout only, and its result is written into"]
    if heading.startswith("onnxruntime cannot run") and (limit := re.search(ONNXRUNTIME_LIMITS, heading)):
        return [f"onnxruntime: {limit[0]}"]
    if heading.startswith("PyTorch cannot export"):
        problems = [heading]
    elif not heading.startswith("NNIE cannot run this model"):
        raise Difference(f"refused: {_outline(heading)}", str(error))
    found = []
    for problem in problems:
        if not (causes := [cause for cause in case.causes if re.search(cause, problem)]):
            raise Difference(f"refused: {_outline(problem.partition(': ')[2])}", str(error))
        found.append(causes[0])
    return list(dict.fromkeys(found))


def _expected(warning, case):
    text = str(warning.message)
    if not issubclass(warning.category, bw.BitwrightWarning):
        return f"{warning.category.__name__}, {_outline(text)}"
    if re.match("The values of .* stay under 0.01", text) and export_checks.has_activation_under(case, 0.01):
        return "a tensor is too small for the chip's steps"
    for pattern in EXPECTED_WARNINGS:
        if re.match(pattern, text):
            return pattern.replace(r"\d+", "N")
    raise Difference(f"warned: {_outline(text)}", text)


def _outline(message):
    """The first words, without what differs between networks."""
    return " ".join(re.sub(r"\S*\d\S*", "N", message).split()[:7])
