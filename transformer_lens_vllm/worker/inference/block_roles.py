"""The roles of one block's modules, from the values that passed between them."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ...vllm_compat.names import VllmConfig
from ...vllm_compat.worker.attention import attention_core, has_latent_attention, is_attention_core
from ...vllm_compat.worker.experts import experts_of
from ...vllm_compat.worker.module_kinds import (
    is_experts,
    is_linear,
    is_norm,
    is_recurrent,
    output_width,
)
from ...vllm_compat.worker.modules import input_width, is_regrouped_qkv, norm_epsilon
from .calls import Call, factor_between, is_close

_GATE_NAMES = ("gate", "w1")
_NO_ATTENTION = "no one module's output is what attention adds to the stream"
_NO_MLP = "no one module's output is what the MLP adds to the stream"
_NO_HEADS = "no layer gives just the queries, keys and values, all of one size"
_NO_MID = "no module reads the stream between attention and the MLP"


class BlockRoles:
    """A guess, which the boot check and Hugging Face then judge."""

    def __init__(self, block: Call, pre: Tensor, post: Tensor, n_halves: int, config: VllmConfig) -> None:
        """`n_halves` is how many of a norm's arguments may be parts of the stream."""
        self.roles: dict[str, Call] = {}
        self.conventions: dict[str, Any] = {}
        self.absent: dict[str, str] = {}
        # On what the branches add to the stream.
        self.factors: list[float] = []
        self._block = block
        self._pre = pre
        self._post = post
        self._n_halves = n_halves
        self._config = config
        self._d_model = pre.shape[-1]
        self._norms = [call for call in block.find(is_norm) if self._is_wide(call) and norm_epsilon(call.module)]
        self._put("ln1", self._norm_of(pre))
        attention = self._find_attention()
        self._find_mlp(attention)
        self._find_norms()
        self._follow_stream()

    @property
    def has_one_branch(self) -> bool:
        return ("attn" in self.roles) != self._has_mlp

    @property
    def _has_mlp(self) -> bool:
        return "mlp" in self.roles or "mlp_out" in self.roles

    def _find_attention(self) -> Call | None:
        mixer = _first(self._block.find(lambda module: is_attention_core(module) or is_recurrent(module)))
        if mixer is None:
            return None
        ln1 = self.roles.get("ln1")
        holders = [call for call in self._block.descendants() if call.holds(mixer)]
        attention = next(call for call in holders if not (ln1 and call.holds(ln1)))
        linears = [call for call in attention.find(is_linear) if not (mixer.holds(call) and mixer is not attention)]
        if is_recurrent(mixer.module):
            # Some write their result into a buffer, so their last layer stands for them.
            self._put("attn", attention if self._is_wide(attention) else _first(reversed(mixer.find(is_linear))))
            return attention
        self.roles["attn"] = attention
        order = list(attention.descendants())
        if mixer in order:
            later = order[order.index(mixer) :]
            # A gate may be computed this late too, from attention's own input.
            gates = [call for call in linears if any(is_close(call.inputs[0], x) for x in attention.inputs)]
            outputs = (call for call in linears if call in later and call not in gates)
            self._put("o", _first(filter(self._is_wide, outputs)))
            self._find_projections([call for call in linears if call not in later], mixer)
        return attention

    def _find_projections(self, linears: list[Call], mixer: Call) -> None:
        core = attention_core(mixer.module)
        if core is None or has_latent_attention(self._config) or not linears:
            return
        initials = {call.path.rpartition(".")[2].removeprefix("w")[:1]: call for call in reversed(linears)}
        found = {"qkv": max(linears, key=lambda call: call.outputs[0].shape[-1])}
        if initials.keys() >= {"q", "k", "v"}:
            found = {letter: initials[letter] for letter in "qkv"}
        n_ranks = self._config.parallel_config.tensor_parallel_size
        width = sum(call.outputs[0].shape[-1] for call in found.values()) / core.d_head
        plain = core.n_heads + 2 * core.n_kv_heads
        if len(mixer.inputs) < 3 or width not in (plain, plain * n_ranks, plain + core.n_heads):
            self.absent |= dict.fromkeys(("qkv", "rot"), _NO_HEADS)
            return
        self.roles |= found
        _, keys, values = mixer.inputs[:3]
        projected = found.get("qkv") or found["k"]
        heads = projected.outputs[0].reshape(len(self._pre), -1, core.d_head)
        own_keys = heads
        if "qkv" in self.roles:
            own_keys = heads[:, -2 * core.n_kv_heads : -core.n_kv_heads]
            if not is_regrouped_qkv(projected.module) and is_close(heads[:, 2::3], values):
                self.conventions["qkv_layout"] = "per_head"
                own_keys = heads[:, 1::3]
            if heads.shape[1] == 2 * (core.n_heads + core.n_kv_heads):
                self.conventions["gated_q"] = True
        if not is_close(own_keys, keys):
            self.conventions["rotary"] = True

    def _find_mlp(self, attention: Call | None) -> None:
        def is_apart(call: Call) -> bool:
            return attention is None or not (attention.holds(call) or call.holds(attention))

        experts = _first(filter(is_apart, self._block.find(is_experts)))
        linears = list(filter(is_apart, self._block.find(is_linear)))
        inner = experts or _first(linears)
        if inner is None:
            return
        holders = (call for call in self._block.descendants() if call.holds(inner) and is_apart(call))
        mlp = _first(call for call in holders if self._is_wide(call) and not is_linear(call.module))
        self._put("mlp", mlp)
        if experts:
            self._find_router(experts)
        else:
            self._find_neurons(mlp.find(is_linear) if mlp else linears)

    def _find_router(self, experts: Call) -> None:
        layer = experts_of(experts.module, self._config)
        assert layer is not None
        shape = (len(self._pre), layer.count)
        calls = [call for call in self._block.descendants() if call.outputs and call.outputs[0].shape[-2:] == shape]
        router = _first(call for call in calls if is_linear(call.module)) or _first(calls)
        if router:
            self.roles |= {"router": router, "experts": experts}

    def _find_neurons(self, linears: list[Call]) -> None:
        *firsts, last = linears
        if not self._is_wide(last):
            return
        self.roles["mlp_out"] = last
        d_mlp = input_width(last.module)
        widths = [output_width(call.module) for call in firsts]
        if widths == [2 * d_mlp]:
            self.roles["mlp_gate_in"] = firsts[0]
        elif widths == [d_mlp]:
            self.roles["mlp_in"] = firsts[0]
        elif widths == [d_mlp, d_mlp]:
            firsts.sort(key=lambda call: not call.path.rpartition(".")[2].startswith(_GATE_NAMES))
            self.roles |= {"mlp_gate": firsts[0], "mlp_in": firsts[1]}

    def _find_norms(self) -> None:
        for role, branch in (("ln1_post", "attn"), ("ln2_post", "mlp")):
            call = self.roles.get(branch)
            norm = self._norm_of(call.outputs[0]) if call and self._is_wide(call) else None
            if norm is not self.roles.get("ln1"):
                self._put(role, norm)
        reader = self._mlp_reader()
        if reader is None:
            return
        writer = _first(norm for norm in self._norms if is_close(norm.outputs[0], reader.inputs[0]))
        if writer is not self.roles.get("ln1"):
            self._put("ln2", writer)

    def _follow_stream(self) -> None:
        attention = self._added_by("ln1_post", "attn")
        mlp = self._added_by("ln2_post", "mlp", "mlp_out")
        if self.has_one_branch:
            group, reason = ("mlp_out", _NO_MLP) if self._has_mlp else ("attn_out", _NO_ATTENTION)
            if not self._adds_up(self._pre, mlp if self._has_mlp else attention, self._post):
                self.absent[group] = reason
            return
        if attention is not None and mlp is not None and self._reads_block_input():
            self.conventions["residual"] = "parallel"
            if not self._adds_up(self._pre, attention + mlp, self._post):
                self.absent |= {"attn_out": _NO_ATTENTION, "mlp_out": _NO_MLP}
            return
        mid = self._mid()
        has_attention = self._adds_up(self._pre, attention, mid)
        has_mlp = self._adds_up(mid, mlp, self._post)
        if not has_attention:
            self.absent["attn_out"] = _NO_ATTENTION
        if not has_mlp:
            self.absent["mlp_out"] = _NO_MLP
        if not (has_attention or has_mlp):
            self.absent["mid"] = _NO_MID

    def _reads_block_input(self) -> bool:
        """Whether the MLP runs beside attention."""
        mid = self._mid()
        inputs = [self._pre, *(self.roles["ln1"].outputs[:1] if "ln1" in self.roles else ())]
        return mid is not None and any(is_close(mid, x) for x in inputs)

    def _mid(self) -> Tensor | None:
        if "ln2" in self.roles:
            return self._input_of(self.roles["ln2"])
        reader = self._mlp_reader()
        return None if reader is None else self._rows(reader.inputs[0])

    def _mlp_reader(self) -> Call | None:
        reader = self.roles.get("mlp", self.roles.get("mlp_in"))
        return reader if reader and reader.inputs and reader.inputs[0].numel() == self._pre.numel() else None

    def _added_by(self, *roles: str) -> Tensor | None:
        call = _first(self.roles[role] for role in roles if role in self.roles)
        return self._rows(call.outputs[0]) if call and self._is_wide(call) else None

    def _adds_up(self, before: Tensor | None, branch: Tensor | None, after: Tensor | None) -> bool:
        if before is None or branch is None or after is None:
            return False
        change = after - before
        factor = factor_between(change, branch)
        # In half precision a large stream rounds much of a small branch away.
        if not factor or (change - factor * branch).norm() > 0.01 * (after.norm() + before.norm()):
            return False
        self.factors.append(factor)
        return True

    def _norm_of(self, value: Tensor) -> Call | None:
        return _first(norm for norm in self._norms if is_close(self._input_of(norm), value))

    def _input_of(self, norm: Call) -> Tensor:
        halves = [self._rows(x) for x in norm.inputs[: self._n_halves] if x.numel() == self._pre.numel()]
        return sum(halves, self._pre * 0)

    def _is_wide(self, call: Call) -> bool:
        """Whether it gives one vector of the stream's width for each token."""
        output = _first(call.outputs)
        return output is not None and output.numel() == self._pre.numel() and output.shape[-1] == self._d_model

    def _rows(self, x: Tensor) -> Tensor:
        return x.float().reshape(self._pre.shape)

    def _put(self, role: str, call: Call | None) -> None:
        if call is not None:
            self.roles[role] = call


def _first(items: Iterable[Any]) -> Any:
    return next(iter(items), None)
