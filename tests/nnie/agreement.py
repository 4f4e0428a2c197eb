"""Holds an export against OpenCV in float, and against the prepared model under the chip's arithmetic."""

from collections import defaultdict
from itertools import groupby, product
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

import bitwright as bw
from bitwright.graph.trace import tensors_in
from bitwright.formats.base import qparams_of
from bitwright.nnie import Simulator, caffe
from bitwright.nnie.layers import WEIGHT_FORMAT, WEIGHTED
from tests.nnie.opencv import run_in_opencv
from bitwright.runtime import executors
from bitwright.qat.levels import levels_of
from bitwright.qat.windows import Windows
from tests.models import relative_error

MOST_FLOAT_ERROR = 1e-4
LEAST_EQUAL_CODES = 0.999


class Rounding(NamedTuple):
    format: bw.GFPQ
    z: Tensor
    levels: Tensor

    def share_equal(self, x):
        ours, theirs = (self.format.encode(each.flatten(), self.z) for each in (x, self.levels))
        return float((ours == theirs).double().mean())

    def fitted_to(self, x):
        """Each way to read these levels as x. Training rounds a padded map where the chip's layer does the padding."""
        levels = self.levels
        if levels.numel() == x.numel():
            yield self
        elif levels.dim() == x.dim() == 4 and levels.shape[:2] == x.shape[:2]:
            height, width = x.shape[2:]
            for top, left in product(range(levels.shape[2] - height + 1), range(levels.shape[3] - width + 1)):
                inner = levels[..., top : top + height, left : left + width]
                if inner.count_nonzero() == levels.count_nonzero():
                    yield self._replace(levels=inner)


class Training:
    """What one forward of a model prepared with fuse=False rounded, by op."""

    def __init__(self, forward):
        self.inputs, self.inner, self.weight_windows = defaultdict(list), defaultdict(list), {}
        label, taking = "(model)", False
        run, take, round_ = executors.Reference.run, executors.Reference.take, Windows.round

        def spy_run(executor, site, call):
            nonlocal label
            label = site.label
            return run(executor, site, call)

        def spy_take(executor, x, quantizer):
            nonlocal taking
            taking = True
            result, taking = take(executor, x, quantizer), False
            self.inputs[label].append(Rounding(quantizer.format, executor.windows.of(quantizer), result[0].clone()))
            return result

        def spy_round(windows, x, quantizer):
            result = round_(windows, x, quantizer)
            if not taking:
                self.inner[label].append(Rounding(quantizer.format, windows.of(quantizer), result.clone()))
            return result

        def spy_levels(*arguments):
            levels = levels_of(*arguments)
            self.weight_windows[label] = levels.z
            return levels

        with (
            patch.object(executors.Reference, "run", spy_run),
            patch.object(executors.Reference, "take", spy_take),
            patch.object(Windows, "round", spy_round),
            patch.object(executors, "levels_of", spy_levels),
        ):
            self.outputs = forward()


def replay(chip, origins, inputs, training):
    """Runs the files with training's codes and windows at each layer. Gives tensors and shares of equal codes."""
    tensors, shares, weighted = dict(zip(chip.network.inputs, inputs, strict=True)), {}, set()
    for origin, layers in groupby(chip.network.layers, lambda layer: origins[layer.name]):
        inside, matched, steps = {}, {}, iter(training.inner[origin])
        for layer in layers:
            operands = [tensors[name] for name in layer.bottoms]
            z = next((inside[x] for x in operands if x in inside), None)
            if layer.name in chip.formats:
                windows = []
                for index, x in enumerate(list(operands)):
                    if x in inside and not training.inner[origin]:  # a copy, which keeps its source's window
                        windows.append(inside[x])
                        continue
                    if x not in matched:
                        given = [fit for each in training.inputs[origin] for fit in each.fitted_to(x)]
                        assert x in inside or given, f"training does not round what {layer.name} reads"
                        matched[x] = next(steps) if x in inside else max(given, key=lambda each: each.share_equal(x))
                    theirs = matched[x]
                    assert theirs.format == chip.formats[layer.name], layer.name
                    shares[f"{layer.name}, input {index}"] = theirs.share_equal(x)
                    operands[index] = theirs.levels.reshape(x.shape)
                    windows.append(theirs.z)
                chip.windows[layer.name] = torch.cat(windows)
                z = chip.windows[layer.name].amax(0, keepdim=True)
            if layer.type in WEIGHTED and origin in training.weight_windows:
                assert int(qparams_of(layer.blobs[0], WEIGHT_FORMAT)) == int(training.weight_windows[origin]), origin
                weighted.add(origin)
            results = chip.step(layer, operands, quantized=True)
            tensors.update(zip(layer.tops, results, strict=True))
            if z is not None:
                inside.update(dict.fromkeys(results, z))
        assert next(steps, None) is None, f"training rounds more inside {origin} than the chip does"
    assert weighted == training.weight_windows.keys() & set(origins.values()) != set()
    return tensors, shares


def returned(model, *inputs):
    return tensors_in(model(*inputs))


def results_of(*paths):
    """For `ends`: what these modules return."""

    def ends(model, *inputs):
        found = {}
        hooks = [
            model.get_submodule(path).register_forward_hook(lambda _, __, y, at=path: found.update({at: y.clone()}))
            for path in paths
        ]
        model(*inputs)
        for hook in hooks:
            hook.remove()
        return [found[path] for path in paths]

    return ends


@torch.no_grad()
def check_export(model, inputs, folder, *, ends=returned, host=lambda x: x, outputs=None, **options):
    """Prepares and exports `model`, and checks both ways. `host` turns its first input into the network's."""
    expected = ends(model.eval(), *inputs)
    bw.prepare(model, inputs, fuse=False, **options)
    bw.calibrate(model, [inputs])
    with patch.object(caffe, "caffemodel", wraps=caffe.caffemodel) as writer:
        export = bw.export_nnie(model, inputs, folder, outputs=outputs)
    origins = {layer.name: layer.origin for layer in writer.call_args.args[0].layers}  # the files do not hold these
    given = [host(inputs[0]), *inputs[1:]]

    got = run_in_opencv(export, *given)[: len(expected)]
    assert [y.shape for y in got] == [y.shape for y in expected]
    assert all(relative_error(y[0], y[1]) > 10 * MOST_FLOAT_ERROR for y in expected), "the input has no effect"
    error = max(map(relative_error, got, expected))
    assert error <= MOST_FLOAT_ERROR, f"OpenCV differs by {list(map(relative_error, got, expected))}"

    training = Training(lambda: ends(model, *inputs))
    tensors, shares = replay(Simulator(export.cfg).chip, origins, given, training)
    for name, y in zip(export.outputs, training.outputs, strict=False):
        shares[name] = Rounding(bw.GFPQ(), qparams_of(y, bw.GFPQ()), y).share_equal(tensors[name])
    low = {name: share for name, share in shares.items() if not share >= LEAST_EQUAL_CODES}
    assert not low, f"too few codes are equal: {low}"
    print(f"OpenCV error {error:.1e}, lowest share of equal codes {min(shares.values()):.5f}")
    return export
