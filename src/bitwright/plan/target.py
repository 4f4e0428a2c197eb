"""The base class of targets, and the quantization spec that a target gives each op."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from ..errors import ArgumentError, ExportError
from ..formats import Format
from ..graph.inputs import Inputs
from ..graph.nodes import Graph, Node
from ..graph.ops import Arguments, OpSpec, PointwiseFunction
from ..preprocess import Preprocess

InnerRounding = Callable[[int, Tensor], Tensor]  # rounds the nth tensor inside a rewrite


@dataclass(frozen=True)
class Rewrite:
    """The computation that a chip runs in place of an op. The gradient stays the op's own.

    If the op has a `derivative`, the fused path runs the rewrite as a look-up table over the input's codes.
    While the model rounds, `run` finds the smallest level of its input under "input_scale" among the arguments.
    """

    run: Callable[[InnerRounding, Arguments, Tensor], Tensor]
    inner: int = 0  # how many tensors it rounds on the way
    relu_first: bool = False  # whether a ReLU comes before the input's quantizer

    @staticmethod
    def as_table(op: OpSpec) -> "Rewrite":
        """Return the rewrite that computes a pointwise op exactly, from its rounded input."""
        if op.function is None:
            raise ArgumentError(f"{op.name} has no pointwise function in the op table, so it cannot be a table.")
        return Rewrite(partial(_pointwise, op.function))


def _pointwise(function: PointwiseFunction, rounding: InnerRounding, arguments: Arguments, x: Tensor) -> Tensor:
    return function(arguments, x)


@dataclass(frozen=True)
class QuantSpec:
    """How a chip runs one op: what happens on its input edges and on its output edge.

    Args:
        inputs: "own" gives each input a quantizer, which all readers of that tensor share. "if_read" does so only if
            a quantized op reads the result. "float" rounds nothing, and "pass" says that the op is no layer at all.
            "joined" is for a concatenation whose inputs are written straight into its result. They take its range if
            all its readers round, and else stay unrounded. An input that others read too is copied, as with "own".
        output: "open" leaves the result to its readers. "own" rounds it, after its BatchNorm and a ReLU that alone
            read it. "shared" keeps the input's qparams. "derived" takes the widest of the inputs' ranges.
        note: What the report says of the op.
        unsupported: Why the op cannot be exported, and the cure.
        input_factors: What each input is multiplied by before it is rounded, if not all by 1.
        unshared: With "joined", the inputs that reach the op through a layer of their own, whoever else reads them.
        fallback: Set for a form that the chip runs only where it must: between layers, or between one and an image
            that it preprocesses. Elsewhere the op is the host's. After an op that the chip lacks, this spec applies.
        smooths: For a Linear, whether calibration may move a factor on each input channel into the weights.
    """

    inputs: Literal["own", "if_read", "joined", "float", "pass"] = "float"
    output: Literal["open", "own", "shared", "derived"] = "open"
    rewrite: Rewrite | None = None
    note: str = ""
    unsupported: str = ""
    input_factors: tuple[float, ...] = ()
    unshared: tuple[int, ...] = ()
    fallback: "QuantSpec | None" = None
    smooths: bool = False

    def __post_init__(self) -> None:
        if self.inputs not in ("own", "if_read", "joined", "float", "pass"):
            raise ArgumentError(f'inputs must be "own", "if_read", "joined", "float" or "pass", not {self.inputs!r}.')
        if self.output not in ("open", "own", "shared", "derived"):
            raise ArgumentError(f'output must be "open", "own", "shared" or "derived", not {self.output!r}.')
        if self.rewrite is not None and self.inputs != "own":
            raise ArgumentError('A rewrite runs on rounded inputs. Pass inputs="own" with it.')


class CannotRun(ExportError):
    """An export's files cannot be run from the model's inputs to its outputs. The text gives the cause."""


TARGETS: dict[str, type["Target"]] = {}


class Target(ABC):
    """A chip or an engine. A subclass is a frozen dataclass whose fields are its settings, as JSON can hold them.

    Two formats and `annotate` are enough to train. `convert` also needs `export`. Defining the class registers it
    under its `name`, by which `convert` and checkpoints find it.

    Attributes:
        exports_ranges: False if the chip's tools discard the model's ranges, and measure a few examples themselves.
        preprocesses: Whether the chip turns pixels into the model's input.
        cuts_network: Whether `export` ends the network at the modules that `convert(output=)` names.
        merges_branches: Whether parallel convolutions whose results are added become one layer.
        runs_transformers: Whether attention's projections and embeddings are quantized, and the rest of a
            transformer is left in float.
        scale_steps: How many scales in each octave equalization may give a channel.
        max_extra_traffic: The share that it may add to the values that the network reads and writes.
        macs_per_value: How many products take as long as moving one value. None rules constant channels out.
        export_options: The keywords of `convert` that `export` takes too, if the user gives them.
    """

    name: ClassVar[str]
    exports_ranges: ClassVar[bool] = True
    preprocesses: ClassVar[bool] = False
    cuts_network: ClassVar[bool] = False
    merges_branches: ClassVar[bool] = False
    runs_transformers: ClassVar[bool] = False
    scale_steps: ClassVar[int] = 4
    max_extra_traffic: ClassVar[float] = 0.25
    macs_per_value: ClassVar[float | None] = None
    export_options: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        path = f"{cls.__module__}.{cls.__qualname__}"
        cls.name = vars(cls).get("name", path)  # never inherited, or a checkpoint would take one target for another
        known = TARGETS.get(cls.name, cls)
        if (known.__module__, known.__qualname__) != (cls.__module__, cls.__qualname__):
            raise ArgumentError(f"The name {cls.name!r} belongs to {known.__qualname__}. Give {path} another.")
        TARGETS[cls.name] = cls

    @property
    @abstractmethod
    def activation_format(self) -> Format: ...

    @property
    @abstractmethod
    def weight_format(self) -> Format: ...

    @property
    def embedding_format(self) -> Format | None:
        """The format of an embedding's table, with qparams for each row. None leaves it float."""
        return None

    def weight_format_of(self, node: Node) -> Format:
        """Return the format of one layer's weights."""
        return self.weight_format

    @abstractmethod
    def annotate(self, node: Node, sole_reader: bool) -> QuantSpec:
        """Return an op's spec, from the traits in `node.op` and from `node.arguments`.

        `sole_reader` says that the op's input comes from a layer on the chip, and that nothing else reads it.
        """

    def join(self, graph: Graph, nodes: set[Node]) -> None:  # noqa: B027 (most targets have no patterns)
        """Join, in place, the runs of calls that the chip has one form for, where they end in one of these nodes."""

    def input_scales(self, preprocess: Preprocess) -> tuple[float, ...] | None:
        """Return the factors, one or one a channel, that the chip's preprocessing leaves for the network to apply."""
        return None

    def rescaling_passes(self, function: str, after_depthwise: bool = False) -> tuple[int, int] | None:
        """Return how many passes over its tensor an activation gains with scaled channels, and with centred ones.

        None keeps equalization from putting the op "rescaled" in the place of "relu", "relu6", "silu" or "hardswish".
        `after_depthwise` says that a depthwise convolution makes its input.
        """
        return None

    def released(self) -> "Target":
        """Return a target that places quantizers as version 0.1 did, to find the ranges in what that stored."""
        return self

    def high_precision(self) -> "Target | None":
        """Return the same target with wider activations, for mixed precision, if there is one."""
        return None

    @property
    def widens_to_float(self) -> bool:
        """Whether mixed precision leaves layers in float, for want of a `high_precision`."""
        return False

    @property
    def has_float_results(self) -> bool:
        """Whether a Linear in a transformer may leave its result unrounded."""
        return True

    def spared_layers(self, graph: Graph) -> "tuple[list[str], Target] | None":
        """Return the modules to which `convert` gives wider weights than this target has, and the target for those."""
        return None

    def rounds_as(self, other: "Target") -> bool:
        """Return whether weights that were trained for the other suit this one."""
        return self == other

    def within(self, model_target: "Target") -> "Target":
        """Return this override, with whatever it must share with the whole model's target."""
        return self

    def pick_calibration(self, model: nn.Module, examples: Sequence[Inputs], batch_size: int) -> list[Inputs]:
        """Return the examples that the chip's tools get. Only called without `exports_ranges`."""
        return list(examples)

    def export(
        self, model: nn.Module, example: Any, folder: Path, name: str, calibration: list[Inputs], any_batch: bool
    ) -> Any:
        """Write a prepared model into an empty folder, verify the files, and return a dataclass that describes them.

        `example` is a tensor, or a tuple if the model has several inputs. `calibration` holds the batches that gave the
        ranges, and is empty in a dry run. `any_batch` is False if the model is known to take only one image at a time.
        """
        raise ExportError(f"{self!r} has no exporter. Give its class an export method.")

    def load_export(
        self, export: Any, model: nn.Module, device: torch.device
    ) -> Callable[[Sequence[Tensor]], list[Tensor]]:
        """Return a function that runs the finished files, from a batch of the model's inputs to all its outputs.

        `convert` scores that. Without it, `convert` scores the prepared `model`, and says so.
        """
        raise CannotRun(f"{self!r} has no load_export method")

    def describe_export(self, export: Any, device: torch.device) -> str:
        """Return what `convert` tells the user of the finished files."""
        return f"Wrote {export}."

    def report_fields(self, export: Any) -> dict[str, Any]:
        """Return the fields of `convert`'s report that only the export can fill."""
        return {}

    def check_image_size(self, height: int, width: int) -> None:  # noqa: B027 (most targets have no limit)
        """Refuse images that the chip cannot take, before `convert` loads any."""

    def replaced_paths(self, name: str) -> list[str]:
        """Return the files that `export` may write, so that `convert` can refuse early if a user's is in the way."""
        return []

    def exported_files(self, folder: Path, name: str) -> set[str]:
        """Return the files in `folder` whose content shows that `export` wrote them. `convert` records the rest."""
        return set()
