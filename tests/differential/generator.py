"""Draw a random network from a seed."""

import random
from contextlib import suppress
from dataclasses import replace

from tests.differential.case import Options
from tests.differential.draw import DoesNotFit
from tests.differential.network import Network, Step
from tests.differential.ops import OPS

_MAX_STEPS = 12


def generate(seed, without=()):
    """Return a network that PyTorch can train. `without` names ops to leave out."""
    chance = random.Random(seed)
    while True:
        shape = (chance.choice([1, 3, 3, 4, 6]), chance.randint(5, 12), chance.randint(5, 12))
        network = Network(seed, (shape,) * chance.choice([1, 1, 1, 1, 2]), options=_options(chance))
        # A network of a few kinds of op brings rare neighbours together more often than one of all kinds.
        names = [name for name in OPS if name not in without and (name == "conv" or chance.random() < 0.5)]
        length = chance.randint(2, _MAX_STEPS)
        for _ in range(4 * length):
            if len(network.steps) < length:
                with suppress(DoesNotFit):
                    network = _extended(network, names, chance)
        if chance.random() < 0.2:
            override = chance.choice(list(network.written().layers) or [""])
            network = replace(network, options=network.options._replace(override=override))
        with suppress(DoesNotFit):
            network.case()
            return network


def _options(chance):
    return Options(
        batchnorm=chance.choice(["frozen", "frozen", "live"]),
        ranges=chance.choice(["minmax", "minmax", "average"]),
        channels_last=chance.random() < 0.25,
        bits=chance.choice([8, 8, 8, 8, 16]),
        per=chance.choice(["channel", "channel", "group", "tensor"]),
        reduce_range=chance.random() < 0.15,
    )


def _extended(network, names, chance):
    number = len(network.steps)
    reads = number - 1 if chance.random() < 0.8 else chance.randrange(-len(network.shapes), number)
    (name,) = chance.choices(names, [OPS[name].weight for name in names])
    if number == 0 and chance.random() < 0.6:
        name = "conv"
    step = Step(number, name, chance.getrandbits(32), reads, returned=chance.random() < 0.08)
    longer = replace(network, steps=(*network.steps, step))
    longer.written()
    return longer
