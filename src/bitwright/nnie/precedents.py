"""How well it is known that the mapper accepts each form of layer. The sources are in `docs/ops.md`.

A: a prototxt beside its compiled file. B: a compiled file alone. C: a porter's prototxt with a cfg or a report from a
board. D: only a converter or a document. "none": nothing was found, which is not a refusal.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from .hardware import Hardware, Unit

GRADES = {
    "Convolution": "A",
    "Convolution with a kernel of 6 to 11": "B",
    "Convolution with a kernel over 11, a stride over 4, or unusual dilation": "none",
    "Convolution with several channels a group": "none",
    "Convolution between Permutes": "none",
    "DepthwiseConv 3x3": "B",
    "DepthwiseConv other than 3x3 with stride 1 or 2": "none",
    "Deconvolution 2x2": "A",
    "Deconvolution other than 2x2 with stride 2": "none",
    "InnerProduct": "B",
    "Max pooling 2x2 or 3x3": "A",
    "Max pooling 5x5, 9x9 or 13x13": "C",
    "Max pooling of another size": "none",
    "Average pooling 7x7 or 14x14": "C",
    "Average pooling of another size": "none",
    "Global pooling": "D",
    "Upsample by 2": "C",
    "Upsample by another factor": "none",
    "ReLU": "A",
    "Leaky ReLU": "B",
    "PReLU in place": "D",
    "PReLU": "B",
    "Sigmoid in place": "B",
    "Sigmoid in a DepthwiseConv": "none",
    "Sigmoid": "C",
    "TanH": "D",
    "BatchNorm and Scale in a Convolution": "A",
    "BatchNorm": "A",
    "Scale after a BatchNorm": "B",
    "Eltwise SUM or MAX": "A",
    "Eltwise PROD": "C",
    "Eltwise with coefficients": "none",
    "Power with an exponent": "D",
    "Concat on channels": "A",
    "Concat on height": "D",
    "Concat on width": "none",
    "Slice on channels": "A",
    "Slice on height or width": "D",
    "Permute": "A",
    "Two Permutes in a row": "none",
    "Reshape": "A",
    "Reshape to three axes": "none",
    "Flatten": "B",
    "Softmax": "B",
    "Normalize": "A",
    "LRN": "B",
    "A 16-bit layer among 8-bit ones": "none",
    "YUV420SP input": "D",
}


@dataclass(frozen=True)
class Form:
    """One form of layer in an export."""

    name: str
    grade: str  # from "A", the best, to "D", or "none"
    layers: list[str]

    @property
    def has_little_evidence(self) -> bool:
        return self.grade in ("D", "none")


def forms_in(hardware: Hardware, yuv_inputs: list[str] | None = None) -> list[Form]:
    """Return the forms in a network that the lowerings wrote, with the best known last."""
    found: dict[str, list[str]] = {"YUV420SP input": yuv_inputs} if yuv_inputs else {}
    is_mixed = any(unit.bits == 8 and any(unit.rounds) for unit in hardware.units)
    for unit in hardware.units:
        for name in (*_forms(unit), *["A 16-bit layer among 8-bit ones"] * (is_mixed and unit.bits == 16)):
            found.setdefault(name, []).append(unit.layer.name)
    forms = [Form(name, GRADES[name], layers) for name, layers in found.items()]
    return sorted(forms, key=lambda form: form.grade, reverse=True)


def _forms(unit: Unit) -> Iterator[str]:
    layer, source = unit.layer, unit.inputs[0].writer
    after_permute = source is not None and source.layer.type == "Permute"
    if layer.type == "Convolution" and after_permute:
        yield "Convolution between Permutes"
    if layer.type == "Convolution" and layer.groups > 1:
        yield "Convolution with several channels a group"
    yield "Two Permutes in a row" if after_permute and layer.type == "Permute" else _own_form(unit)
    if unit.norms:
        yield "BatchNorm and Scale in a Convolution"
    if (merged := unit.activation) is not None:
        in_place = {"PReLU": "PReLU in place", "Sigmoid": "Sigmoid in place"}
        if layer.type == "DepthwiseConv":
            in_place["Sigmoid"] = "Sigmoid in a DepthwiseConv"
        yield "Leaky ReLU" if merged.params.get("negative_slope") else in_place.get(merged.type, merged.type)


def _own_form(unit: Unit) -> str:
    kind, p = unit.layer.type, unit.layer.params
    match kind:
        case "Convolution":
            dilations = {gap for gap, size in zip(p["dilation"], p["kernel"], strict=True) if size > 1}
            if max(p["kernel"]) > 11 or max(p["stride"]) > 4 or len(dilations) > 1 or max(p["dilation"]) > 16:
                return "Convolution with a kernel over 11, a stride over 4, or unusual dilation"
            return kind if max(p["kernel"]) <= 5 else "Convolution with a kernel of 6 to 11"
        case "DepthwiseConv":
            is_seen = (p["kernel"], p["dilation"]) == ((3, 3), (1, 1)) and p["stride"] in ((1, 1), (2, 2))
            return "DepthwiseConv 3x3" if is_seen else "DepthwiseConv other than 3x3 with stride 1 or 2"
        case "Deconvolution":
            is_plain = p["group"] == 1 or unit.layer.blobs[0].shape[:2] == (p["group"], 1)
            is_seen = is_plain and (p["kernel"], p["stride"], p["pad"]) == ((2, 2), (2, 2), (0, 0))
            return "Deconvolution 2x2" if is_seen else "Deconvolution other than 2x2 with stride 2"
        case "Pooling" if p.get("global_pooling"):
            return "Global pooling"
        case "Pooling" if p["pool"] == "AVE":
            is_seen = p["kernel"] in ((7, 7), (14, 14))
            return "Average pooling 7x7 or 14x14" if is_seen else "Average pooling of another size"
        case "Pooling" if p["kernel"] in ((2, 2), (3, 3)):
            return "Max pooling 2x2 or 3x3"
        case "Pooling":
            is_seen = p["kernel"] in ((5, 5), (9, 9), (13, 13)) and p["stride"] == (1, 1)
            return "Max pooling 5x5, 9x9 or 13x13" if is_seen else "Max pooling of another size"
        case "Upsample":
            return "Upsample by 2" if p["scale"] == 2 else "Upsample by another factor"
        case "ReLU" if p.get("negative_slope"):
            return "Leaky ReLU"
        case "Eltwise" if p.get("coeff"):
            return "Eltwise with coefficients"
        case "Eltwise":
            return "Eltwise PROD" if p["operation"] == "PROD" else "Eltwise SUM or MAX"
        case "Concat":
            return ("Concat on channels", "Concat on height", "Concat on width")[p["axis"] - 1]
        case "Reshape" if len(p["shape"]) == 3:
            return "Reshape to three axes"
        case "Slice":
            return "Slice on channels" if p["axis"] == 1 else "Slice on height or width"
    return {"Scale": "Scale after a BatchNorm", "Power": "Power with an exponent"}.get(kind, kind)
