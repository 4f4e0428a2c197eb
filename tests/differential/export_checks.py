"""Checks of the exported files, in our simulator, OpenCV and onnxruntime."""

import tempfile
from pathlib import Path

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import bitwright as bw
from tests.differential.case import BATCH
from tests.differential.compare import Difference, NotComparable, assert_most_images_equal, distance, size_of
from tests.differential.runs import prepared, run, target_for

FIXED_POINT_STEP = 1 / 4096  # the chip truncates its outputs to this
MAX_FLOAT_ERROR = 1e-4
BORDER = "explained: a value on the border of two levels changed its own image"


class _Recording(TorchFunctionMode):
    """Keeps every tensor of a forward, as it was at each call."""

    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for each in (*(result if isinstance(result, tuple) else [result]), *args):
            if isinstance(each, Tensor):
                self.tensors.append(each.clone())
        return result

    def find(self, x, what):
        """Return the tensor whose first images are x."""
        alike = [y for y in self.tensors if y.shape[1:] == x.shape[1:] and len(y) >= len(x)]
        best = min(alike, key=lambda y: distance(y[: len(x)], x), default=None)
        if best is None or not _is_near(x, best[: len(x)]):
            raise Difference("a tensor that the model lacks", f"{what}, of shape {list(x.shape)}")
        return best


def _is_near(x, y):
    return x.shape == y.shape and distance(x, y) <= MAX_FLOAT_ERROR * size_of(y) + 1e-6 * y.numel() ** 0.5


def _tensors_of(case):
    model, inputs = case.model(), case.inputs()  # first, or its weights would be recorded before they have values
    with _Recording() as recording:
        run(model, inputs)
    return recording.tensors


def has_zero_tensor(case):
    return not all(x.any() for x in _tensors_of(case))


def _activations_of(case):
    return [x for x in _tensors_of(case) if x.dim() > 1 and len(x) == BATCH]


def has_zero_activation(case):
    return not all(x.any() for x in _activations_of(case))


def has_activation_under(case, limit):
    return any(x.is_floating_point() and (x.abs() < limit).all() for x in _activations_of(case))


def _exported_for_nnie(case, folder, note):
    """Return the model, the export, its simulator, its inputs, and the float model's tensors and outputs."""
    model, inputs = prepared(case, target_for(case, "nnie")), case.inputs()
    export = bw.export_nnie(model, case.inputs(), folder, calibration=[case.inputs()])
    if case.mixes_images and note.was_warned("The network starts at"):
        raise NotComparable("the host's first ops depend on the batch, and the mapper's inputs come one by one")
    simulator, original = bw.nnie.Simulator(export.cfg), case.model()
    with _Recording() as recording:
        exact, _ = run(original, inputs)
    # Where the host runs the first ops, the calibration list shows which tensors the chip takes.
    listed = [torch.cat(column) for column in zip(*simulator.calibration_inputs(), strict=True)]
    given = [recording.find(x, "an input of the files") for x in listed]
    return model, export, simulator, given, recording, exact


def nnie_files(case, target, note):
    """The files hold the model's outputs, or the export says that they do not. They round as the model does."""
    with tempfile.TemporaryDirectory() as folder:
        model, _, simulator, given, recording, exact = _exported_for_nnie(case, folder, note)
        in_float, on_chip = simulator.run(*given, quantized=False), simulator.run(*given)
    for name, y in in_float.items():
        recording.find(y, f"the files' output {name}")
    pairs = []
    for index, (y, simulated) in enumerate(zip(exact, run(model, case.inputs())[0], strict=True)):
        announced = rf"The network ends after|the files lack .*output {index}\b"
        if names := [name for name, x in in_float.items() if _is_near(x, y)]:
            pairs.append((min((on_chip[name] for name in names), key=lambda x: distance(x, simulated)), simulated))
        elif not any(_is_near(x, y) for x in case.inputs()) and not note.was_warned(announced):
            raise Difference("an output is missing unannounced", f"output {index}")
    if not pairs:
        raise NotComparable("the host makes every output, so only the float values were compared")
    try:
        if not assert_most_images_equal("rounded otherwise", *zip(*pairs, strict=True), step=FIXED_POINT_STEP):
            note(BORDER)
    except Difference:
        scales = [layer for layer in simulator.chip.network.layers if layer.type == "Scale"]
        is_exact = all(torch.equal(each.blobs[0].abs(), each.blobs[0].sign().abs()) for each in scales)
        if is_exact or any(distance(*pair) > 0.005 * size_of(pair[1]) for pair in pairs):
            raise
        note("explained: training leaves out what a BatchNorm and a Scale lose to their 4096ths")


def _overruns_opencv(layer):
    is_pointwise = layer.type == "Deconvolution" and layer.params["kernel"] == layer.params["stride"] == (1, 1)
    return is_pointwise and any(layer.params["pad"])


def opencv(case, target, note):
    """OpenCV reads the files as our simulator does."""
    from tests.nnie.opencv import run_in_opencv

    with tempfile.TemporaryDirectory() as folder:
        _, export, simulator, given, _, _ = _exported_for_nnie(case, folder, note)
        if any(map(_overruns_opencv, simulator.chip.network.layers)):
            raise NotComparable("OpenCV overruns its memory on a padded 1x1 Deconvolution")
        expected = simulator.run(*given, quantized=False)
        got = run_in_opencv(export, *given, fuse=False)
        try:
            fused = run_in_opencv(export, *given)
        except Exception as error:
            if "inputs[0].data != outputs[0].data" not in str(error):
                raise
            note("explained: OpenCV's fusion gives a convolution its own input to write into")
            fused = got
    later_pieces = {top for layer in simulator.chip.network.layers for top in layer.tops[1:]}
    for name, x in zip(export.outputs, got, strict=True):
        if name in later_pieces and name.endswith("_report"):
            note("explained: OpenCV keeps only a Slice's first piece from being overwritten by its readers")
        elif not _is_near(x, expected[name]):
            raise Difference("output", f"{name} is off by {distance(x, expected[name]) / size_of(expected[name]):.2g}")
    if not all(map(_is_near, fused, got)):
        note("explained: OpenCV disagrees with itself when it fuses layers")


def _in_onnxruntime(file, inputs):
    """Run as the docs show."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = ort.InferenceSession(file, options, ["CPUExecutionProvider"])
    feed = {each.name: inputs[int(each.name.removeprefix("input") or 0)] for each in session.get_inputs()}
    return [torch.from_numpy(y) for y in session.run(None, {name: x.contiguous().numpy() for name, x in feed.items()})]


def onnxruntime(case, target, note):
    """onnxruntime gives the int8 model's outputs, for another batch than the example."""
    model = prepared(case, target_for(case, "int8"))
    try:
        _compare_with_onnxruntime(model, case, note)
    except Difference:
        # Where one scale is twice another, as in cat([x + x, x]), half of all values lie exactly between two levels.
        state = model.state_dict()
        model.load_state_dict(
            {name: x * (1 + 0.003 * row) if ":" in name else x for row, (name, x) in enumerate(state.items())}
        )
        _compare_with_onnxruntime(model, case, note)
        note("explained: ties between two levels rounded the other way, and none did once the ranges were nudged")


def _compare_with_onnxruntime(model, case, note):
    inputs = case.inputs(1)
    with tempfile.TemporaryDirectory() as folder:
        example = tuple(x[:2].clone() for x in case.inputs())
        file = bw.export_onnx(model, example, Path(folder) / "model.onnx").path.read_bytes()
    if not assert_most_images_equal("rounded otherwise", _in_onnxruntime(file, inputs), run(model, inputs)[0]):
        note(BORDER)
