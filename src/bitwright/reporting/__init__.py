"""What a prepared model quantizes, and what that costs."""

from .figures import Report

__all__ = ["Report"]
