"""The Mamba-2 layer of Nemotron-H on whole prompts, in plain torch and with no cache of its state."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.activations import ACT2FN

from ...worker.direct.step import DirectStep

# The scan holds a square of this side for each head and chunk. The result does not depend on it.
_CHUNK = 64


def mamba2_forward(layer: Any, step: DirectStep, original: Any, hidden_states: Tensor) -> Tensor:
    widths = [layer.tped_intermediate_size, layer.tped_conv_size, layer.tped_dt_size]
    gate, *inputs = layer.in_proj(hidden_states)[0].split(widths, dim=-1)
    mixed = step.grids.join([_scan(layer, *map(grid.pad, inputs)) for grid in step.grids])
    return layer.out_proj(layer.norm.forward_native(mixed.flatten(1).to(gate.dtype), gate))[0]


def causal_convolution(layer: Any, x: Tensor) -> Tensor:
    """A recurrent layer's short convolution and its activation, on `[prompt, pos, channel]`, in float32."""
    # Some CPUs keep `weight` packed.
    kernel = getattr(layer.conv1d, "_cpu_unpacked_conv_weight", layer.conv1d.weight).flatten(1).float()
    bias = None if layer.conv1d.bias is None else layer.conv1d.bias.float()
    channels = F.pad(x.float().transpose(1, 2), (kernel.shape[1] - 1, 0))
    return ACT2FN[layer.activation](F.conv1d(channels, kernel[:, None], bias, groups=len(kernel))).transpose(1, 2)


def floor_time_steps(layer: Any, least: float) -> None:
    """Keep `softplus(dt + dt_bias)` at `least` or above, through the projection that gives `dt`."""
    floor = torch.tensor(least, dtype=torch.float64).expm1().log().item() - layer.dt_bias.detach().float()
    layer.in_proj.register_forward_hook(partial(_floor_last_columns, floor.to(layer.dt_bias.dtype)))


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
