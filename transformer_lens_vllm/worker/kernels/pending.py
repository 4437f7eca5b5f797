"""Work on the stream that waits for the tensor's first use, so that several steps can share one launch.

A block visits a branch's output, adds it to the stream, visits the stream and normalises it. Families spell that in
many ways, so nothing here knows a block's code. Each step is noted as it comes, and any other use does the work so far.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from .norms import Gain
from .taps import SiteRun

if TYPE_CHECKING:
    from ..cuda_graphs.tables import TapTables


@dataclass(eq=False)
class Work:
    """Visits to consecutive sites, of which the first is a branch's output. Its tensors are `[token, d_model]`."""

    tables: "TapTables"
    # All work that is not yet done. This joins it as it is made.
    waiting: set["Work"]
    sites: SiteRun
    branch: Tensor
    # The stream that the branch joins, once that is known.
    residual: Tensor | None = None
    # Where the model expects their sum. None if it carries the stream in two halves.
    total: Tensor | None = None
    # Whether a sum has taken it over, so that the branch itself never gets its edits.
    is_replaced: bool = False

    def __post_init__(self) -> None:
        self.waiting.add(self)

    @property
    def is_done(self) -> bool:
        return self not in self.waiting

    def plus(self, residual: Tensor, total: Tensor) -> "Work":
        """The work that takes this one's place, and leaves the sum in `total`."""
        added = replace(self, residual=residual.view_as(self.branch), total=total.view_as(self.branch))
        self.is_replaced = True
        self.waiting.remove(self)
        return added

    def take(self, sites: SiteRun, residual: Tensor | None) -> bool:
        """Add a visit to the stream, which is this work's tensor plus any `residual`. Whether it could."""
        if self.is_done or not self.sites.leads_to(sites):
            return False
        if self.residual is None and residual is not None and _are_alike(self.branch, residual):
            self.residual = residual
        elif self.total is None or residual is not None:
            return False
        self.sites = self.sites.joined(sites)
        return True

    def is_input(self, residual: Tensor | None) -> bool:
        """Whether a norm of this work's tensor and `residual` is a norm of the stream that it makes."""
        if self.is_done or self.residual is None:
            return False
        return residual is None if self.total is not None else residual is self.residual

    def normalize(self, gain: Gain) -> tuple[Tensor, Tensor]:
        """Do the work and a norm in one launch. Returns the norm's output, and the stream."""
        assert self.residual is not None
        self.waiting.remove(self)
        return self.tables.tap_and_norm(self.sites, self.branch, self.residual, gain, self.total)

    def finish(self) -> None:
        if self.is_replaced:
            raise RuntimeError("This model uses a branch again after adding it up. Boot with enforce_eager=True.")
        if self.is_done:
            return
        self.waiting.remove(self)
        if self.total is not None and self.residual is not None:
            self.tables.tap_and_add(self.sites, self.branch, self.residual, self.total)
        elif self.residual is not None:
            self.tables.tap(self.sites, self.branch, self.residual, 1.0)
        else:
            self.tables.tap(self.sites._replace(branch=0), self.branch, None, 1.0)


class Pending(Tensor):
    """A tensor whose values are right once its `work` is done."""

    plain: Tensor
    work: Work

    @classmethod
    def of(cls, plain: Tensor, work: Work) -> "Pending":
        pending = plain.as_subclass(cls)
        pending.plain = plain
        pending.work = work
        return pending

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.dropout and kwargs.get("training") is False:
            return args[0]
        return function(*settled(args), **settled(kwargs))

    # What the taps and vLLM's norms ask of a tensor on the way. None of it needs the values.

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self.plain.shape

    def dim(self) -> int:
        return self.plain.dim()

    def is_floating_point(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.plain)

    def __getitem__(self, index: Any) -> Tensor:
        drops_batch_axis = type(index) is int and self.dim() == 3 and len(self) == 1
        return Pending.of(self.plain[index], self.work) if drops_batch_axis else self.settle()[index]

    def __add__(self, other: Any) -> Tensor:
        work = self.work
        if work.is_done or work.residual is not None:
            return self.settle() + other
        other = settled(other)
        if work.is_done or not _are_alike(self.plain, other):
            return self.settle() + other
        total = torch.empty_like(self.plain)
        return Pending.of(total, work.plus(other, total))

    __radd__ = __add__

    def settle(self) -> Tensor:
        self.work.finish()
        return self.plain


def settled(value: Any) -> Any:
    """The same, with a plain tensor for each pending one, whose work is then done."""
    return tree_map_only(Pending, Pending.settle, value)


def _are_alike(x: Tensor, other: Any) -> bool:
    return isinstance(other, Tensor) and (other.shape, other.dtype) == (x.shape, x.dtype) and other.is_contiguous()
