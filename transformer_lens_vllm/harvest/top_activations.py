"""Each feature's strongest examples in a corpus, kept up batch by batch on the model's device."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf, prod

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from .._utils.memory import require_memory
from ..lens.text.codec import TextCodec
from ..protocol.readouts import INDICES, VALUES, ReadoutOp
from .batches import ActivationBatch

# The row, position and token ids of what is not there.
_NOTHING = -1


@dataclass(frozen=True)
class Example:
    """One token at which a feature was strong: its `value`, `row` and `position`, and the text around it.

    Examples:
        >>> best = bridge.top_activations(texts, readouts.Linear("blocks.6.hook_resid_post", vector)).examples(0)[0]
        >>> print(f"{best.value:.2f} in row {best.row}: {best.before}[{best.token}]{best.after}")
    """

    value: float
    row: int
    position: int
    before: str
    token: str
    after: str


@dataclass(frozen=True, eq=False)
class TopActivations:
    """What `bridge.top_activations` returns, on the CPU, strongest first. A readout of each head adds a first axis.

    `values`, `rows` and `positions` are `[feature, k]`, and `token_ids` is `[feature, k, 2 * context + 1]`.
    Where a feature has fewer than `k` examples, the rest have the value 0, and -1 as row, position and token ids.
    The middle one of `token_ids` is the example's own, and those outside its prompt are -1.

    Examples:
        >>> top = bridge.top_activations(texts, readouts.Linear("blocks.6.hook_resid_post", vector), k=2)
        >>> top.values.shape, top.token_ids.shape
        (torch.Size([1, 2]), torch.Size([1, 2, 17]))
    """

    values: Float[Tensor, "*head feature k"]
    rows: Int[Tensor, "*head feature k"]
    positions: Int[Tensor, "*head feature k"]
    token_ids: Int[Tensor, "*head feature k window"]
    _text: TextCodec = field(repr=False)

    def examples(self, feature: int | tuple[int, int]) -> list[Example]:
        """One feature's examples as text. With a head axis, `feature` is (head, feature).

        Examples:
            >>> top = bridge.top_activations(texts, readouts.Linear("blocks.6.hook_resid_post", vector), k=2)
            >>> len(top.examples(0))
            2
        """
        if self.values[feature].dim() != 1:
            raise ValueError(f"Name one feature of the {tuple(self.values.shape[:-1])} that there are, not {feature}.")
        fields = (x[feature].tolist() for x in (self.values, self.rows, self.positions, self.token_ids))
        middle = self.token_ids.shape[-1] // 2

        def text(ids: list[int]) -> str:
            return self._text.decode([each for each in ids if each != _NOTHING])

        return [
            Example(value, row, position, text(ids[:middle]), text([ids[middle]]), text(ids[middle + 1 :]))
            for value, row, position, ids in zip(*fields, strict=True)
            if row != _NOTHING
        ]


class RunningTop:
    """The `k` largest values so far of each output of a readout. Of equal ones, the earliest.

    An SAE's features count by their size.
    """

    def __init__(
        self, op: ReadoutOp, heads: tuple[int, ...], k: int, context: int, from_position: int, device: torch.device
    ) -> None:
        self._op = op
        self._shape = (*heads, op.d_out, k)
        self._from_position = from_position
        n_features = prod(heads) * op.d_out
        n_facts = 2 + 2 * context + 1
        size = n_features * k * (4 + 8 * n_facts)
        require_memory(5 * size, device, "Keeping these examples", "Lower `k` or `context`")
        self._window = torch.arange(-context, context + 1, device=device)
        # An SAE's feature is inactive at 0.
        self._floor = 0.0 if op.kind == "features" else -inf
        self._values = torch.full((n_features, k), self._floor, device=device)
        # Each example's row, position and token ids.
        self._facts = torch.full((n_features, k, n_facts), _NOTHING, device=device)

    def add(
        self, batch: ActivationBatch, parts: dict[str, Tensor], first: int = 0, chosen: Tensor | None = None
    ) -> None:
        """`parts` are those of the batch's tokens from `first` on. Without indices, they hold every output.

        `chosen` says which of all the batch's tokens count.
        """
        device = self._values.device
        k = self._shape[-1]
        ids, offsets, rows = (x.to(device) for x in (batch.token_ids, batch.offsets, batch.rows))
        prompts = torch.repeat_interleave(offsets.diff())
        positions = torch.arange(len(ids), device=device) - offsets[prompts]
        values = parts[VALUES].to(device, torch.float32).flatten(1)
        counts = positions >= self._from_position
        if chosen is not None:
            counts &= chosen.to(device)
        counts = counts[first : first + len(values), None]
        broken = (values.isnan().any(dim=1, keepdim=True) & counts).nonzero()
        if len(broken):
            row = int(rows[prompts[first + broken[0, 0]]])
            raise ValueError(f"The readout is NaN in row {row}. Check its weights and edits.")

        tokens, features, values = self._candidates(values, parts.get(INDICES), counts)
        tokens += first
        # By feature, and within one by falling strength.
        order = self._strength(values).argsort(descending=True, stable=True)
        order = order[features[order].argsort(stable=True)]
        changed, owners, sizes = features[order].unique_consecutive(return_inverse=True, return_counts=True)
        ranks = torch.arange(len(order), device=device) - (sizes.cumsum(0) - sizes)[owners]
        order, owners, ranks = (x[ranks < k] for x in (order, owners, ranks))

        tokens = tokens[order]
        around = tokens[:, None] + self._window
        own = prompts[tokens, None]
        inside = (offsets[own] <= around) & (around < offsets[own + 1])
        windows = ids[around.clamp(0, len(ids) - 1)].where(inside, _NOTHING)
        self._merge(
            changed, (owners, ranks), values[order], torch.cat([rows[own], positions[tokens, None], windows], 1)
        )

    def add_pieces(
        self, batch: ActivationBatch, pieces: Iterable[Float[Tensor, "token ... feature"]], chosen: Tensor | None = None
    ) -> None:
        first = 0
        for piece in pieces:
            self.add(batch, {VALUES: piece}, first, chosen)
            first += len(piece)

    def result(self, text: TextCodec) -> TopActivations:
        values = self._values.cpu().view(self._shape)
        facts = self._facts.cpu().view(*self._shape, -1)
        values = values.where(facts[..., 0] != _NOTHING, 0.0)
        return TopActivations(values, facts[..., 0], facts[..., 1], facts[..., 2:], text)

    def _strength(self, values: Tensor) -> Tensor:
        return values.abs() if self._op.kind == "features" else values

    def _candidates(
        self, values: Float[Tensor, "token n"], indices: Tensor | None, counts: Bool[Tensor, "token 1"]
    ) -> tuple[Int[Tensor, " found"], Int[Tensor, " found"], Float[Tensor, " found"]]:
        """The token, feature and value of whatever may be among the strongest, in the order of the tokens."""
        strengths = self._strength(values)
        weakest_kept = self._strength(self._values[:, -1])
        if indices is not None:
            # Each head's features are numbered after those of the head before it.
            by_head = indices.reshape(len(values), -1, indices.shape[-1])
            starts = self._op.d_out * torch.arange(by_head.shape[1], device=values.device)
            features = (by_head + starts[:, None]).flatten(1)
            tokens, places = ((strengths > weakest_kept[features]) & counts).nonzero(as_tuple=True)
            return tokens, features[tokens, places], values[tokens, places]
        passes = (strengths > weakest_kept) & counts
        if passes.count_nonzero() > self._values.numel():
            # Early in a corpus nearly everything passes, which would be too much to sort.
            best = strengths.where(counts, self._floor).topk(self._shape[-1], dim=0).values
            passes &= strengths >= best[-1]
        tokens, features = passes.nonzero(as_tuple=True)
        return tokens, features, values[tokens, features]

    def _merge(self, changed: Tensor, places: tuple[Tensor, Tensor], values: Tensor, facts: Tensor) -> None:
        """`places` are the new examples' among those of the `changed` features."""
        old_values = self._values[changed]
        old_facts = self._facts[changed]
        both = torch.cat([old_values, torch.full_like(old_values, self._floor).index_put_(places, values)], dim=1)
        best = self._strength(both).argsort(dim=1, descending=True, stable=True)[:, : old_values.shape[1]]
        self._values[changed] = both.gather(1, best)
        both = torch.cat([old_facts, torch.empty_like(old_facts).index_put_(places, facts)], dim=1)
        self._facts[changed] = both.take_along_dim(best[..., None], dim=1)
