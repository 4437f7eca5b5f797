"""Pieces of a comparison with TransformerLens."""

from . import assert_close, random_vector


def perturb(x, hook):
    noise = random_vector(*x.shape).to(x.device)
    if hook.name.endswith("scores"):
        return x + 0.3 * noise
    if hook.name.endswith(("pattern", "scale")):
        return x * (1.05 + 0.05 * noise)
    # Large enough for its effect to stand clear of rounding. With a mean, which processed weights treat specially.
    return x + 0.3 * x.abs().mean() * (noise + 1)


WEIGHTS = "W_E W_pos W_U b_U W_Q W_K W_V W_O W_in W_gate W_out b_Q b_K b_V b_O b_in b_out".split()


def assert_same_weights(bridge, oracle):
    for name in WEIGHTS:
        try:
            expected = getattr(oracle, name)
        except AttributeError:
            # TransformerLens has no biases for a model without any; ours are zeros.
            assert not hasattr(bridge, name) if name == "W_pos" else not getattr(bridge, name).any()
            continue
        ours = getattr(bridge, name)
        if expected is None or not expected.any():
            assert ours is None if expected is None else ours.shape == expected.shape and ours.abs().max() < 1e-6
        else:
            assert_close(ours, expected, 1e-4, name)
