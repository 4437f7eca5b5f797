"""Edits: hook functions that the bridge recognises and runs on the device, per request, inside CUDA graphs.

They are ordinary hook functions too, so they also run on TransformerLens itself.

`positions` is an index, a list of indices, a slice, "prompt", "generated", a span or a boolean mask `[batch, pos]`;
None means every position. Negative numbers count from the end of each prompt. A value broadcasts against
`activation[:, positions]`. A value or a `scale` that requires a gradient gets one.

Examples:
    >>> with bridge.hooks(fwd_hooks=[("blocks.6.hook_resid_pre", edits.Add(vector, scale=4.0))]):
    ...     text = bridge.generate("The weather is")
"""

from .files import load, save
from .kinds import Add, Clamp, MaskAttention, PerPrompt, ProjectOut, Scale, Set, When
from .kinds import Edit as Edit
from .positions import Where as Where

__all__ = ["Add", "Clamp", "MaskAttention", "PerPrompt", "ProjectOut", "Scale", "Set", "When", "load", "save"]
