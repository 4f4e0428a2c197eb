"""Number crunching in three back ends: plain torch (the specification), Numba on the CPU, Triton on the GPU."""
