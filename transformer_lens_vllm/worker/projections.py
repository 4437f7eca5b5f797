"""One role's share of a linear layer's outputs, such as the keys of a fused QKV projection."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from ..protocol.overlay import Conventions
from ..vllm_compat.names import VllmConfig
from ..vllm_compat.worker.attention import AttentionCore, total_kv_heads
from ..vllm_compat.worker.modules import bias_of, is_regrouped_qkv, matrix_of
from .layout import Block, NamedModule


@dataclass
class Projection:
    """A linear layer, narrowed to one role's outputs."""

    named: NamedModule
    # Heads or neurons, over all ranks.
    total: int
    # Views this role's share of the last axis, of an output, a weight or a bias alike.
    select: Callable[[torch.Tensor], torch.Tensor]

    def weight(self) -> torch.Tensor:
        return self.select(matrix_of(self.named.module))

    def bias(self) -> torch.Tensor | None:
        bias = bias_of(self.named.module)
        return None if bias is None else self.select(bias)


def head_projections(
    block: Block, core: AttentionCore, conventions: Conventions, config: VllmConfig
) -> dict[str, Projection]:
    """Those of the projections to `q`, `k` and `v` that this layer has. They select `[..., head, d_head]`."""
    fused = block.roles.get("qkv")
    if not fused and "q" not in block.roles:
        return {}
    n_kv_heads = total_kv_heads(block.roles["attn"].module, core, config)
    totals = [core.n_heads * config.parallel_config.tensor_parallel_size, n_kv_heads, n_kv_heads]

    # Gates count as heads until the last moment.
    widths = [1 + conventions.gated_q, 1, 1]
    counts = [core.n_heads, core.n_kv_heads, core.n_kv_heads]
    whole = [total * width * core.d_head for total, width in zip(totals, widths, strict=True)]
    own = [count * width * core.d_head for count, width in zip(counts, widths, strict=True)]

    def alone(index: int, x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(-1, (-1, core.d_head))[..., :: widths[index], :]

    def per_head(index: int, x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(-1, (-1, 3, core.d_head))[..., index, :]

    def chunks(index: int, x: torch.Tensor) -> torch.Tensor:
        sizes = whole if x.shape[-1] == sum(whole) else own
        # Autograd lets no view from `split` be written to.
        return alone(index, x.narrow(-1, sum(sizes[:index]), sizes[index]))

    interleaved = fused and conventions.qkv_layout == "per_head" and not is_regrouped_qkv(fused.module)
    select = chunks if fused else alone
    if interleaved:
        select = per_head
    return {
        letter: Projection(fused or block.roles[letter], totals[index], partial(select, index))
        for index, letter in enumerate("qkv")
        if fused or letter in block.roles
    }


def neuron_projections(block: Block, d_mlp: int) -> dict[str, Projection]:
    """The MLP's first layer: `in`, and `gate` before it if the MLP is gated."""
    merged = block.roles.get("mlp_gate_in")
    if merged:
        return {
            "gate": Projection(merged, d_mlp, lambda x: x[..., : x.shape[-1] // 2]),
            "in": Projection(merged, d_mlp, lambda x: x[..., x.shape[-1] // 2 :]),
        }
    names = [name for name in ("gate", "in") if f"mlp_{name}" in block.roles]
    return {name: Projection(block.roles[f"mlp_{name}"], d_mlp, lambda x: x) for name in names}
