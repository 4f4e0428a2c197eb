"""A network as a list of seeded steps. Each is drawn anew for the shapes that reach it, so any can be taken out."""

import random
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from tests.differential.case import BATCH, DEFAULTS, HEADER, Case, Options
from tests.differential.draw import DoesNotFit, Draw
from tests.differential.ops import OPS
from tests.differential.runs import backward, in_training, run

MAX_VALUES = 4000  # in one tensor, for one image
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.ConvTranspose2d)
_WEIGHTED = (torch.nn.Linear, *_CONVOLUTIONS)


@dataclass(frozen=True)
class Step:
    number: int  # names its result and its modules
    op: str
    seed: int
    reads: int  # an earlier step's number; -1 and -2 are the inputs
    returned: bool = False  # even if a later step reads it


@dataclass(frozen=True)
class Network:
    seed: int
    shapes: tuple[tuple[int, ...], ...]
    steps: tuple[Step, ...] = ()
    options: Options = DEFAULTS

    def written(self):
        """Return the `Writer` after the last step, or raise `DoesNotFit`."""
        writer = Writer(self.shapes)
        for step in self.steps:
            writer.add(step)
        return writer

    def case(self):
        """Return the source, once PyTorch itself has trained it. Otherwise raise `DoesNotFit`."""
        if not self.steps:
            raise DoesNotFit
        writer = self.written()
        options = self.options if self.options.override in writer.layers else self.options._replace(override="")
        if any(map(_is_strided_pointwise, vars(writer.scope["self"]).values())):
            options = options._replace(channels_last=False)  # in which oneDNN's backward corrupts the heap
        case = Case(writer.source(), self.shapes, self.seed, options, tuple(writer.causes))
        model = case.model()
        try:
            outputs, _ = run(model, case.inputs())
            results = backward(in_training(model, options), case.inputs())
        except (RuntimeError, ValueError) as error:
            raise DoesNotFit from error
        if not all(y.isfinite().all() and y.abs().max() < 1e4 for y in (*outputs, *results.values()) if y is not None):
            raise DoesNotFit
        weights = [each.weight for each in model.modules() if isinstance(each, _WEIGHTED)]
        if not any(each.grad is not None and each.grad.any() for each in weights):
            raise DoesNotFit
        return case


class Writer:
    """Writes the steps' source, and runs each line to learn its shapes and which tensors share memory."""

    def __init__(self, shapes):
        self.inputs = [f"x{index}" for index in range(len(shapes))]
        self.tensors = {name: torch.zeros(BATCH, *shape) for name, shape in zip(self.inputs, shapes, strict=True)}
        self.results = {-1 - index: [name] for index, name in enumerate(self.inputs)}  # by step
        self.members, self.layers = {}, {}  # by name: the source of each, and the shape that a module read
        self.lines, self.causes, self.returned, self.unread = [], [], [], []
        self.scope = {"self": SimpleNamespace()}
        exec(HEADER, self.scope)

    def add(self, step):
        op, chance = OPS[step.op], random.Random(-step.seed)
        x = chance.choice(self.results[step.reads])
        if self.tensors[x].dim() not in op.ranks:
            raise DoesNotFit
        draw = Draw(step.number, step.seed, x, self.tensors, self.layers)
        code, version = op.write(draw), self.tensors[x]._version
        result = self._run(code, draw, op.statement)
        sharing = [name for name, y in self.tensors.items() if _share_memory(y, self.tensors[x])]
        if self.tensors[x]._version != version and any(self.tensors[name] is not self.tensors[x] for name in sharing):
            self.causes.append("write|written")
        if op.statement:
            names = [chance.choice([x, chance.choice(sharing)])]  # the write must show in every view
            self.lines.append(code)
        else:
            pieces = result if isinstance(result, tuple) else [result]
            if not all(0 < y[0].numel() <= MAX_VALUES and len(y) == BATCH for y in pieces):
                raise DoesNotFit
            names = [f"y{step.number}{letter}" for letter in ("abc"[: len(pieces)] if pieces is result else [""])]
            self.tensors.update(zip(names, pieces, strict=True))
            self.lines.append(f"{', '.join(names)}{',' * (pieces is result and len(names) == 1)} = {code}")
        self.results[step.number] = names
        self.causes += draw.causes
        self.unread = [name for name in self.unread if name not in draw.read] + names[: chance.choice([1, 3, 3])]
        self.returned += names[:1] * step.returned

    def _run(self, code, draw, is_statement):
        try:
            for name, source in draw.members.items():
                member = eval(source, self.scope)
                setattr(self.scope["self"], name, member)
                if isinstance(member, torch.nn.Module):
                    member.eval()
                    self.layers[name] = draw.shape
            self.members.update(draw.members)
            with torch.no_grad():
                return (exec if is_statement else eval)(code, {**self.scope, **self.tensors})
        except (RuntimeError, ValueError, IndexError) as error:
            raise DoesNotFit from error

    def source(self):
        members = [f"self.{name} = {source}" for name, source in self.members.items()]
        outputs = ", ".join(dict.fromkeys(self.unread + self.returned))
        lines = ["class Net(nn.Module):", "    def __init__(self):"]
        lines += [f"        {line}" for line in ("super().__init__()", *members)]
        lines += ["", f"    def forward(self, {', '.join(self.inputs)}):"]
        lines += [f"        {line}" for line in (*self.lines, f"return {outputs}")]
        return "\n".join(lines) + "\n"


def _is_strided_pointwise(member):
    return isinstance(member, _CONVOLUTIONS) and max(member.kernel_size) == 1 < max(member.stride)


def _share_memory(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
