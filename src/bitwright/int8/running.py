"""Run an export from its file, on the model's own inputs."""

from collections.abc import Sequence

from torch import Tensor, nn

from ..graph.signature import Signature, signature_of
from ..runtime.batches import split_batch
from ..runtime.joining import OutputJoiner
from .engines import ONNXRUNTIME
from .export import Export


def as_file_takes(inputs: Sequence[Tensor], signature: Signature | None) -> list[Tensor]:
    """The file takes what its source took, which may be channels-last images."""
    if signature is None:
        return list(inputs)
    return [x.permute(0, 2, 3, 1) if port.is_planar(x) else x for x, port in zip(inputs, signature.inputs, strict=True)]


class ExportRunner:
    def __init__(self, export: Export, model: nn.Module) -> None:
        from .session import Session

        self.session, self.signature, self.takes_batches = (
            Session(export.path, fuses=export.engine == ONNXRUNTIME.name),
            signature_of(model),
            export.dynamic_batch,
        )
        self.join = OutputJoiner(model)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        given = tuple(as_file_takes(inputs, self.signature))
        if self.takes_batches:
            return self.session(given)
        rows = list(map(self.session, split_batch(given, 1)))
        return rows[0] if len(rows) == 1 else self.join(rows, inputs)
