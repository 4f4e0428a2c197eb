"""Sees the ops of an unmodified model. Knows nothing of number formats."""
