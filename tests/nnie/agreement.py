"""Hold an export against OpenCV in float, and against the prepared model under the chip's arithmetic."""

from collections import defaultdict
from itertools import groupby, product
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

import bitwright as bw
from bitwright.formats.base import qparams_of
from bitwright.graph.inputs import tensors_in
from bitwright.nnie import Simulator, caffe
from bitwright.nnie.layers import WEIGHTED
from bitwright.nnie.parameters import weight_z
from bitwright.runtime.executors import Callbacks
from bitwright.runtime.prepared import runtime_of
from tests.models import relative_error
from tests.nnie.opencv import run_in_opencv

MAX_FLOAT_ERROR = 1e-4
MIN_EQUAL_CODES = 0.999


class Rounding(NamedTuple):
    format: bw.GFPQ
    z: Tensor
    levels: Tensor

    def share_equal(self, x):
        ours, theirs = (self.format.encode(each.flatten(), self.z) for each in (x, self.levels))
        return float((ours == theirs).double().mean())

    def fitted_to(self, x):
        """Each way to read these levels as x. Training rounds a padded map where the chip's layer does the
        padding, and an expanded gate where it broadcasts.
        """
        levels = self.levels
        if levels.numel() == x.numel():
            yield self
        elif levels.dim() == x.dim() == 4 and levels.shape[:2] == x.shape[:2]:
            height, width = x.shape[2:]
            if torch.equal(levels, (gate := levels[..., :1, :1]).expand_as(levels)) and height == width == 1:
                yield self._replace(levels=gate)
            for top, left in product(range(levels.shape[2] - height + 1), range(levels.shape[3] - width + 1)):
                inner = levels[..., top : top + height, left : left + width]
                if any((inner != each).sum() == (levels != each).sum() for each in (0, levels.min())):
                    yield self._replace(levels=inner)


class Training:
    """What one forward of a model prepared with fuse=False rounded, by op."""

    def __init__(self, model, forward):
        self.inputs, self.inner, self.weight_z = defaultdict(list), defaultdict(list), {}
        runtime = runtime_of(model)
        qparams = runtime.eval_qparams()

        def activation(site, quantizer, x, rounded):
            found = self.inner if site and quantizer in site.inner else self.inputs
            rounding = Rounding(quantizer.format, qparams.of(quantizer), rounded.clone())
            found[site.label if site else "(model)"].append(rounding)

        def after(site, call, operands, weights, result):
            if weights is not None:
                self.weight_z[site.label] = weights.qparams

        with runtime.measuring(Callbacks(activation=activation, after=after), qparams):
            self.outputs = forward()


def replay(chip, ops, inputs, training):
    """Run the files with training's codes and z at each layer. Return tensors and shares of equal codes."""
    tensors, shares, weighted = dict(zip(chip.network.inputs, inputs, strict=True)), {}, set()
    for op, layers in groupby(chip.network.layers, lambda layer: ops[layer.name]):
        inside, matched, steps = {}, {}, iter(training.inner[op])
        for layer in layers:
            operands = [tensors[name] for name in layer.bottoms]
            z = next((inside[x] for x in operands if x in inside), None)
            if layer.name in chip.formats:
                each_z = []
                for index, x in enumerate(list(operands)):
                    if not chip.units[layer.name].rounds[index]:
                        each_z.append(torch.zeros(1, dtype=torch.int32))
                        continue
                    if x in inside and not training.inner[op]:  # a copy, which keeps its source's z
                        each_z.append(inside[x])
                        continue
                    if x not in matched:
                        given = [fit for each in training.inputs[op] for fit in each.fitted_to(x)]
                        assert x in inside or given, f"training does not round what {layer.name} reads"
                        matched[x] = next(steps) if x in inside else max(given, key=lambda each: each.share_equal(x))
                    theirs = matched[x]
                    assert theirs.format == chip.formats[layer.name], layer.name
                    shares[f"{layer.name}, input {index}"] = theirs.share_equal(x)
                    operands[index] = theirs.levels.reshape(x.shape)
                    each_z.append(theirs.z)
                chip.z[layer.name] = torch.cat(each_z)
                z = chip.z[layer.name].amax(0, keepdim=True)
            if layer.type in WEIGHTED and op in training.weight_z:
                widest = training.weight_z[op].reshape(layer.groups, -1).amax(1)  # if each channel has its own
                assert weight_z(layer, chip.formats[layer.name]).tolist() == widest.tolist(), op
                weighted.add(op)
            results = chip.step(layer, operands, quantized=True)
            tensors.update(zip(layer.tops, results, strict=True))
            if z is not None:
                inside.update(dict.fromkeys(results, z))
        assert next(steps, None) is None, f"training rounds more inside {op} than the chip does"
    assert weighted == training.weight_z.keys() & set(ops.values()) != set()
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
    """Prepare and export `model`, and check both ways. `host` turns its first input into the network's."""
    expected = ends(model.eval(), *inputs)
    bw.prepare(model, inputs, fuse=False, **options)
    bw.calibrate(model, [inputs])
    with patch.object(caffe, "caffemodel", wraps=caffe.caffemodel) as writer:
        export = bw.export_nnie(model, inputs, folder, outputs=outputs)
    ops = {layer.name: layer.lowered_from for layer in writer.call_args.args[0].layers}  # the files do not hold these
    given = [host(inputs[0]), *inputs[1:]]

    assert not [name for name in export.outputs if "_part" in name], "a rewrite left a piece unread"
    got = run_in_opencv(export, *given)[: len(expected)]
    assert [y.shape for y in got] == [y.shape for y in expected]
    assert all(relative_error(y[0], y[1]) > 10 * MAX_FLOAT_ERROR for y in expected), "the input has no effect"
    error = max(map(relative_error, got, expected))
    assert error <= MAX_FLOAT_ERROR, f"OpenCV differs by {list(map(relative_error, got, expected))}"

    training = Training(model, lambda: ends(model, *inputs))
    tensors, shares = replay(Simulator(export.cfg).chip, ops, given, training)
    for name, y in zip(export.outputs, training.outputs, strict=False):
        shares[name] = Rounding(bw.GFPQ(), qparams_of(bw.GFPQ(), y), y).share_equal(tensors[name])
    low = {name: share for name, share in shares.items() if not share >= MIN_EQUAL_CODES}
    assert not low, f"too few codes are equal: {low}"
    print(f"OpenCV error {error:.1e}, lowest share of equal codes {min(shares.values()):.5f}")
    return export
