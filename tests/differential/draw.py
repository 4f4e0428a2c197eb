"""What an entry of the op table writes its line of source with."""

import random


class DoesNotFit(Exception):
    """The op cannot follow these tensors, or PyTorch itself cannot run the network."""


class Draw:
    """One step's random choices, and the tensor that it reads: `x` is its name, and `c`, `h` and `w` its sizes."""

    def __init__(self, number, seed, x, tensors, layers):
        self._number, self._seed, self._random = number, seed, random.Random(seed)
        self._tensors, self._layers = tensors, layers
        self.x, self.shape = x, tuple(tensors[x].shape[1:])
        self.c, self.h, self.w = (*self.shape, 1, 1)[:3]
        self.members, self.causes, self.read = {}, [], [x]

    def pick(self, *choices):
        """Always uses one random number, so that a smaller shape does not change the later choices."""
        if not choices:
            raise DoesNotFit
        return choices[int(self._random.random() * len(choices))]

    def between(self, low, high):
        return self.pick(*range(low, high + 1))

    def pair(self, *choices):
        """A size for height and width, which mostly are alike."""
        first, second = self.pick(*choices), self.pick(*choices)
        return self.pick((first, first), (first, first), (first, second))

    def divisor(self, number):
        return self.pick(*(each for each in range(1, number + 1) if number % each == 0))

    def member(self, stem, source):
        """Add a module or a parameter to the network, and return its name in `forward`."""
        name = f"{stem}{self._number}" + "_" * sum(each.startswith(stem) for each in self.members)
        self.members[name] = source
        return f"self.{name}"

    def layer(self, stem, source):
        """Add a module, and call it on x."""
        return f"{self.member(stem, source)}({self.x})"

    def earlier_layer(self):
        return "self." + self._favourite([name for name, shape in self._layers.items() if shape[0] == self.c])

    def other(self, fits=None):
        """Another tensor whose shape `fits`, or else is that of x. If there is none, x itself."""
        fits = fits or (lambda shape: shape == self.shape)
        names = [name for name, y in self._tensors.items() if name not in self.read and fits(tuple(y.shape[1:]))]
        self.read.append(self._favourite(names or [self.x]))
        return self.read[-1]

    def nnie_lacks(self, cause, when=True):
        """Allow the NNIE export to refuse, with a line that matches this pattern."""
        if when:
            self.causes.append(cause)

    def onnx_lacks(self, name, when=True):
        """Allow the ONNX export to refuse, if it names this op."""
        if when:
            self.causes.append(f"PyTorch cannot export.*{name}")

    def _favourite(self, names):
        """The choice stays when shrinking takes other names away."""
        if not names:
            raise DoesNotFit
        return max(names, key=lambda name: random.Random(f"{self._seed} {name}").random())
