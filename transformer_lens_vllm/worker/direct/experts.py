"""A mixture of experts as grouped matrix products, and the backward that they give its kernel."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional as F

# Weights `[expert, out, in]` and biases `[expert, out]`, before the activation and after it.
Matrices = list[tuple[Tensor, Tensor | None]]
Stream = Float[Tensor, "token d_model"]
Weights = Float[Tensor, "token top_k"]
# -1 is an expert on another rank.
Chosen = Int[Tensor, "token top_k"]


@dataclass
class Experts:
    """This rank's experts of one layer."""

    count: int
    # Gives the function that takes a run of them. Whatever that has to load lives as long as it does.
    open: Callable[[], Callable[[slice], Matrices]]
    # How many to take at a time, where that makes a copy or some experts are elsewhere. With None nothing waits.
    at_once: int | None
    activation: Callable[[Tensor], Tensor]
    weighs_inputs: bool = False


@dataclass
class _Group:
    """A run of experts, and the choices that fell on them, sorted by expert."""

    experts: slice
    # Places in the flattened `[token, top_k]`.
    choices: Tensor
    ids: Tensor
    # Where each expert's choices end.
    ends: Tensor


class _Routing:
    """A layer's choices, sorted by expert."""

    def __init__(self, experts: Experts, chosen: Chosen) -> None:
        self._experts = experts
        self._shape = chosen.shape
        self._ids, self._order = chosen.flatten().sort(stable=True)
        self._places = self._order.argsort()

    def groups(self) -> Iterator[_Group]:
        count = self._experts.count
        numbers = torch.arange(count + 1, dtype=self._ids.dtype, device=self._ids.device)
        bounds = torch.searchsorted(self._ids, numbers, out_int32=True)
        if self._experts.at_once is None:
            yield _Group(slice(0, count), self._order, self._ids, bounds[1:])
            return
        starts = bounds.tolist()
        for first in range(0, count, self._experts.at_once):
            stop = min(first + self._experts.at_once, count)
            rows = slice(starts[first], starts[stop])
            if rows.stop > rows.start:
                ends = bounds[first + 1 : stop + 1] - rows.start
                yield _Group(slice(first, stop), self._order[rows], self._ids[rows] - first, ends)

    def by_token(self, parts: list[Tensor], like: Tensor) -> Tensor:
        """The groups' rows as `[token, top_k, ...]`, with zeros for the experts that are elsewhere."""
        n_elsewhere = len(self._order) - sum(map(len, parts))
        if n_elsewhere:
            parts = [like.new_zeros(n_elsewhere, *like.shape[1:]), *parts]
        rows = parts[0] if len(parts) == 1 else torch.cat(parts)
        return rows.index_select(0, self._places).view(*self._shape, *like.shape[1:])


def mix(experts: Experts, x: Stream, weights: Weights, chosen: Chosen) -> Stream:
    """Each token's weighted sum of its experts' outputs."""
    routing = _Routing(experts, chosen)
    take = experts.open()
    # With a row for each choice, autograd sums a token's gradients in a fixed order, and not by atomic additions.
    by_choice = x.repeat_interleave(chosen.shape[1], dim=0)
    parts = []
    for group in routing.groups():
        rows = by_choice.index_select(0, group.choices)
        parts.append(_outputs(experts, take, group, rows, weights.flatten().index_select(0, group.choices)))
    return routing.by_token(parts, x).sum(dim=1)


def with_backward(output: Callable[[], Stream], experts: Experts, x: Stream, weights: Weights, chosen: Chosen) -> Any:
    """What `output` gives, with the gradient of `mix`. The graph holds no weights, and no row for each choice."""
    return _Mix.apply(x, weights, chosen, experts, output)


class _Mix(torch.autograd.Function):
    """Its backward runs the experts again, one group at a time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, chosen: Tensor, experts: Experts, output: Any) -> Tensor:
        ctx.save_for_backward(x, weights, chosen)
        ctx.experts = experts
        return output()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, chosen = ctx.saved_tensors
        is_derived = torch.is_grad_enabled()
        routing = _Routing(ctx.experts, chosen)
        take = ctx.experts.open()
        flat_weights = weights.flatten()
        of_rows = []
        of_weights = []
        for group in routing.groups():
            tokens = group.choices // chosen.shape[1]
            inputs = x.index_select(0, tokens), flat_weights.index_select(0, group.choices)
            with torch.enable_grad():
                outputs = _outputs(ctx.experts, take, group, *(each.requires_grad_() for each in inputs))
            found = torch.autograd.grad(outputs, inputs, gradient.index_select(0, tokens), create_graph=is_derived)
            of_rows.append(found[0])
            of_weights.append(found[1])
        of_x = routing.by_token(of_rows, x).sum(dim=1)
        return of_x, routing.by_token(of_weights, flat_weights), None, None, None


def _outputs(experts: Experts, take: Callable[[slice], Matrices], group: _Group, x: Tensor, weights: Tensor) -> Tensor:
    """One weighted row for each of the group's choices."""
    (first, first_bias), (second, second_bias) = take(group.experts)
    weights = weights[:, None]
    if experts.weighs_inputs:
        x = x * weights.to(x.dtype)
        weights = torch.ones_like(weights)
    hidden = F.grouped_mm(x, first.mT, offs=group.ends).float()
    if first_bias is not None:
        hidden = hidden + first_bias[group.ids]
    # The neurons are fewer than the outputs, so they take the weight.
    neurons = experts.activation(hidden) * weights
    outputs = F.grouped_mm(neurons.to(x.dtype), second.mT, offs=group.ends)
    if second_bias is not None:
        outputs = (outputs + second_bias[group.ids] * weights).to(x.dtype)
    return outputs
