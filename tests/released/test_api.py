"""The names, arguments and flags that the release documented. Each may gain options, and none may lose or move one."""

import dataclasses
import inspect
from functools import reduce

import pytest
import torch
import typer

import bitwright as bw
from bitwright.cli import app

CALLS = {
    "prepare": lambda model, example_inputs, target=bw.NNIE(), *, overrides=None, batchnorm="frozen", ranges="minmax", preprocess=None, fuse=True: 0,  # noqa: B008, E501
    "calibrate": lambda model, batches, *, method="minmax", percentile=None: 0,
    "finetune": lambda model, batches, *, steps=None, augment=True, checkpoint=None, progress=True: 0,
    "freeze": lambda model: 0,
    "float_mode": lambda model: 0,
    "report": lambda model, batches=None: 0,
    "export_nnie": lambda model, example_inputs, folder, *, name="model", preprocess=None, calibration=None, outputs=None: 0,  # noqa: E501
    "export_onnx": lambda model, example_inputs, path, *, dynamic_batch=True: 0,
    "compress_activations": lambda bits=4, *, adaptive=None, exact=(), offload=False, chunk_bytes=2**30, defragment=False, seed=None: 0,  # noqa: E501
    "compress_activations.summary": lambda self: 0,
    "fold_batchnorm": lambda model, example_inputs: 0,
    "fake_quantize": lambda x, fmt, bounds=None, *, groups=1, transposed=False: 0,
    "NNIE": lambda bits=8: 0,
    "Int8": lambda per="channel", reduce_range=False: 0,
    "GFPQ": lambda bits=8: 0,
    "Affine": lambda bits=8, *, symmetric=False, per="tensor": 0,
    "Affine.zero_point": lambda self, z: 0,
    **dict.fromkeys(["GFPQ.window", "Affine.window"], lambda self, low, high: 0),
    **dict.fromkeys(["GFPQ.unit", "Affine.unit"], lambda self, z: 0),
    **dict.fromkeys(["GFPQ.round", "Affine.round", "GFPQ.encode", "Affine.encode"], lambda self, x, z: 0),
    **dict.fromkeys(["GFPQ.decode", "Affine.decode"], lambda self, codes, z, dtype=torch.float32: 0),
    "reporting.Report.save": lambda self, path: 0,
    "reporting.Report.load": lambda path: 0,
    "nnie.Preprocess": lambda mean=0.0, std=1.0, *, scale=1 / 255, order="RGB": 0,
    "nnie.Simulator": lambda cfg: 0,
    "nnie.Simulator.run": lambda self, *inputs, quantized=True: 0,
    "nnie.Simulator.load": lambda self, image, index=0: 0,
    "nnie.Simulator.from_pixels": lambda self, pixels, index=0: 0,
    "nnie.Simulator.calibration_inputs": lambda self: 0,
    "nnie.from_fixed_point": lambda words: 0,
}  # fmt: skip
FIELDS = {
    "tuning.Finetuning": "calibrated_error error steps calibration held_out",
    "nnie.Export": "cfg inputs outputs float_error range_gaps",
    "int8.Export": "path error integer_layers float_layers",
    "reporting.Report": "target backend device frozen rows rewrites floats examples output_cosines stages"
    " detailed_examples layers histograms sensitivity",
}
COMMANDS = {
    "demo": "--out",
    "simulate": "cfg --images --out --float --device",
    "compare": "cfg dumps",
    "convert": "model --images --out --weights --classes --name --size --grey --mean --std --scale --bgr --bits"
    " --output --steps --batch --augment --no-augment --high-precision --labels --device --target --per --reduce-range",
}


def named(path):
    return reduce(getattr, path.split("."), bw)


def described(function):
    return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("path", CALLS)
def test_arguments(path):
    released, now = described(CALLS[path]), described(named(path))
    positional = [each for each in released if each[1] != inspect.Parameter.KEYWORD_ONLY]
    assert now[: len(positional)] == positional
    assert [each for each in released if each not in now] == []
    assert [name for name, *rest in now if (name, *rest) not in released and rest[1] is inspect.Parameter.empty] == []


@pytest.mark.parametrize("path", FIELDS)
def test_fields(path):
    assert set(FIELDS[path].split()) <= {each.name for each in dataclasses.fields(named(path))}


def test_other_members():
    assert (issubclass(bw.BitwrightError, Exception), issubclass(bw.BitwrightWarning, UserWarning)) == (True, True)
    assert isinstance(bw.nnie.Simulator.input_shapes, property)
    layer = torch.nn.Linear(64, 64)
    with bw.compress_activations() as compressor:
        layer(torch.ones(128, 64))
    summary = compressor.summary()
    (line,) = summary.lines
    assert (line.op, line.kept_as, line.tensors, line.before) == ("Addmm", "4 bits", 1, 128 * 64 * 4)
    assert (summary.before, summary.after) == (line.before, line.after)


@pytest.mark.parametrize("command", COMMANDS)
def test_flags(command):
    parameters = typer.main.get_command(app).commands[command].params
    spellings = [name for each in parameters for name in (*each.opts, *each.secondary_opts)]
    released = COMMANDS[command].split()
    assert set(released) <= set(spellings)
    assert [each for each in spellings if each[0] != "-"] == [each for each in released if each[0] != "-"]
