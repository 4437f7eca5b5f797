"""Each edit as a Python hook, written out."""

from transformer_lens_vllm import edits

from . import random_vector


def written_out(d_model):
    """Each edit, and a hook that does the same without our code."""
    v = random_vector(d_model)
    unit, read = v / v.norm(), random_vector(d_model, seed=1) / d_model**0.5

    def lack(level, low, high):
        return (level.clamp(low, high) - level)[..., None]

    def at(positions, change):
        def hook(x, hook):
            x[:, positions] = change(x[:, positions].clone())

        return hook

    everywhere = slice(None)
    return {
        "add": (edits.Add(v, 0.5), at(everywhere, lambda x: x + 0.5 * v)),
        "norm match": (
            edits.Add(v, 0.3, norm_match=True),
            at(everywhere, lambda x: x + 0.3 * x.norm(dim=-1, keepdim=True) * unit),
        ),
        "set": (edits.Set(v, positions=[1, 3]), at([1, 3], lambda x: v.expand_as(x))),
        "scale": (edits.Scale(0.5, positions=slice(2, None)), at(slice(2, None), lambda x: 0.5 * x)),
        "project out": (edits.ProjectOut(v), at(everywhere, lambda x: x - (x @ unit)[..., None] * unit)),
        "clamp": (edits.Clamp(v, -0.2, 0.3), at(everywhere, lambda x: x + lack(x @ unit, -0.2, 0.3) * unit)),
        "clamp a feature": (
            edits.Clamp(v, min=1.0, read=read, bias=0.7, positions=[0, 2, 4]),
            at([0, 2, 4], lambda x: x + lack(x @ read + 0.7, 1.0, None) * v),
        ),
        "when": (
            edits.When(read, 0.1, edits.When(-unit, -0.5, edits.Add(v, 0.5))),
            at(everywhere, lambda x: x + 0.5 * v * ((x @ read > 0.1) & (x @ unit < 0.5))[..., None]),
        ),
    }
