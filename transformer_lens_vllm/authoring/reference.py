"""Each hook's value in Hugging Face's model, found by following its tensors. No overlay is read here."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..protocol.sites import EMBED, FINAL, HEAD_INPUTS, LOGITS, POS_EMBED, block_site
from .trace import Event, Trace, same

Values = dict[str, Tensor]
# No tensor of Hugging Face's has these hooks' gradients: it never forms them, or uses them for more than one thing.
_NO_GRADIENT = (
    *HEAD_INPUTS,
    *("hook_mlp_in", "hook_scale", "hook_normalized", "hook_result", "hook_rot_k", "hook_expert_indices"),
)
_FAINT = 2**-10
_MISREADINGS = (IndexError, KeyError, ValueError, RuntimeError, AttributeError)


def hook_values(trace: Trace) -> Values:
    """As in a cache without its batch axis. A hook that cannot be made out is left out."""
    values = _embeddings(trace)
    for layer, events in enumerate(trace.blocks):
        values |= {block_site(layer, name): value for name, value in BlockReading(events).values.items()}
    ln_final = final_norm(trace)
    if ln_final:
        values |= _norm_values("ln_final", ln_final)
    unembed = _of_kind(trace.after, "linear")[-1]
    return values | {FINAL: _rows(unembed.inputs[0]), LOGITS: _rows(unembed.outputs[0])}


def has_gradient(hook: str) -> bool:
    return not hook.endswith(_NO_GRADIENT)


def hook_gradients(trace: Trace) -> Values:
    """Each of these hooks picks elements of a traced tensor. As a tangent, its gradient is picked alike."""

    def duals(tensors: list[Tensor]) -> list[Tensor]:
        return [x if x.grad is None else forward_ad.make_dual(x, x.grad) for x in tensors]

    def carry(events: list[Event]) -> list[Event]:
        return [replace(each, inputs=duals(each.inputs), outputs=duals(each.outputs)) for each in events]

    with forward_ad.dual_level():
        values = hook_values(Trace(carry(trace.before), [*map(carry, trace.blocks)], carry(trace.after), trace.logits))
        tangents = {name: forward_ad.unpack_dual(x).tangent for name, x in values.items() if has_gradient(name)}
    return {name: x for name, x in tangents.items() if x is not None}


def final_norm(trace: Trace) -> Event | None:
    return _reading(_of_kind(trace.after, "norm"), trace.blocks[-1][-1].outputs[0])


def _answer_to(norm: Event, row: Tensor) -> Tensor:
    """What the norm makes of a vector, without its bias."""
    weight = getattr(norm.module, "weight", None)
    x = row.to(norm.inputs[0].dtype).to(None if weight is None else weight.device)[None]
    with torch.no_grad():
        return (norm.module(x) - norm.module(0 * x)).float().cpu()


class BlockReading:
    """One block's hook values."""

    def __init__(self, events: list[Event]) -> None:
        self._events = events
        self._norms = _of_kind(events, "norm")
        self._pre = _rows(events[-1].inputs[0])
        self.values: Values = {"hook_resid_pre": self._pre, "hook_resid_post": _rows(events[-1].outputs[0])}
        self._has_heads = False
        self._mlp_out: Event | None = None
        self._is_post_ln = False
        # In a block of another form a reading may fail. Its hooks then have no counterpart.
        o = events[-1]
        with suppress(*_MISREADINGS):
            o = self._read_attention()
        with suppress(*_MISREADINGS):
            if self._read_only_branch(o):
                return
        for read in (self._read_mlp, self._read_stream, self._read_norms):
            with suppress(*_MISREADINGS):
                read(o)

    def _read_only_branch(self, o: Event) -> bool:
        """Whether this block has one norm and one branch."""
        joining = self._addition_to(self._pre)
        ln1 = _reading(self._norms, self._pre)
        if not (joining and ln1 and same(joining[0].outputs[0], self.values["hook_resid_post"])):
            return False
        if self._has_heads and not same(o.outputs[0], joining[1]):
            # Parallel branches, added up before they join the stream.
            return False
        # Mamba has a norm of its own.
        is_mlp = not self._has_heads and len(self._norms) == 1
        if is_mlp:
            self._read_mlp(ln1)
        self.values |= {"hook_mlp_out" if is_mlp else "hook_attn_out": joining[1], **_norm_values("ln1", ln1)}
        return True

    def _read_attention(self) -> Event:
        """Returns the output projection."""
        n_tokens, d_model = self._pre.shape
        softmax = next((each for each in _of_kind(self._events, "softmax") if each.inputs[0].dim() == 4), None)
        if softmax is None:
            # Linear attention ends with the last layer before anything is added to the stream.
            joining = self._addition_to(self._pre)
            return _of_kind(self._before(joining[0] if joining else self._events[-1]), "linear")[-1]
        before = self._before(softmax)
        after = self._after(softmax)
        o = _of_kind(after, "linear")[0]
        self._has_heads = True
        scores = softmax.inputs[0]
        if scores.shape[-1] != n_tokens:
            # A column for the attention sinks was appended.
            scores = _of_kind(before, "cat")[-1].inputs[0]
        n_heads = scores.shape[1]
        queries, keys = (_by_head(x, n_heads) for x in _of_kind(before, "product")[-1].inputs[-2:])
        mixed = _by_head(_of_kind(after, "product")[0].inputs[1], n_heads).transpose(0, 1)
        z = o.inputs[0].reshape(n_tokens, n_heads, -1)
        weight = o.module.weight.detach().cpu()
        weight = (weight.T if isinstance(o.module, torch.nn.Linear) else weight).reshape(n_heads, -1, d_model)
        self.values |= {
            "attn.hook_attn_scores": scores[0],
            "attn.hook_pattern": softmax.outputs[0][0, ..., :n_tokens],
            "attn.hook_rot_q": queries.transpose(0, 1),
            "attn.hook_z": z,
            "attn.hook_result": torch.einsum("thd,hdm->thm", z, weight),
            "attn.o.hook_out": _rows(o.outputs[0]),
        }
        # Not those of a Mamba layer beside the attention.
        linears = [each for each in _of_kind(before, "linear") if each.path.startswith(o.path.rpartition(".")[0])]
        heads = self._projections(linears, n_heads, queries.shape[-1], mixed)
        for letter, value in heads.items():
            self.values[f"attn.hook_{letter}"] = value
            self.values[f"hook_{letter}_input"] = self._pre[:, None].expand(-1, value.shape[1], -1)
        self.values["hook_attn_in"] = self._pre[:, None].expand(-1, n_heads, -1)
        if "k" in heads:
            # Grouped keys were repeated for each query head.
            self.values["attn.hook_rot_k"] = keys.permute(2, 0, 1)[:, :: n_heads // heads["k"].shape[1]]
        return o

    def _projections(self, linears: list[Event], n_heads: int, d_head: int, mixed: Tensor) -> Values:
        """`mixed` holds the values that the pattern was applied to, which shows where a fused layer keeps them."""
        if not all(same(each.inputs[0], linears[0].inputs[0]) for each in linears):
            return {}
        outputs = [_rows(each.outputs[0]).unflatten(-1, (-1, d_head)) for each in linears]
        first = outputs[0]
        if len(linears) == 1 and first.shape[1] > n_heads:
            n_kv_heads = (first.shape[1] - n_heads) // 2
            # Each key and value may follow the queries that share them.
            groups = first.unflatten(1, (n_kv_heads, -1))
            if same(groups[:, :, -1], mixed[:, :: n_heads // n_kv_heads]):
                return {"q": groups[:, :, :-2].flatten(1, 2), "k": groups[:, :, -2], "v": groups[:, :, -1]}
            return dict(zip("qkv", first.split([n_heads, n_kv_heads, n_kv_heads], dim=1), strict=True))
        heads = dict(zip("qkv", outputs, strict=False))
        if first.shape[1] == 2 * n_heads:
            heads["q"] = first[:, ::2]
        # With no layer for the values, the keys serve as values too.
        return {"v": heads["k"], **heads} if "k" in heads else heads

    def _read_mlp(self, o: Event) -> None:
        later = _of_kind(self._after(o), "linear")
        # The first router with each number of outputs.
        routers = {len(each.outputs): each for each in reversed(_of_kind(self._events, "router"))}
        if 3 in routers:
            router = routers[3]
            own = [each for each in later if each.path.startswith(f"{router.path}.")]
            # Granite's has its outputs in the other order.
            logits, weights, indices = router.outputs[:: 1 if router.outputs[0].is_floating_point() else -1]
            logits = own[0].outputs[0] if own else logits
            self.values |= {
                "mlp.hook_router_logits": logits,
                "mlp.hook_expert_weights": weights.new_zeros(logits.shape).scatter(-1, indices, weights),
                "mlp.hook_expert_indices": indices,
            }
        elif 2 in routers:
            router = routers[2]
            # Llama 4's gives a weight for every expert.
            (weights, logits) = router.outputs
            self.values |= {
                "mlp.hook_router_logits": logits,
                "mlp.hook_expert_weights": weights,
                "mlp.hook_expert_indices": logits.topk(router.module.top_k).indices,
            }
        first = [each for each in later if same(each.inputs[0], later[0].inputs[0])][:2]
        if len(first) == len(later):
            return
        # Falcon-H1 runs its gate second.
        first.sort(key=lambda each: "gate" not in each.path.rpartition(".")[2])
        out = self._mlp_out = later[len(first)]
        post = self.values["mlp.hook_post"] = _rows(out.inputs[0])
        halves = torch.cat([_rows(each.outputs[0]) for each in first], dim=-1).split(post.shape[-1], dim=-1)
        self.values |= dict(zip(("mlp.hook_pre", "mlp.hook_pre_linear"), halves, strict=False))

    def _read_stream(self, o: Event) -> None:
        first = self._addition_to(self._pre)
        if not first:
            return
        mid = _rows(first[0].outputs[0])
        if same(mid, self.values["hook_resid_post"]) and self._mlp_out:
            # The branches run side by side.
            self.values |= {
                "hook_attn_out": _rows(o.outputs[0]),
                "hook_mlp_out": _rows(self._mlp_out.outputs[0]),
            }
            return
        second = self._addition_to(mid)
        norm = _reading(self._norms, mid)
        if not second and norm:
            second = self._addition_to(norm.outputs[0])
            if second:
                self._is_post_ln = True
                mid = _rows(norm.outputs[0])
        self.values |= {"hook_attn_out": first[1], "hook_resid_mid": mid}
        if second:
            self.values["hook_mlp_out"] = second[1]
            third = self._addition_to(second[0].outputs[0])
            if third:
                self.values["hook_per_layer_out"] = third[1]

    def _read_norms(self, o: Event) -> None:
        found: dict[str, Event | None]
        if self._is_post_ln:
            found = {"ln1": self._writing("hook_resid_mid"), "ln2": self._writing("hook_resid_post")}
        else:
            ln1 = _reading(self._norms, self._pre)
            others = [each for each in self._norms if each is not ln1]
            ln2 = _reading(others, self.values.get("hook_resid_mid", self._pre))
            found = {"ln1": ln1, "ln1_post": _reading(others, o.outputs[0]), "ln2": ln2}
            found |= {"ln2_post": self._writing("hook_mlp_out"), "per_layer_out": self._writing("hook_per_layer_out")}
            if ln2:
                self.values["hook_mlp_in"] = _rows(ln2.inputs[0])
        for role, norm in found.items():
            if norm:
                self.values |= _norm_values(role, norm)

    def _writing(self, hook: str) -> Event | None:
        value = self.values.get(hook)
        return next((each for each in self._norms if value is not None and same(each.outputs[0], value)), None)

    def _addition_to(self, stream: Tensor) -> tuple[Event, Tensor] | None:
        """The sum that this value is a term of, and the other term."""
        for event in _of_kind(self._events, "add"):
            terms = event.inputs
            if len(terms) == 2 and terms[0].numel() == terms[1].numel():
                for own, other in (terms, terms[::-1]):
                    if same(own, stream):
                        return event, _rows(other)
        return None

    def _before(self, event: Event) -> list[Event]:
        return self._events[: self._events.index(event)]

    def _after(self, event: Event) -> list[Event]:
        return self._events[self._events.index(event) + 1 :]


def _embeddings(trace: Trace) -> Values:
    stream = trace.blocks[0][-1].inputs[0]
    for event in trace.before:
        if event.kind == "norm" and same(event.outputs[0], stream):
            return {EMBED: _rows(event.inputs[0])}
        if event.kind == "linear" and same(event.inputs[0], stream):
            # Gemma 4's per-layer embedding. This copy has the gradient of both readers.
            return {EMBED: _rows(event.inputs[0])}
        if event.kind == "add" and same(event.outputs[0], stream) and len(event.inputs) == 2:
            tables = _of_kind(trace.before, "embedding")
            for positions, tokens in (event.inputs, event.inputs[::-1]):
                if len(tables) > 1 and same(positions, tables[-1].outputs[0]):
                    return {EMBED: _rows(tokens), POS_EMBED: _rows(positions)}
    # This copy has the gradient of every reader, where the blocks read it again.
    looked_up = (event.outputs[0] for event in _of_kind(trace.before, "embedding"))
    return {EMBED: _rows(next((x for x in looked_up if same(x, stream)), stream))}


def _norm_values(name: str, norm: Event) -> Values:
    x = _rows(norm.inputs[0]).float()
    ones = torch.ones(x.shape[-1])
    signs = 1 - 2 * (torch.arange(len(ones)) % 2)
    gain = _answer_to(norm, signs * 2**7).norm()
    # A norm that centres makes nothing of a constant.
    if _answer_to(norm, ones).norm() < gain / 2:
        x = x - x.mean(dim=-1, keepdim=True)
    eps = getattr(norm.module, "variance_epsilon", getattr(norm.module, "eps", None))
    if eps is None:
        # It shows in how far a faint vector falls short of the gain.
        eps = float((gain / _answer_to(norm, signs * _FAINT).norm()) ** 2 - 1) * _FAINT**2
    scale = (x.square().mean(dim=-1, keepdim=True) + eps).sqrt()
    return {
        f"{name}.hook_out": _rows(norm.outputs[0]),
        f"{name}.hook_scale": scale,
        f"{name}.hook_normalized": x / scale,
    }


def _by_head(x: Tensor, n_heads: int) -> Tensor:
    """With an entry for each query head, also where all share one."""
    heads = x.reshape(-1, *x.shape[-2:])
    return heads.expand(n_heads, -1, -1) if len(heads) == 1 else heads


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _of_kind(events: Iterable[Event], kind: str) -> list[Event]:
    return [event for event in events if event.kind == kind]


def _reading(events: Iterable[Event], value: Tensor) -> Event | None:
    return next((event for event in events if same(event.inputs[0], value)), None)
