"""The boot check on one rank: in one step, hold what the taps show against what the model's modules compute."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from .._utils.wrapping import replaced
from ..protocol.ops import CallbackOp
from ..protocol.ranks import AuditReport
from ..protocol.sites import BLOCK_NORMS, EMBED, FINAL, LOGITS, block_site, split_site
from ..protocol.unembed import unembed
from ..vllm_compat.worker.modules import bias_of, input_width, is_quantised, without_lora
from .attention import KeyLayout, QueryLayout
from .inference.calls import factor_between
from .job_slice import JobSlice
from .layout import Block, Layout, NamedModule
from .missing_roles import missing_roles
from .projections import Projection, head_projections, neuron_projections
from .step import Step
from .taps.heads import project_heads
from .taps.norms import Norm
from .taps.registry import TapRegistry, main_output, tensor_arguments

# Between neighbouring neurons a sound overlay has about a hundredth, and a missed or swapped gate over a fifth.
_MOST_ROUGHNESS = 0.12
_FEWEST_NEURONS = 64
# A quantised layer may round its inputs to eight bits, which our heads' results do not.
_QUANTISED_SLACK = 8
_RESIDUAL = ("hook_resid_pre", "hook_resid_mid", "hook_resid_post")

# Gets copies of a module's inputs, and its output.
_Check = Callable[[list[Tensor], Tensor], None]


def difference(ours: Tensor, models: Tensor, slack: float = 1.0) -> str | None:
    """How a value of ours differs from the model's own, if it does."""
    if ours.shape != models.shape:
        return f"shapes {tuple(ours.shape)} and {tuple(models.shape)}"
    # Wide enough for any kernel's rounding: a wrong path or convention is off by far more.
    tolerance = slack * (0.01 if models.dtype == torch.float32 else 0.04)
    error = (ours.double() - models.double()).norm()
    size = models.double().norm()
    allowed = tolerance * size + torch.finfo(models.dtype).tiny * models.numel() ** 0.5
    return None if allowed.isfinite() and error <= allowed else f"relative error {error / size:.2g}"


class Audit:
    """Probes the model's modules from when it is made until `end`."""

    def __init__(self, taps: TapRegistry, layout: Layout, logit_transform: tuple[float, float | None]) -> None:
        self.report = AuditReport()
        self._taps = taps
        self._logit_transform = logit_transform
        self._probes = ExitStack()
        # What the sites of the current block have shown, and under "stream" the latest of the residual stream.
        self._shown: dict[str, Tensor] = {}
        # What one probe leaves for a later one.
        self._kept: dict[object, Tensor] = {}
        if "embed" in layout.roles:
            self._probe_embedding(layout.roles, layout.blocks[0].named)
        if "ln_final" in layout.roles:
            self._probe_norm(Norm(taps, "ln_final", layout.roles["ln_final"]), reads_stream=True)
        for block in layout.blocks:
            roles = [role for role in BLOCK_NORMS if role in block.roles]
            norms = {role: Norm(taps, block_site(block.layer, role), block.roles[role]) for role in roles}
            for role, norm in norms.items():
                self._probe_norm(norm, taps.conventions.residual != "post_ln" and not role.endswith("_post"))
            self._probe_attention(block, norms.get("ln1"))
            self._probe_neurons(block)
            if taps.conventions.residual == "parallel" and "ln1" in norms and "ln2" not in norms:
                self._probe_shared_norm(block)
            if "ln1" not in norms and "attn" in block.roles:
                self._probe_bare_attention(block)
            self.report.mismatches += missing_roles(taps, block)

    def end(self) -> AuditReport:
        self._probes.close()
        self._shown = {}
        self._kept = {}
        return self.report

    def note(self, site: str, x: Tensor) -> None:
        self.report.fired.setdefault(site, []).append(tuple(x.shape[1:]))
        role = split_site(site)[1]
        if site == EMBED:
            self._kept["shown embedding"] = x.clone()
        if role == "hook_resid_pre":
            self._shown.clear()
        if role == "hook_resid_post":
            self.report.stream_norms[site] = x.float().norm(dim=-1).tolist()
        self._shown["stream" if role in _RESIDUAL else site] = x.clone()

    def check_logits(self, step: Step, hidden: Tensor, logits: Tensor) -> None:
        """The client computes logits itself from what is captured, so check that this gives vLLM's."""
        weights = self._taps.weights
        final = self._shown[FINAL][-1:]
        self._compare(FINAL, "it is not what the model unembeds; see `ln_final`", final, hidden)
        if step.tp.rank == 0 and weights.is_readable("unembed.W_U"):
            matrix = weights.read("unembed.W_U")[0]
            bias = weights.read("unembed.b_U")[0]
            assert matrix is not None
            ours = unembed(final, matrix, bias, *self._logit_transform)
            models = logits[:, : ours.shape[1]]
            # Some models forbid a few tokens here, which Hugging Face does only as it samples.
            allowed = ~models.isneginf()
            self._compare(LOGITS, "`unembed` does not give the model's logits", ours[allowed], models[allowed])

    def _compare(self, site: str, claim: str, ours: Tensor, models: Tensor, slack: float = 1.0) -> None:
        how = difference(ours, models, slack)
        if how:
            self.report.mismatches.append((site, f"{claim}: {how}"))

    def _probe(self, module: nn.Module, site: str, check: _Check) -> None:
        """If the model has this site, check each call of the module, around all of its taps."""
        original = module.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            # Kernels may overwrite their inputs.
            inputs = [x.clone() for x in tensor_arguments(args, kwargs)]
            output = original(*args, **kwargs)
            try:
                check(inputs, main_output(output))
            except Exception as error:
                self.report.mismatches.append((site, f"{type(error).__name__}: {error}"))
            return output

        if site in self._taps.sites:
            self._probes.enter_context(replaced(module, "forward", forward))

    def _keep(self, site: str, key: object, projection: Projection) -> None:
        def keep(inputs: list[Tensor], output: Tensor) -> None:
            self._kept[key] = projection.select(output).clone()

        self._probe(projection.named.module, site, keep)

    def _probe_embedding(self, roles: dict[str, NamedModule], first_block: NamedModule) -> None:
        """`W_E` is read from `embed`, though `hook_embed` may be taken further on, after a factor."""
        embed = roles["embed"]
        d_vocab = self._taps.config.model_config.get_vocab_size()

        def note(inputs: list[Tensor], output: Tensor) -> None:
            is_first = block_site(0, "hook_resid_pre") not in self.report.fired
            if is_first and getattr(without_lora(embed.module), "num_embeddings", d_vocab) >= d_vocab:
                self._kept[EMBED] = output.clone()

        def note_projected(inputs: list[Tensor], output: Tensor) -> None:
            if EMBED in self._kept:
                self._kept[EMBED] = output.clone()

        def check(inputs: list[Tensor], output: Tensor) -> None:
            if EMBED not in self._kept:
                self.report.mismatches.append((EMBED, f"`embed` names {embed.path!r}, which does not embed the tokens"))
            elif not _is_multiple(self._kept["shown embedding"], self._kept[EMBED]):
                problem = "it is not the tokens' embedding alone; see `pos_embed`, `embed_projection` and `embed_norm`"
                self.report.mismatches.append((EMBED, problem))

        self._probe(embed.module, EMBED, note)
        if "embed_projection" in roles:
            self._probe(roles["embed_projection"].module, EMBED, note_projected)
        self._probe(first_block.module, EMBED, check)

    def _probe_norm(self, norm: Norm, reads_stream: bool) -> None:
        site = f"{norm.name}.hook_normalized"
        kind = self._taps.conventions.norm

        def check(inputs: list[Tensor], output: Tensor) -> None:
            if reads_stream:
                self._compare(
                    site, "its input is not the residual stream", norm.input_of(inputs), self._shown["stream"]
                )
            self._compare(site, f"it is not a norm of kind {kind!r}", norm.finish(self._shown[site]), output)

        for each in _first_declared(self._taps, site, f"{norm.name}.hook_scale"):
            self._probe(norm.named.module, each, check)

    def _probe_bare_attention(self, block: Block) -> None:
        """Compatibility mode folds the norm before attention into the heads, so it must know of any."""
        site = block_site(block.layer, "hook_attn_out")

        def check(inputs: list[Tensor], output: Tensor) -> None:
            if all(difference(x, self._shown["stream"]) for x in inputs):
                self.report.mismatches.append((site, "attention does not read the stream itself; name its `ln1`"))

        self._probe(block.roles["attn"].module, site, check)

    def _probe_shared_norm(self, block: Block) -> None:
        """With no `ln2`, compatibility mode folds `ln1` into a parallel block's MLP."""
        site = block_site(block.layer, "hook_mlp_out")
        reader = block.roles.get("mlp", block.roles.get("mlp_in"))

        def note(inputs: list[Tensor], output: Tensor) -> None:
            self._kept[site] = output.clone()

        def check(inputs: list[Tensor], output: Tensor) -> None:
            if not torch.equal(inputs[0], self._kept.pop(site)):
                self.report.mismatches.append((site, "the MLP does not read the output of `ln1`; name its own `ln2`"))

        if reader is not None:
            self._probe(block.roles["ln1"].module, site, note)
            self._probe(reader.module, site, check)

    def _probe_attention(self, block: Block, ln1: Norm | None) -> None:
        taps = self._taps
        core = block.attention()
        o = block.roles.get("o")
        if core is None or o is None:
            return
        q, v, scores, pattern, result = (
            block_site(block.layer, f"attn.hook_{leaf}") for leaf in ("q", "v", "attn_scores", "pattern", "result")
        )
        projections = head_projections(block, core, taps.conventions, taps.config)

        # OLMo clips its projections.
        bound = getattr(taps.config.model_config.hf_text_config, "clip_qkv", None) or torch.inf

        def check_values(inputs: list[Tensor], output: Tensor) -> None:
            # By direction, because some models normalise each head's value on the way.
            pair = self._kept.pop(v).clamp(-bound, bound), core.split_heads(inputs)[2]
            ours, models = (normalize(x.float(), dim=-1, eps=1e-30).to(x.dtype) for x in pair)
            self._compare(v, "these are not the values that attention gets; see `qkv_layout`", ours, models)

        def check_queries(inputs: list[Tensor], output: Tensor) -> None:
            # Rotation leaves position 0 alone.
            ours = self._kept.pop(q)[0]
            queries, keys = (x[0] for x in core.split_heads(inputs)[:2])
            if torch.equal(ours, keys) and not torch.equal(queries, keys):
                self.report.mismatches.append((q, "these are the keys that attention gets"))

        def check_pattern(inputs: list[Tensor], output: Tensor) -> None:
            step = taps.step
            whole = step.slices[0]
            owner = core.kv_owner(taps.config)
            _, *heads = core.split_heads([inputs[0], *step.scratch.get(owner, inputs[1:3])])
            keys = KeyLayout.of(whole)
            _, values = keys.by_column(block.layer, *heads)
            own_pattern = step.tp.own(self._shown[pattern], core.n_heads)
            z = QueryLayout.of(whole, keys).mix(own_pattern, values)
            kernels = output.view(step.n_tokens, core.n_heads, -1)
            self._compare(pattern, "it does not give the attention kernel's output", z, kernels, slack=3)

        def check_result(inputs: list[Tensor], output: Tensor) -> None:
            bias = bias_of(o.module)
            summed = self._shown[result].float().sum(dim=1) + (0 if bias is None else bias)
            slack = _QUANTISED_SLACK if is_quantised(o.module) else 1
            self._compare(result, "the heads do not sum to its output", summed, output, slack)

        if "v" in projections:
            for site, letter, check in ((v, "v", check_values), (q, "q", check_queries)):
                self._keep(site, site, projections[letter])
                self._probe(core.module, site, check)
        for site in _first_declared(taps, pattern, scores):
            self._probe(core.module, site, check_pattern)
        self._probe(o.module, result, check_result)
        if ln1 is not None:
            for letter, projection in projections.items():
                self._probe_head_input(block.layer, letter, projection, ln1)

    def _probe_head_input(self, layer: int, letter: str, projection: Projection, ln1: Norm) -> None:
        site = block_site(layer, f"hook_{letter}_input")
        path = projection.named.path

        def check(inputs: list[Tensor], output: Tensor) -> None:
            if site not in self._shown:
                self.report.mismatches.append((site, f"it runs after {path!r}, which should read it"))
                return
            claim = f"{path!r} does not project the normalised stream"
            if is_quantised(projection.named.module):
                # Its weights are held against its kernel when they are first read.
                self._compare(site, claim, ln1(self._shown[site][:, 0]), inputs[0])
                return
            heads = projection.select(output)
            ours = project_heads(projection, ln1(self._taps.step.tp.own(self._shown[site], heads.shape[1])))
            self._compare(site, claim, ours, heads)

        for each in _first_declared(self._taps, site, block_site(layer, "hook_attn_in")):
            self._probe(projection.named.module, each, check)

    def _probe_neurons(self, block: Block) -> None:
        """Whatever the activation, a token's `post / pre_linear` must change smoothly with its `pre`."""
        site = block_site(block.layer, "mlp.hook_pre")
        out = block.roles.get("mlp_out")
        if out is None:
            return

        def check(inputs: list[Tensor], output: Tensor) -> None:
            pre = self._kept.pop((site, 0)).double()
            post = inputs[0].double()
            linear = self._kept.pop((site, 1), torch.ones_like(pre)).double()
            if not (pre.shape == linear.shape == post.shape and pre.shape[1] >= _FEWEST_NEURONS):
                return
            order = pre.argsort(dim=1)
            post = post.gather(1, order)
            linear = linear.gather(1, order)
            a = post[:, 1:] * linear[:, :-1]
            b = post[:, :-1] * linear[:, 1:]
            if ((a - b).abs() / (a.abs() + b.abs())).nan_to_num().median() > _MOST_ROUGHNESS:
                problem = "the neurons are no activation of it; see `mlp_gate` and `mlp_in`"
                self.report.mismatches.append((site, problem))

        for number, projection in enumerate(neuron_projections(block, input_width(out.module)).values()):
            self._keep(site, (site, number), projection)
        self._probe(out.module, site, check)


def _is_multiple(x: Tensor, base: Tensor) -> bool:
    """Whether one factor explains every token and every dimension, to within rounding."""
    if x.shape != base.shape:
        return False
    rounding = max(2 * torch.finfo(x.dtype).eps, 1e-5)
    x = x.double()
    base = base.double()
    factor = factor_between(x, base)
    # Values that are not finite are reported elsewhere.
    return not (x - factor * base).norm() > rounding * x.norm()


def _first_declared(taps: TapRegistry, *sites: str) -> list[str]:
    """One tap serves these sites, and runs if an overlay has left any of them."""
    return [site for site in sites if site in taps.sites][:1]


class AuditStep(Step):
    """Shows an `Audit` every site, and asks the user nothing."""

    def __init__(self, audit: Audit, *args: Any) -> None:
        super().__init__(*args)
        self._audit = audit

    def visit(self, site: str, x: Tensor, only: JobSlice | None = None) -> Tensor:
        self._audit.note(site, x)
        return super().visit(site, x, only)

    def visit_shard(self, site: str, x: Tensor, total: int, only: JobSlice | None = None) -> Tensor:
        return self.tp.visit(x, total, partial(self.visit, site, only=only))

    def call_back(self, job_slice: JobSlice, callback: CallbackOp, rows: Tensor) -> None:
        return None

    def fail(self, sites: frozenset[str], problem: str) -> None:
        self._audit.report.mismatches.append((min(sites), problem))

    def logits_made(self, hidden: Tensor, logits: Tensor) -> None:
        self.guarded(frozenset([LOGITS]), self._audit.check_logits, hidden, logits)
