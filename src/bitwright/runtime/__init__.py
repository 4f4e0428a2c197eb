"""Run a prepared model: its observers, and the executors that carry its plan out in each forward."""
