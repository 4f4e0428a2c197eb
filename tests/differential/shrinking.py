"""Make a failing network as small as it can be and still fail."""

from contextlib import suppress
from dataclasses import replace

from tests.differential.case import DEFAULTS
from tests.differential.draw import DoesNotFit


def shrink(network, fails):
    """`fails` takes a `Case`. No one simplification of the result still fails."""
    tried = set()
    while smaller := next((each for each, case in simplifications(network, tried) if fails(case)), None):
        network = smaller
    return network


def simplifications(network, tried):
    """Yield each simpler network that PyTorch can train, with its case. `tried` keeps them from coming twice."""
    tried.add(str(network.case()))
    for simpler in _simpler(network):
        with suppress(DoesNotFit):
            if str(case := simpler.case()) not in tried:
                tried.add(str(case))
                yield simpler, case


def _simpler(network):
    steps = network.steps
    for count in (len(steps) // 2, len(steps) * 3 // 4):
        yield replace(network, steps=steps[:count])
    for gone in reversed(steps):
        yield _without(network, gone)
    for index, step in enumerate(steps):
        plainer = [replace(step, returned=False), replace(step, reads=steps[index - 1].number if index else -1)]
        if step.op in ("unit", "odd_conv", "deconv", "residual", "gate", "classifier", "shared_module"):
            plainer.append(replace(step, op="conv"))
        for each in plainer:
            yield replace(network, steps=(*steps[:index], each, *steps[index + 1 :]))
    for name in network.options.changed():
        yield replace(network, options=network.options._replace(**{name: getattr(DEFAULTS, name)}))
    if len(network.shapes) > 1:
        yield replace(
            network, shapes=network.shapes[:1], steps=tuple(replace(each, reads=max(each.reads, -1)) for each in steps)
        )


def _without(network, gone):
    """The step's readers read what it read."""
    kept = [each for each in network.steps if each is not gone]
    steps = [replace(each, reads=gone.reads) if each.reads == gone.number else each for each in kept]
    return replace(network, steps=tuple(steps))
