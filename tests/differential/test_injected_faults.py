"""Each check fails when the library is given the kind of fault that it is there to find."""

import contextlib
import itertools
from dataclasses import replace

import pytest

from bitwright.int8 import qdq
from bitwright.nnie import export
from bitwright.nnie.lowering import LOWERINGS, Lowering
from bitwright.nnie.lowering.builder import Unsupported
from bitwright.runtime import executors
from bitwright.runtime.fused import Fused
from bitwright.runtime.fused_autograd import Chain
from bitwright.runtime.prepared import Runtime
from tests.differential.case import Case
from tests.differential.checks import judge, missing_for
from tests.differential.generator import generate
from tests.differential.shrinking import shrink

SOURCE = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 4, 1)

    def forward(self, x):
        y = self.first(x)
        y += y.tanh()
        y = self.second(F.max_pool2d(F.silu(y), 2))
        return y, x.abs()
"""
CASE = Case(SOURCE, ((3, 10, 10),))


def wrap(patch, owner, name, around):
    inner = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **kwargs: around(inner, *args, **kwargs))


def float_mode_that_rounds(patch):
    patch.setattr(Runtime, "quantization", lambda self, enabled: contextlib.nullcontext())


def nothing_rounded(patch):
    def run_outermost(inner, self, *args):
        with self.quantization(False):
            return inner(self, *args)

    wrap(patch, Runtime, "run_outermost", run_outermost)


def lost_write(patch):
    def run(inner, self, site, call):
        if not call.in_place or site.op.name != "add":
            return inner(self, site, call)
        return call.operands()[0]

    wrap(patch, executors.Reference, "run", run)


def weights_a_twentieth_too_large(patch):
    def round_weights(inner, spec, weight, *rest):
        return inner(spec, 1.05 * weight, *rest)

    wrap(patch, executors, "round_weights", round_weights)


def fused_gradients_a_little_large(patch):
    inner = Chain.backward

    def backward(context, *gradients):
        return inner(context, *(each if each is None else 1.001 * each for each in gradients))

    patch.setattr(Chain, "backward", staticmethod(backward))


def fused_ranges_a_little_wide(patch):
    def finish(inner, self):
        inner(self)
        if self.qparams.observed is not None:
            self.qparams.observed.mul_(1.001)

    wrap(patch, Fused, "finish", finish)


def rounding_that_training_lacks(patch):
    patch.setitem(LOWERINGS, "silu", replace(LOWERINGS["silu"], stepwise=False))


def output_dropped_without_a_word(patch):
    patch.setattr(export, "missing_outputs", lambda *args: [])


def refusal_for_a_false_cause(patch):
    def refuse(net, op, x):
        raise Unsupported("NNIE's pooling has no dilation. Use dilation=1")

    patch.setitem(LOWERINGS, "max_pool", Lowering(refuse))


def traceback_in_a_lowering(patch):
    patch.setitem(LOWERINGS, "max_pool", Lowering(lambda net, op, x: op["no such argument"]))


def other_pooling_in_the_stock_prototxt(patch):
    def averaging(inner, network, shapes):
        stock = inner(network, shapes)
        for layer in stock.layers:
            layer.params = layer.params | ({"pool": "AVE"} if layer.type == "Pooling" else {})
        return stock

    wrap(patch, export, "stock_network", averaging)


def onnx_scales_a_little_large(patch):
    def write_qdq(inner, proto, engine, activations, *others):
        first, second, *rest = activations
        return inner(proto, engine, [first, second._replace(scale=1.02 * second.scale), *rest], *others)

    wrap(patch, qdq, "write_qdq", write_qdq)


FAULTS = [
    (float_mode_that_rounds, "float_mode/nnie", "output in eval"),
    (nothing_rounded, "rounded/int8", "nothing is rounded"),
    (lost_write, "rounded/nnie", "output far from float"),
    (lost_write, "rounded/int8", "output far from float"),
    (weights_a_twentieth_too_large, "finely_rounded/nnie", "output far from float"),
    (fused_gradients_a_little_large, "fused/nnie", "gradient in training"),
    (fused_ranges_a_little_wide, "fused/int8", "range after a step"),
    (rounding_that_training_lacks, "files/nnie", "rounded otherwise"),
    (output_dropped_without_a_word, "files/nnie", "an output is missing unannounced"),
    (refusal_for_a_false_cause, "files/nnie", "refused: max_pool"),
    (traceback_in_a_lowering, "files/nnie", "KeyError"),
    (other_pooling_in_the_stock_prototxt, "opencv/nnie", "output"),
    (onnx_scales_a_little_large, "onnxruntime/int8", "rounded otherwise"),
]


@pytest.mark.parametrize(("inject", "name", "kind"), FAULTS, ids=[f"{each.__name__}-{at}" for each, at, _ in FAULTS])
def test_a_check_finds(inject, name, kind, monkeypatch):
    if missing := missing_for(name):
        pytest.skip(f"needs {', '.join(missing)}")
    assert judge(name, CASE).outcome == "agreed"
    inject(monkeypatch)
    verdict = judge(name, CASE)
    assert verdict.kind.startswith(kind), verdict


def test_a_refusal_passes_if_the_network_has_its_cause(monkeypatch):
    refusal_for_a_false_cause(monkeypatch)
    assert judge("files/nnie", replace(CASE, causes=("max_pool.*no dilation",))).outcome == "refused"


def test_random_networks_meet_a_fault_and_shrink_to_it(monkeypatch):
    rounding_that_training_lacks(monkeypatch)

    def fails(case):
        return "silu" in case.source.lower() and judge("files/nnie", case).kind == "rounded otherwise"

    networks = (each for each in map(generate, range(100)) if len(each.steps) > 5)
    (network,) = itertools.islice((each for each in networks if fails(each.case())), 1)
    smallest = shrink(network, fails)
    assert (len(smallest.steps) <= 2, fails(smallest.case())) == (True, True)
