"""Mamba-2 layers and short convolutions on whole prompts, in plain torch and with no cache of their state."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.activations import ACT2FN

from ...worker.direct.step import DirectStep

# The scan holds a square of this side for each head and chunk. The result does not depend on it.
_CHUNK = 64


def _mamba2(
    layer: Any, step: DirectStep, original: Any, hidden_states: Tensor, mup_vector: Tensor | None = None
) -> Tensor:
    projected = layer.in_proj(hidden_states)[0]
    if mup_vector is not None:
        projected = projected * mup_vector
    gate, *inputs = projected.split([layer.tped_intermediate_size, layer.tped_conv_size, layer.tped_dt_size], dim=-1)
    mixed = step.grids.join([_scan(layer, *map(grid.pad, inputs)) for grid in step.grids])
    return layer.out_proj(layer.norm.forward_native(mixed.flatten(1).to(gate.dtype), gate))[0]


def _short_convolution(layer: Any, step: DirectStep, original: Any, hidden_states: Tensor, output: Tensor) -> None:
    gate_before, gate_after, x = layer.in_proj(hidden_states)[0].chunk(3, dim=-1)
    gated = gate_before * x
    mixed = step.grids.join([_convolved(layer.conv, grid.pad(gated)) for grid in step.grids])
    output.copy_(layer.out_proj(gate_after * mixed.to(x.dtype))[0])


# By the name of vLLM's class.
RECURRENT_FORWARDS: dict[str, Callable[..., Any]] = {
    "MambaMixer2": _mamba2,
    "ShortConv": _short_convolution,
}


def causal_convolution(layer: Any, x: Tensor) -> Tensor:
    """A recurrent layer's short convolution and its activation, on `[prompt, pos, channel]`, in float32."""
    return ACT2FN[layer.activation](_convolved(layer.conv1d, x))


def _convolved(convolution: Any, x: Tensor) -> Tensor:
    # Some CPUs keep `weight` packed.
    kernel = getattr(convolution, "_cpu_unpacked_conv_weight", convolution.weight).flatten(1).float()
    bias = None if convolution.bias is None else convolution.bias.float()
    channels = F.pad(x.float().transpose(1, 2), (kernel.shape[1] - 1, 0))
    return F.conv1d(channels, kernel[:, None], bias, groups=len(kernel)).transpose(1, 2)


def floor_time_steps(layer: Any, least: float) -> None:
    """Keep `softplus(dt + dt_bias)` at `least` or above, through the projection that gives `dt`."""
    floor = torch.tensor(least, dtype=torch.float64).expm1().log().item() - layer.dt_bias.detach().float()
    # From 0.36, a checkpoint that quantises the projection's parts differently has one layer for each format.
    (projection,) = (child for name, child in layer.named_children() if name.endswith(("in_proj", "dt_proj")))
    projection.register_forward_hook(partial(_floor_last_columns, floor.to(layer.dt_bias.dtype)))


def _floor_last_columns(floor: Tensor, module: nn.Module, inputs: Any, output: tuple[Tensor, Any]) -> None:
    columns = output[0][..., -len(floor) :]
    columns.clamp_(min=floor)


def _scan(layer: Any, projected: Tensor, dt: Tensor) -> Tensor:
    """One grid's `[prompt, pos, head, d_head]`. Both stages are causal, so padding reaches nothing."""
    from transformers.models.nemotron_h.modeling_nemotron_h import mamba2_chunk_scan

    x, b, c = layer.split_hidden_states_B_C_fn(causal_convolution(layer, projected))
    b, c = (each.unflatten(-1, (-1, layer.ssm_state_size)) for each in (b, c))
    # Its wrapper would warn, or pick another package's kernel.
    scan = inspect.unwrap(mamba2_chunk_scan)
    steps = F.softplus(dt.float() + layer.dt_bias)
    return scan(x.unflatten(-1, (-1, layer.head_dim)), steps, layer.A, b, c, _CHUNK, layer.D.float())
