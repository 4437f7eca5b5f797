"""The residual stream and what is added to it. These sites work in every lane."""

from collections.abc import Callable
from typing import Any

import torch

from ..._utils.wrapping import wrap
from ...protocol.hook_groups import why_withheld
from ...protocol.sites import EMBED, FINAL, POS_EMBED, block_site
from ...vllm_compat.worker.modules import matrix_of, stream_arguments
from ..layout import Block, Layout, NamedModule
from ..rows import token_rows
from ..step import LAST_OUTPUT, Lane, Step
from .registry import TapRegistry, main_output, tensor_arguments, writable

# What is added to the stream, the roles whose output it may be, and why a block may have none of those.
_BRANCHES = (
    ("hook_attn_out", ("attn_end", "ln1_post", "attn"), "this block has an MLP alone"),
    ("hook_mlp_out", ("ln2_post", "mlp", "mlp_out"), "this block has no MLP"),
    ("hook_per_layer_out", ("per_layer_out",), "this model's blocks take no per-layer embedding"),
)


class _StreamTap:
    """A place where one or more sites, in a row, share one tensor.

    Many models carry the stream as two tensors, `hidden + residual`, where `hidden` is the latest branch's output.
    """

    def __init__(self, taps: TapRegistry, named: NamedModule, sites: list[str], scale: float = 1.0) -> None:
        # In the graph lane a block's last tap serves these too, and the next block's first one `is_served`.
        self.following: list[str] = []
        self.is_served = False
        # The norm that takes the stream next. Its kernel may serve this point.
        self.reader: NamedModule | None = None
        self._taps = taps
        self._sites = sites
        self._wanted = frozenset(sites)
        self._scale = scale
        for site in sites:
            taps.declare(site, named, (taps.d_model,))
        taps.table_sites.update(sites)

    def __call__(self, hidden: torch.Tensor, residual: torch.Tensor | None = None) -> None:
        taps = self._taps
        if taps.lane is Lane.EAGER:
            if taps.step.wants(self._wanted):
                taps.step.guarded(self._wanted, self._visit, hidden, residual)
        elif taps.tables is not None and taps.kernels is not None and not self.is_served:
            sites = taps.tables.run_of(self._sites + self.following)
            taps.kernels.tap_stream(taps.tables, sites, hidden, residual, self.reader.module if self.reader else None)

    def writable(self, tensors: Any) -> Any:
        step = self._taps.step
        return writable(tensors) if step.gradients and step.wants(self._wanted) else tensors

    def at_input_of(self, named: NamedModule) -> "_StreamTap":
        def parts(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
            return self._taps.stream_parts(tensor_arguments(args, kwargs))

        def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            # A block that adds to the stream itself holds this very tensor, so only a fused norm's can be copied.
            if self._taps.step.gradients and len(parts(args, kwargs)) > 1:
                args, kwargs = self.writable((args, kwargs))
            self(*parts(args, kwargs))
            return original(*args, **kwargs)

        wrap(named.module, "forward", forward)
        return self

    def at_output_of(self, named: NamedModule) -> "_StreamTap":
        def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            output = self.writable(original(*args, **kwargs))
            self(main_output(output))
            return output

        wrap(named.module, "forward", forward)
        return self

    def at_end_of_branch(self, named: NamedModule) -> None:
        """`at_output_of`, but in the graph lane the visit may wait until the branch joins the stream."""
        taps = self._taps

        def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            output = self.writable(original(*args, **kwargs))
            if taps.lane is Lane.EAGER or taps.tables is None or taps.kernels is None:
                self(main_output(output))
                return output
            branch, *others = output if isinstance(output, tuple) else [output]
            branch = taps.kernels.tap_branch(taps.tables, taps.tables.run_of(self._sites), branch, self._scale)
            return (branch, *others) if isinstance(output, tuple) else branch

        wrap(named.module, "forward", forward)

    def _visit(self, step: Step, hidden: torch.Tensor, residual: torch.Tensor | None) -> None:
        hidden = step.unpadded(hidden)
        residual = None if residual is None else step.unpadded(residual)
        value = hidden if residual is None else hidden + residual
        if self._scale != 1.0:
            value = value * self._scale
        edited = value
        for site in self._sites:
            edited = step.visit(site, edited)
        if edited is value:
            return
        if value is hidden:
            hidden.copy_(edited)
        elif residual is None:
            hidden.copy_(torch.where(step.changed_rows((edited, value)), edited / self._scale, hidden))
        else:
            # Clean rows keep their two halves: the next norm reads their sum before it is rounded.
            changed = step.changed_rows((edited, value))
            residual.copy_(torch.where(changed, edited, residual))
            hidden.masked_fill_(changed, 0)


def tap_stream(taps: TapRegistry, layout: Layout) -> None:
    """Install last, so that on a shared module the stream is edited before anything is derived from it."""
    roles = layout.roles
    at_first_input = _tap_embeddings(taps, roles, layout.embedding_reader)
    at_last_output = _tap_final(taps, roles) if "unembed" in roles else []
    previous: _StreamTap | None = None
    for block in layout.blocks:
        pre, post = (block_site(block.layer, f"hook_resid_{end}") for end in ("pre", "post"))
        entry = _StreamTap(taps, block.named, [pre] if previous else [*at_first_input, pre])
        leave = _StreamTap(taps, block.named, [post, *at_last_output] if block is layout.blocks[-1] else [post])
        if previous:
            previous.following = [pre]
            entry.is_served = True
            previous.reader = block.roles.get("ln1") if taps.conventions.residual == "sequential" else None
        _tap_branches(taps, block)
        _tap_block(taps, block, entry, leave)
        previous = leave
    leave.reader = roles.get("ln_final") if taps.conventions.residual == "sequential" else None


def _tap_embeddings(taps: TapRegistry, roles: dict[str, NamedModule], reader: NamedModule | None) -> list[str]:
    if "embed" not in roles:
        return []
    if "pos_embed" in roles:
        _StreamTap(taps, roles["pos_embed"], [POS_EMBED]).at_output_of(roles["pos_embed"])
    else:
        taps.refuse([POS_EMBED], "this model has no learned position embedding")
        if reader:
            # The first block gets this very tensor, so an edit reaches both.
            _StreamTap(taps, reader, [EMBED]).at_input_of(reader)
            return []
        if not (taps.conventions.embed_norm or taps.conventions.rereads_embedding):
            # The first block's input has any scale applied, wherever the model applies it.
            return [EMBED]
    embed = roles.get("embed_projection", roles["embed"])
    _StreamTap(taps, embed, [EMBED]).at_output_of(embed)
    return []


def _tap_final(taps: TapRegistry, roles: dict[str, NamedModule]) -> list[str]:
    projection = roles.get("unembed_projection")
    if projection:
        taps.declare(FINAL, projection, matrix_of(roles["unembed"].module).shape[:1])
        taps.tap(projection.module, [FINAL], after=lambda step, output, _: step.rewrite(FINAL, output))
    elif "ln_final" in roles:
        _StreamTap(taps, roles["ln_final"], [FINAL]).at_output_of(roles["ln_final"])
    else:
        return [FINAL]
    return []


def _tap_branches(taps: TapRegistry, block: Block) -> None:
    def module_for(role: str, candidates: tuple[str, ...], reason: str) -> NamedModule | None:
        """The first of these that the block has. Where there is none, or the hook is withheld, it is refused."""
        named = next((block.roles[each] for each in candidates if each in block.roles), None)
        if named is None or why_withheld(role, taps.overlay.absent):
            taps.refuse([block_site(block.layer, role)], reason)
            return None
        return named

    readers: tuple[str, ...] = ("ln2", "mlp", "mlp_in", "mlp_out")
    if taps.conventions.residual != "sequential":
        readers = readers[1:] if taps.conventions.residual == "post_ln" else ()
    no_mid = "attention and the MLP run in parallel in this model, so nothing lies between them"
    if taps.conventions.one_branch:
        no_mid = "each block of this model has one branch"
    reader = module_for("hook_resid_mid", readers, no_mid)
    if reader:
        mid = _StreamTap(taps, reader, [block_site(block.layer, "hook_resid_mid")]).at_input_of(reader)
        mid.reader = reader if reader is block.roles.get("ln2") else None
    for role, candidates, reason in _BRANCHES:
        last = module_for(role, candidates, reason)
        if last:
            _StreamTap(taps, last, [block_site(block.layer, role)], taps.branch_scale).at_end_of_branch(last)


def _tap_block(taps: TapRegistry, block: Block, entry: _StreamTap, leave: _StreamTap) -> None:
    hidden_argument, residual_argument = stream_arguments(block.named.module)
    n_parts = 1 if taps.conventions.idle_residual else 2

    # The length of the tuple that the block returns, or 0 for a tensor, as the last pass showed.
    n_outputs = 0

    def arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        both = hidden_argument, residual_argument
        return [each and (args[each[1]] if each[1] < len(args) else kwargs.get(each[0])) for each in both]

    def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal n_outputs
        step = taps.step
        if block.layer < step.first_layer:
            stream = arguments(args, kwargs)
            return (*stream, *[None] * n_outputs)[:n_outputs] if n_outputs else stream[0]
        args, kwargs = entry.writable((args, kwargs))
        entry(*(token_rows(x) for x in arguments(args, kwargs)[:n_parts] if x is not None))
        depth = step.depth if taps.lane is Lane.EAGER else None
        if depth is not None and block.layer >= depth:
            output = step.exit_early()
            if output is not None:
                return output
        output = leave.writable(step.run_block(block.layer, original, *args, **kwargs))
        n_outputs = len(output) if isinstance(output, tuple) else 0
        is_split = residual_argument and n_outputs and n_parts == 2
        leave(main_output(output), output[1] if is_split else None)
        if depth is not None:
            step.scratch[LAST_OUTPUT] = output
        return output

    wrap(block.named.module, "forward", forward)
