"""Read other frameworks' files as torch models. Importing this registers their loaders."""

from ..io.sources import load
from . import caffe, onnx, ultralytics

__all__ = ["caffe", "load", "onnx", "ultralytics"]
