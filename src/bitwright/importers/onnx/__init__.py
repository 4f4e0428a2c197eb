"""Read an ONNX file as a torch model, and check that against onnxruntime."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ...console import remark
from ...errors import ArgumentError, require
from ...graph.signature import Signature
from ...io.embedded import session_of
from ...io.kinds import Kind, expecting
from ...io.sources import Request, Source, model_source, refuse_classes
from ...preprocess import Preprocess
from ..building import build_model
from ..checking import HALF_TOLERANCE, TOLERANCE, Tensors, check_model, free_batch, has_nan, probes
from ..joining import join_operations
from ..layouts import make_channels_first
from ..picks import pick_channels
from ..program import Program

_SETTLED_OPSET = 21  # the newest that every supported onnxruntime takes


@model_source(".onnx")
def from_onnx(request: Request) -> Source:
    refuse_classes(request.classes)
    for module in ("onnx", "onnx_ir", "onnxruntime"):
        require(module, "onnx")
    from .reading import Reader, read_file

    with expecting(path := Path(request.name), Kind.ONNX):
        file = read_file(path)
        reader = Reader(file, path)
    program = reader.program
    program.keep(request.outputs)
    pick_channels(program)
    make_channels_first(program)
    join_operations(program)
    model = build_model(program, Signature(metadata={each.key: each.value for each in file.metadata_props}))
    source = Source(model, any_batch=False)
    if image := next((port for port in program.inputs if port.image_shape), None):
        source.channels, height, width = image.image_shape or ()
        source.size = (height, width) if height and width else None
        source.preprocess = None if image.dtype.is_floating_point else Preprocess(scale=1)
    try:
        runtime, feed, expected = _run_original(file, program, request.size)
    except ArgumentError as error:
        if request.must_check:
            raise ArgumentError(f"{path} cannot be checked, since {error}\nCheck --size, and the file.") from error
        remark(f"{path} was not checked, since {error}")
        return source
    source.check = check_model(model, path, runtime, feed, expected, HALF_TOLERANCE if reader.is_half else TOLERANCE)
    source.any_batch = free_batch(model, feed)
    return source


def _run_original(file: Any, program: Program, size: tuple[int, int] | None) -> tuple[str, Tensors, Tensors]:
    """Return the runtime's name, made-up inputs, and what the unchanged nodes make of them."""
    import onnx

    wanted = {name for each in program.operations for name in each.outputs if name}
    known = [each.name for each in file.graph.output]
    made = [name for node in file.graph.node for name in node.output if name in wanted and name not in known]
    types = {each.name: each.type.tensor_type.elem_type for each in file.graph.input}
    runtime, session, causes = _session(file, made)
    best = None
    for feed in probes(program.inputs, size):
        typed = {name: x.astype(onnx.helper.tensor_dtype_to_np_dtype(types[name])) for name, x in feed.items()}
        try:
            with np.errstate(all="ignore"):
                results = dict(zip(known + made, map(np.asarray, session.run(known + made, typed)), strict=True))
        except Exception as error:  # onnxruntime's errors have no common base
            causes.append(f"{runtime} fails on made-up inputs: {str(error)[:300]}")
            continue
        feed = {name: typed[name].astype(x.dtype) for name, x in feed.items()}
        best = runtime, feed, {name: x.astype("f") if x.dtype.kind == "V" else x for name, x in results.items()}
        if not has_nan(best[2]):
            break
    if best is None:
        raise ArgumentError([*causes, "its inputs are too large."][0])
    return best


def _session(file: Any, inner: list[str]) -> tuple[str, Any, list[str]]:
    """Return a runtime's name, a session that gives these tensors too, and why onnxruntime could not be that."""
    import onnx
    from onnx.reference import ReferenceEvaluator

    def showing(model: Any) -> Any:
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
        return model

    original = file.SerializeToString()
    try:
        return "onnxruntime", session_of(showing(file).SerializeToString(), optimizes=False), []
    except Exception as error:  # onnxruntime's errors have no common base
        cause = f"onnxruntime refuses it: {str(error)[:300]}"
    with suppress(Exception):  # onnxruntime is often a few opsets behind
        older = onnx.version_converter.convert_version(onnx.load_from_string(original), _SETTLED_OPSET)
        older.ir_version = onnx.helper.find_min_ir_version_for(older.opset_import)
        return "onnxruntime", session_of(showing(older).SerializeToString(), optimizes=False), []
    try:
        return "ONNX's reference runtime", ReferenceEvaluator(file), [cause]
    except Exception as error:
        raise ArgumentError(cause) from error
