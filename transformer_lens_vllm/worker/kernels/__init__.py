"""Our Triton kernels: the taps, and the norms, activations and rotations around them."""
