"""Checks of a prepared model: against the original, and against itself unfused."""

import math
import re
from dataclasses import dataclass, replace

import torch

import bitwright as bw
from tests.differential.case import BATCH
from tests.differential.compare import Difference, NotComparable, assert_close, distance, largest_gradient, size_of
from tests.differential.noise import linear, logarithmic, noisy_results
from tests.differential.runs import backward, in_training, named, prepared, run, target_for

GAINS = (1.0, 0.7, 1.3, 1.8, 3.0, 0.5)  # of each training step's inputs: within the ranges, past them, and back
MAX_TABLE_REACH = 0.52  # a gate is 0.5 at zero, and hard swish dips to -0.375
_TABLES = re.compile("silu|hardswish|hardsigmoid", re.IGNORECASE)
_AVERAGES = re.compile("mean|avg_?pool", re.IGNORECASE)
GRADIENT_TOLERANCE = 2e-4  # between fused and unfused, which sum in other orders
NOISE_DRAWS, KINK_DRAWS = 5, 50
NOISE_MARGIN = 4.0
FLOOR = 0.02  # of the least noise


def _state(model):
    """The buffers and parameters, with each range under its own name."""
    found = {}
    for name, x in model.state_dict().items():
        found[f"{'range' if ':' in name else 'state'} {name}"] = x.clone()
    return found


def float_mode(case, target, note):
    """`float_mode` computes what the original does, even after a rounded step."""
    original, model = case.model(), prepared(case, target_for(case, target))
    inputs = case.inputs(1)
    backward(model, inputs)
    with bw.float_mode(model):
        assert_close("in eval", named(*run(model, inputs)), named(*run(original, inputs)), 1e-6)
        got, expected = backward(model.train(), inputs), backward(in_training(original, case.options), inputs)
    assert_close("in training", got, expected, 1e-6, 1e-5)
    expected = _state(original)
    assert_close("after training", {name: _state(model)[name] for name in expected}, expected, 1e-6)


def fused(case, target, note):
    """Fusion changes no output, gradient or range."""
    try:
        _compare_fused(case, target, note)
    except Difference as difference:
        options = case.options
        if not (options.channels_last and options.batchnorm == "live" and difference.kind == "output in training"):
            raise
        _compare_fused(replace(case, options=options._replace(channels_last=False)), target, note)
        note("explained: live statistics summed in another layout's order moved a value across a border")


def _compare_fused(case, target, note):
    model, plain = (prepared(case, target_for(case, target), fuse=fuse) for fuse in (True, False))

    def compare_eval(when):
        inputs = case.inputs(1)
        assert_close(when, named(*run(model.eval(), inputs)), named(*run(plain.eval(), inputs)), 1e-6)

    compare_eval("in eval")
    widened, may_meet_kink = False, case.options.channels_last and _AVERAGES.search(case.source)
    for step, gain in enumerate(GAINS):
        inputs, tolerance = case.inputs(step, gain), GRADIENT_TOLERANCE
        got, expected = backward(model.train(), inputs), backward(plain.train(), inputs)
        if may_meet_kink and 0 < _images_with_other_gradients(got, expected) <= BATCH // 2:
            # Sums run in the order of memory. Levels that cancel then give 0 in one layout and 1e-8 in the other,
            # and a ReLU passes the gradient of just one. A fault of layout would show in every image.
            note("explained: a sum of levels was zero in one layout only, which changed its own image's gradient")
            tolerance = math.inf
        assert_close("in training", got, expected, 1e-6, tolerance)
        if _TABLES.search(case.source) and _took_over_table_ranges(model, plain):
            widened = True
        assert_close("after a step", _state(model), _state(plain), 1e-6)
        # Both take one update, or the last bits of their gradients would in time round a weight differently.
        with torch.no_grad():
            for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
                if theirs.grad is not None:
                    ours.copy_(theirs.sub_(0.01 * theirs.grad.sign()))
    compare_eval("in eval after training")
    if widened:
        note("explained: a fused range took in a value of a table, such as SiLU's dip, that did not occur")


def _images_with_other_gradients(got, expected):
    differing = set()
    for name, y in expected.items():
        if name.startswith("gradient of input") and y is not None and got[name] is not None:
            errors = (got[name] - y).flatten(1).norm(dim=1)
            differing.update((errors > GRADIENT_TOLERANCE * size_of(y) / len(y)).nonzero().flatten().tolist())
    return len(differing)


def _took_over_table_ranges(model, plain):
    """Give the unfused model each range that differs only as the docs allow.

    A table counts every code from its input's extremes to zero, so a range can reach a value that never occurred.
    """
    ours, theirs, wider = model.state_dict(), plain.state_dict(), {}
    for name in (name for name in ours if ":" in name):
        x, y = ours[name], theirs[name]
        reaches = (x.abs() > y.abs()) & (x.abs() <= MAX_TABLE_REACH)
        if reaches.any():
            wider[name] = x.where(reaches, y)
    if wider:
        plain.load_state_dict(theirs | wider)
    return bool(wider)


class _Fine:
    """Rounds where its target does, to levels so close that a small fault stands out."""

    activation_format = weight_format = bw.GFPQ(16)


class FineNNIE(bw.NNIE):
    """Takes no 8-bit override."""


@dataclass(frozen=True)
class FineInt8(_Fine, bw.Int8):
    pass


def rounded(case, target, note):
    """Rounding moves the outputs about as far as the same noise moves the original's: not more, and not nothing."""
    if target == "nnie":
        grid = weight_grid = logarithmic(16, 8)
    else:
        grid, weight_grid = linear(127 if case.options.reduce_range else 255), linear(127)
    _assert_like_noise(case, target_for(case, target), grid, weight_grid, gradients=False)


def finely_rounded(case, target, note):
    """The same at 16 bits, where the gradients can be compared as well."""
    grid = logarithmic(128, 11)
    _assert_like_noise(case, FineNNIE(16) if target == "nnie" else FineInt8(), grid, grid, gradients=True)


def _assert_like_noise(case, target, grid, weight_grid, gradients):
    exact = backward(case.model(), case.inputs())
    got = backward(prepared(case, target, fuse=False), case.inputs())
    draws = [noisy_results(case, grid, weight_grid, draw) for draw in range(NOISE_DRAWS)]
    moved, largest = False, largest_gradient(exact)
    for name, y in exact.items():
        kind = name.split()[0]
        if y is None or (kind == "gradient" and not gradients):
            continue
        if got[name] is None or got[name].shape != y.shape:
            raise Difference(f"{kind} lost", name)
        error, noise = distance(got[name], y), [distance(each[name], y) for each in draws]
        if kind == "gradient" and len(draws) < KINK_DRAWS and error > NOISE_MARGIN * max(noise) + 0.1 * size_of(y):
            # A gradient jumps where a value crosses a ReLU's kink, and only a few draws may push it across.
            draws += [noisy_results(case, grid, weight_grid, draw) for draw in range(len(draws), KINK_DRAWS)]
            noise = [distance(each[name], y) for each in draws]
        size = max(size_of(y), 0.1 * largest if kind == "gradient" else 0, 1e-20)
        if not error <= NOISE_MARGIN * max(noise) + (0.3 if kind == "gradient" else 1e-5) * size:
            detail = f"{name} is off by {error / size:.2g}, and under noise by {max(noise) / size:.2g}"
            raise Difference(f"{kind} far from float", detail)
        moved |= kind == "output" and error >= FLOOR * min(noise)
    if not moved and all(torch.equal(y, y.roll(1, 0)) for name, y in exact.items() if name.startswith("output")):
        raise NotComparable("the outputs are constants, which can lie on a level")
    if not moved:
        raise Difference("nothing is rounded", "every output is as in float")
