"""Intercept and trace the ops of an unmodified model. Nothing here knows of number formats."""
