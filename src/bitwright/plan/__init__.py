"""Decide, once, where a model is quantized: graph, then annotation, then a frozen plan with its fusion schedule."""
