"""Quantization-aware training of an unmodified model, for any target."""
