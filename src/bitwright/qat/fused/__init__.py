"""The fast path: the values of the reference executor, from fewer passes, launches and saved bytes."""
