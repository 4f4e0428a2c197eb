"""The numeric kernels, on three back ends: plain torch (the specification), Numba on the CPU and Triton on the GPU.

Each module here holds a job's entry points and its plain-torch code. `cpu/` and `gpu/` have modules of the same names.
"""
