"""torch's and vLLM's ways of dispatching an operation."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from vllm.ir import enable_torch_wrap
from vllm.ir.op import IrOp


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def is_custom_op(function: Any) -> bool:
    """Whether this is an operator that a library has registered with torch."""
    name = getattr(function, "_qualified_op_name", None) or getattr(function, "_name", "")
    return "::" in name and not name.startswith("aten::")


@contextmanager
def native_ops() -> Iterator[None]:
    """Even `forward_native` reaches kernels, through vLLM's own operators. This is a setting of the whole process."""
    with enable_torch_wrap(False), ExitStack() as stack:
        for op in IrOp.registry.values():
            stack.enter_context(op.set_priority(["native"]))
        yield
