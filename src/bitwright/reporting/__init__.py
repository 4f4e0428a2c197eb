"""What a prepared model quantizes, and what that costs."""

from .report import Report

__all__ = ["Report"]
