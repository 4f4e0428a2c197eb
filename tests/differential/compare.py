"""What a check raises, and the comparisons that the checks share."""

import torch


class Difference(AssertionError):
    """Two ways to compute one thing disagree. `kind` is the same for all networks with one symptom."""

    def __init__(self, kind, detail):
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


class NotComparable(Exception):
    """A check cannot go on with this network, for a known reason that is no fault of the library's."""


def size_of(x):
    return float(torch.linalg.vector_norm(x.double()))


def distance(a, b):
    return size_of(a.double() - b.double())


def largest_gradient(results):
    """The scale for a gradient that cancels, as a bias's does before a live BatchNorm, and so is all error."""
    return max((size_of(y) for name, y in results.items() if name.startswith("gradient") and y is not None), default=0)


def assert_close(when, got, expected, tolerance, gradient_tolerance=None):
    """Compare tensors by name, each relative to its size."""
    if got.keys() != expected.keys():
        raise Difference(f"other results {when}", f"{list(got)} for {list(expected)}")
    largest = largest_gradient(expected)
    for name, y in expected.items():
        kind, is_gradient = f"{name.split()[0]} {when}", name.startswith("gradient")
        x = got[name]
        if x is None or y is None or x.shape != y.shape:
            if x is not y:
                raise Difference(kind, f"{name} has shape {getattr(x, 'shape', None)} for {getattr(y, 'shape', None)}")
            continue
        scale = max(size_of(y), 0.05 * largest if is_gradient else 0, 1e-20)
        if not (error := distance(x, y) / scale) <= (gradient_tolerance if is_gradient else tolerance):
            raise Difference(kind, f"{name} is off by {error:.2g}")


def assert_most_images_equal(kind, got, expected, step=0.0):
    """Hold rounded outputs against those of an engine that sums in another order. Return whether all are equal.

    A value on the border of two levels may then round the other way, which changes the rest of its own image.
    A fault changes them all. `step` is an absolute error that every value may have.
    """
    differs = torch.zeros(len(expected[0]), dtype=torch.bool)
    for index, (x, y) in enumerate(zip(got, expected, strict=True)):
        if x.shape != y.shape:
            raise Difference(kind, f"output {index} has shape {list(x.shape)} for {list(y.shape)}")
        wrong = ~((x - y).abs() <= step + 1e-4 * y.abs().max())
        differs |= wrong.flatten(1).any(1)
        if differs.sum() > len(differs) // 2:
            error = distance(x, y) / max(size_of(y), 1e-20)
            raise Difference(kind, f"{wrong.float().mean():.1%} of output {index} differs, by {error:.2g} in all")
    return not differs.any()
