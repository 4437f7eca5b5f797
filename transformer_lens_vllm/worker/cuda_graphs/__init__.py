"""The graph lane: what the taps inside CUDA graphs are to do, and passes recorded in pieces."""
