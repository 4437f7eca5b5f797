"""The graph lane: taps as Triton kernels inside CUDA graphs."""
