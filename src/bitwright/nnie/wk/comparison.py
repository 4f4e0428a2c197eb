"""Compare a compiled file with what the simulation makes of the same Caffe model."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...console import table
from ...formats import GFPQ
from ...kernels.gfpq import GFPQ_SPECS
from ...kernels.strides import swap_channels
from ..blobs import blob_sides
from ..config import IMAGE, Config
from ..fixed_point import ONE
from ..hardware import Hardware, Unit
from ..layers import WEIGHTED
from ..limits import MAX_NAME
from ..parameters import factor_and_shift, weight_z
from .contents import Z_STEPS, CompiledNetwork, CompiledWeights, sides
from .matching import CONVOLUTIONS, Matching, is_unseen

DEAD = 1e-5  # the mapper treats a group whose weights are all smaller in a way of its own
_SLACK = 1e-5  # relative: the mapper's float32, and the six digits of its dumps
_FIGURES = ("weight z", "codes", "biases", "multipliers", "shifts")
_NO_LAYER = ("Concat", "Slice", "Reshape", "Flatten", "Permute")  # often, or always
_FAR = 8  # sixteenths of an octave


@dataclass
class Finding:
    """One layer of the prototxt, with those that merge into it."""

    layer: str
    hardware_layers: int = 0
    input_ranges: list[float] = field(default_factory=list)  # the largest level of each rounded input
    range_gap: int | None = None  # the mapper's less the simulation's, in 1/16 octaves; of several inputs, the widest
    # By figure, for how many channels it was compared, and is just the same. A weight z counts once a group.
    compared: Counter[str] = field(default_factory=Counter)
    equal: Counter[str] = field(default_factory=Counter)
    unchecked: str = ""  # why its weights were not compared
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def fault(self, text: str) -> None:
        if text not in self.faults:
            self.faults.append(text)

    @property
    def verdict(self) -> str:
        if self.faults:
            return "DIFFERS"
        if self.unchecked:
            return "not checked"
        return "agrees" if self.compared else "found"


@dataclass
class Comparison:
    """Each layer's finding. It prints as a table and a verdict."""

    title: str
    findings: list[Finding]  # in the network's order
    notes: list[str]

    @property
    def first_fault(self) -> Finding | None:
        return next((each for each in self.findings if each.faults), None)

    def __str__(self) -> str:
        rows = [
            [
                each.layer,
                str(each.hardware_layers or ""),
                ", ".join(f"{top:.4g}" for top in each.input_ranges),
                "" if each.range_gap is None else f"{each.range_gap:+}",
                *(f"{each.equal[name]}/{each.compared[name]}" * bool(each.compared[name]) for name in _FIGURES[1:4]),
                each.verdict,
            ]
            for each in self.findings
        ]
        numeric = ["Layers", "Input range", "Gap", "Codes", "Biases", "Multipliers"]
        lines = [table(self.title, ["Layer", *numeric, "Verdict"], rows, numeric), ""]
        lines.append("Codes, biases and multipliers count the channels that are just the same.")
        lines.append('"found" says that the layer\'s type, shape and storage agree. Only dumps show what it computes.')
        lines += self.notes + [f"{each.layer}: {note}." for each in self.findings for note in each.notes]
        for reason, count in Counter(each.unchecked for each in self.findings if each.unchecked).items():
            lines.append(f"Not checked: {count} of the layers, since {reason}.")
        return "\n".join([*lines, "", self.verdict()])

    def verdict(self) -> str:
        if (wrong := self.first_fault) is None:
            compared = sum(bool(each.compared) for each in self.findings)
            found = sum(not (each.compared or each.unchecked) for each in self.findings)
            return f"No layer differs: the weights of {compared} agree, and {found} more were found."
        others = sum(bool(each.faults) for each in self.findings) - 1
        more = f" {others} more differ{'s' * (others == 1)}." * bool(others)
        return f"The first layer that goes wrong is {wrong.layer}: {', and '.join(wrong.faults)}.{more}"


def compare(hardware: Hardware, compiled: CompiledNetwork, title: str, own_z: Mapping[str, Tensor]) -> Comparison:
    """`own_z` has the simulation's ranges, as `Chip.z` does, or is empty."""
    matching = Matching(hardware, compiled)
    findings = [_checked(matching, unit, own_z.get(unit.layer.name)) for unit in hardware.units]
    ends = _ends(matching, compiled)
    findings = [each for each in (*findings, ends) if each.hardware_layers or each.faults or each.unchecked]
    notes = []
    if own_z:
        notes.append("A gap is the mapper's range less that of the cfg's images here, in steps of 1/16 octave.")
    if far := [each.layer for each in findings if abs(each.range_gap or 0) > _FAR]:
        notes.append(
            f"{len(far)} ranges are far from those, first at {far[0]}. Check that the mapper ran on the same images, "
            "mean and scale."
        )
    return Comparison(title, findings, notes)


def check_data_scales(config: Config, names: Iterable[str], compiled: CompiledNetwork) -> list[Finding]:
    """Return a finding for each image that the file scales otherwise than the cfg says."""
    findings, starts = [], (layer for layer in compiled.layers if layer.type == "Preprocess")
    for name, spec, layer in zip(names, config.inputs, starts, strict=False):
        wanted = round(spec.data_scale * ONE) if spec.norm_type >= 3 else ONE
        if spec.image_type == IMAGE and layer.data_scale not in (None, wanted / ONE):
            findings.append(Finding(name, faults=[f"its data_scale is {layer.data_scale}, not {wanted / ONE}"]))
    return findings


def _checked(matching: Matching, unit: Unit, own_z: Tensor | None) -> Finding:
    layer, found = unit.layer, matching.of(unit)
    finding = Finding(layer.name, len(found))
    if not found:
        if is_unseen(unit):
            finding.unchecked = "it is not known how a file shows their type"
        elif layer.type not in _NO_LAYER:
            finding.fault(f"the file has no {layer.type} that gives {sides(matching.shapes[unit.outputs[0]][1:])}")
        return finding
    _note_ranges(finding, matching, unit, own_z)
    _check_storage(finding, matching, unit)
    if layer.type in CONVOLUTIONS and matching.places[unit].start < matching.earliest(unit):
        finding.fault("the file has its weights in an earlier layer")
    if layer.type in (*CONVOLUTIONS, "Pooling"):
        _check_settings(finding, matching, unit)
    if layer.type in WEIGHTED:
        weights = [each.weights for each in found if each.weights is not None]
        if len(weights) < len(found):
            finding.unchecked = "it is not known how the file lays out their weights"
        elif not all(each.blobs for each in (layer, *unit.norms)):
            finding.unchecked = "their float weights are missing"
        elif weights[0].bits != unit.bits:
            finding.fault(f"its weights have {weights[0].bits} bits, and the cfg asks for {unit.bits}")
        else:
            _check_weights(finding, unit, weights, found[0].input_z[0])
    return finding


def _note_ranges(finding: Finding, matching: Matching, unit: Unit, own_z: Tensor | None) -> None:
    spec, gaps = GFPQ_SPECS[unit.bits], []
    for index, buffer in enumerate(unit.inputs):
        if unit.rounds[index] and (z := matching.z_of(buffer)) is not None:
            finding.input_ranges.append(2 ** min(z / Z_STEPS + spec.top / spec.steps, 1000))
            if own_z is not None:
                gaps.append(round(16 * (z / Z_STEPS - int(own_z[index]) / spec.steps)))
            read = matching.of(unit)[0].input_z
            if unit.layer.type in CONVOLUTIONS and read and read[0] != z:
                gain = 2 ** min((read[0] - z) / Z_STEPS, 100) - 1
                finding.notes.append(
                    f"it reads with z {read[0]} what is stored with {z}, which may change its input by {gain:+.1%}"
                )
    finding.range_gap = max(gaps, key=abs, default=None)


def _check_storage(finding: Finding, matching: Matching, unit: Unit) -> None:
    buffer = unit.outputs[0]
    ours, theirs = buffer.bits, matching.writers[buffer].bits
    # Other readers are known to round what they load, so for them it is all one.
    matters = theirs is not None or any(each.layer.type in ("Power", "Sigmoid", "TanH") for each in buffer.readers)
    if ours != theirs and matters:
        shown = ["linear values" if bits is None else f"{bits}-bit codes" for bits in (theirs, ours)]
        finding.fault("its output is stored as {}, and simulated as {}".format(*shown))


def _check_settings(finding: Finding, matching: Matching, unit: Unit) -> None:
    p, theirs, last = unit.layer.params, matching.of(unit)[0], matching.writers[unit.outputs[0]]
    if theirs.stride is None:  # only a build for the chip shows them
        return
    if not p.get("global_pooling") and theirs.kernel is not None:
        extent = tuple((size - 1) * gap + 1 for size, gap in zip(p["kernel"], p.get("dilation", (1, 1)), strict=True))
        is_rearranged = theirs.stride[0] < p["stride"][0]  # the mapper can turn an image's rows into channels
        if theirs.kernel[is_rearranged:] != extent[is_rearranged:]:
            finding.fault(f"its kernel spans {sides(theirs.kernel)}, not {sides(extent)}")
    ours = "" if unit.activation is None else unit.activation.type
    ours = "leaky ReLU" if unit.activation is not None and unit.activation.params.get("negative_slope") else ours
    # No known file has a merged PReLU or TanH, and the code of a Sigmoid is a guess.
    is_known = ours in ("", "ReLU", "leaky ReLU") or theirs.activation == "ReLU"
    if is_known and ours != theirs.activation and last is matching.of(unit)[-1]:
        finding.fault(f"its activation is {theirs.activation or 'none'}, and the prototxt's is {ours or 'none'}")


def _check_weights(finding: Finding, unit: Unit, weights: list[CompiledWeights], input_z: int) -> None:
    layer, fmt = unit.layer, GFPQ(unit.bits)
    weight, count = layer.blobs[0].double(), layer.params["num_output"]
    if layer.type == "Deconvolution":
        weight = swap_channels(weight.reshape(-1, count // layer.groups, *layer.params["kernel"]), layer.groups)
    plain = torch.ones(count, dtype=torch.float64), torch.zeros(count, dtype=torch.float64)
    bias = layer.blobs[1].double().flatten() if len(layer.blobs) > 1 else plain[1]
    parts = (weight.reshape(count, -1), bias, *(factor_and_shift(unit.norms) if unit.norms else plain))
    groups = zip(*(x.chunk(layer.groups) for x in parts), weight_z(layer, fmt).tolist(), weights, strict=True)
    for rows, bias, factor, shift, own_z, theirs in groups:
        peak, z = float(rows.abs().amax()), own_z * Z_STEPS // GFPQ_SPECS[fmt.bits].steps
        if peak < DEAD:
            if theirs.z is not None and theirs.z > Z_STEPS * math.log2(DEAD):
                finding.fault("its weights differ")
            continue
        if theirs.z is not None:
            _count(finding, "weight z", torch.tensor(theirs.z == z))
            nearby = [_file_z(fmt, peak * gain) for gain in (1 - _SLACK, 1 + _SLACK)]
            if theirs.z not in (z, *nearby) and rows.amin() != rows.amax():  # equal weights have a rule of their own
                finding.fault(
                    f"its weights' range is {2 ** min((theirs.z - z) / Z_STEPS, 100):.3g} times the caffemodel's"
                )
                return
            z = theirs.z
        if not _check_codes(finding, fmt, rows.reshape(len(theirs.codes), -1), z, theirs.codes):
            finding.fault("its weights differ")
        step = 2.0 ** ((z + input_z) / Z_STEPS)
        expected = {
            ("biases", "its bias differs"): (bias / step, theirs.biases),
            ("multipliers", "its multipliers differ"): (factor * step * 2.0**theirs.exponent, theirs.multipliers),
            ("shifts", "its shifts differ"): (shift * ONE, theirs.shifts),
        }
        for (name, fault), (exact, words) in expected.items():
            ours = exact.round().clamp(-(2**31), 2**31 - 1)
            _count(finding, name, ours == words)
            if ((ours - words).abs() > 1 + _SLACK * ours.abs()).any():
                finding.fault(fault)


def _file_z(fmt: GFPQ, peak: float) -> int:
    return int(fmt.qparams(*torch.tensor([0, peak], dtype=torch.float64))) * Z_STEPS // GFPQ_SPECS[fmt.bits].steps


def _count(finding: Finding, name: str, equal: Tensor) -> None:
    finding.compared[name] += equal.numel()
    finding.equal[name] += int(equal.sum())


def _check_codes(finding: Finding, fmt: GFPQ, rows: Tensor, z: int, codes: Tensor) -> bool:
    """Return whether each row has the same codes, in any order. A weight on the edge between two may have either."""
    spec = GFPQ_SPECS[fmt.bits]
    if codes.shape[1] < rows.shape[1]:
        return False
    own_z = torch.tensor([z * spec.steps // Z_STEPS], dtype=torch.int32)
    padded = torch.nn.functional.pad(rows.float(), (0, codes.shape[1] - rows.shape[1]))

    def in_order(codes: Tensor) -> Tensor:
        codes = codes.short()
        return torch.where(codes < spec.sign, codes + 1, spec.sign - codes).sort(1).values

    low, ours, high = (in_order(fmt.encode(padded + padded.abs() * gain, own_z)) for gain in (-_SLACK, 0, _SLACK))
    theirs = in_order(codes)
    _count(finding, "codes", (ours == theirs).all(1))
    return bool(((low <= theirs) & (theirs <= high)).all())


def _ends(matching: Matching, compiled: CompiledNetwork) -> Finding:
    """Check the inputs and outputs against the manifest's order and shapes, and look for layers that are left over."""
    finding, hardware = Finding("(network)"), matching.hardware
    for role, ours, theirs in (
        ("inputs", hardware.inputs, compiled.inputs),
        ("outputs", hardware.outputs, compiled.outputs),
    ):
        expected = [blob_sides(matching.shapes[buffer]) for buffer in ours.values()]
        names = [name[:MAX_NAME] for name in ours]
        is_reordered = names != [name for name, _ in theirs] and sorted(names) == sorted(name for name, _ in theirs)
        if is_reordered or expected != [shape for _, shape in theirs]:
            listed = [
                ", ".join(f"{name} ({sides(shape)})" for name, shape in each)
                for each in (theirs, zip(names, expected, strict=True))
            ]
            finding.fault(f"its {role} are {listed[0]}, not {listed[1]}")
    spare = [layer for layer, free in zip(matching.layers, matching.free, strict=True) if free]
    if kinds := Counter(x.type for x in spare if x.type in WEIGHTED or (x.type == "Pooling" and x.kernel != (1, 1))):
        listed = [f"{count} {kind}" for kind, count in kinds.items()]
        finding.fault(f"the file has layers that the prototxt lacks: {', '.join(listed)}")
    return finding
