"""An overlay for the model that this rank loaded. Under tensor parallelism, all ranks must work it out together."""

from collections.abc import Iterable
from functools import partial
from statistics import median, mode
from typing import Any

import torch
from torch import Tensor, nn

from ..._utils.wrapping import ieee_float32
from ...protocol.overlay import BLOCK_ROLES, INFERRED, SCHEMA_VERSION, Conventions, Overlay
from ...protocol.sites import BLOCK_NORMS
from ...vllm_compat.names import VllmConfig, get_pp_group, set_forward_context
from ...vllm_compat.worker.attention import is_attention_core
from ...vllm_compat.worker.module_kinds import (
    is_embedding,
    is_experts,
    is_linear,
    is_norm,
    is_recurrent,
    unembedding_of,
)
from ...vllm_compat.worker.modules import matrix_of, norm_epsilon, norm_kind, stream_arguments
from .block_roles import BlockRoles
from .calls import Call, factor_between, is_close, record_calls
from .streams import StructureError, block_calls, require_one_stream

# No model has this many experts or heads, so shapes cannot be mistaken.
_N_TOKENS = 13
# The noise in a factor that half precision measures.
_FACTOR_TOLERANCE = 0.02


def infer_overlay(model: nn.Module, config: VllmConfig, device: torch.device) -> Overlay:
    root = _traced(model, config, device, seed=0)
    stack_path, stack = _block_list(root, config.model_config.get_total_num_hidden_layers())
    calls = block_calls(root, stack)
    again = block_calls(_traced(model, config, device, seed=1), stack)
    d_model = config.model_config.get_hidden_size()
    require_one_stream(calls, again, _stream_inputs, _N_TOKENS, d_model)
    n_halves = 1 if _ignores_residual(calls[-1]) else 2
    entries = [_summed(_stream_inputs(call)[:n_halves]) for call in calls]
    exits = [_summed(_stream_outputs(call)[:n_halves]) for call in calls]
    blocks = [BlockRoles(*each, n_halves, config) for each in zip(calls, entries, exits, strict=True)]

    outside = _ModelRoles(root, calls, config)
    if get_pp_group().is_first_rank:
        outside.find_embeddings(entries[0])
    if get_pp_group().is_last_rank:
        outside.find_unembedding(exits[-1], n_halves)

    absent = {group: reason for block in blocks for group, reason in block.absent.items()}
    conventions = {key: value for block in blocks for key, value in block.conventions.items()}
    conventions |= outside.conventions | {"idle_residual": n_halves == 1}
    conventions["rereads_embedding"] = any(is_close(x, entries[0]) for x in _side_inputs(calls[-1]))
    if any("Rotary" in type(call.module).__name__ for call in root.descendants()):
        conventions["rotary"] = True
    norms = [block.roles[role].module for block in blocks for role in BLOCK_NORMS if role in block.roles]
    kinds = list(filter(None, map(norm_kind, [*norms, *outside.norms])))
    conventions["norm"] = mode(kinds or ["layer"])
    if all(block.has_one_branch for block in blocks):
        conventions |= {"residual": "parallel", "one_branch": True}
    elif any(block.has_one_branch for block in blocks):
        absent |= dict.fromkeys(("attn_out", "mid", "mlp_out"), "some blocks have one branch, and others two")
    factor = median([factor for block in blocks for factor in block.factors] or [1.0])
    key = _setting_with(factor, config)
    if key is None:
        absent |= dict.fromkeys(
            ("attn_out", "mlp_out"), f"no key of the config gives the branches' factor {factor:.3g}"
        )
    return Overlay(
        schema=SCHEMA_VERSION,
        name=INFERRED,
        model_types=[config.model_config.hf_text_config.model_type],
        model={"blocks": [stack_path], **outside.paths},
        block=_block_paths(calls, blocks, conventions.get("one_branch", False)),
        conventions=Conventions(**conventions, branch_scale=key or ""),
        absent=absent,
    )


class _ModelRoles:
    """The modules before and after the blocks."""

    def __init__(self, root: Call, blocks: list[Call], config: VllmConfig) -> None:
        self.paths: dict[str, list[str]] = {}
        self.conventions: dict[str, Any] = {}
        self.norms: list[nn.Module] = []
        self._model = root.module
        self._config = config
        members = {call.module for call in blocks}
        calls = root.find(lambda module: module in members or _is_leaf(module))
        self._before = calls[: calls.index(blocks[0])]
        self._after = calls[calls.index(blocks[-1]) + 1 :]

    def find_embeddings(self, stream: Tensor) -> None:
        tables = [call for call in self._before if is_embedding(call.module)]
        if not tables:
            raise StructureError("This model does not begin by looking its tokens up in an embedding.")
        embed, *others = tables
        self.paths["embed"] = [embed.path]
        if embed.outputs[0].numel() != stream.numel():
            embed = next((call for call in self._before if is_linear(call.module)), embed)
            self.paths["embed_projection"] = [embed.path]
        embedded = embed.outputs[0].float()
        if embedded.numel() != stream.numel():
            return
        if is_close(factor_between(stream, embedded) * embedded, stream):
            self.conventions["hidden_embed_scale"] = self._has_hidden_scale(embed, stream)
            return
        for call in others:
            positions = call.outputs[0]
            if positions.numel() == stream.numel() and is_close(_summed([embedded, positions]), stream):
                self.paths["pos_embed"] = [call.path]
                return
        self.conventions["embed_norm"] = True

    def _has_hidden_scale(self, embed: Call, stream: Tensor) -> bool:
        settings = self._config.model_config.hf_text_config
        rows = embed.outputs[0]
        if is_embedding(embed.module) and self._config.parallel_config.tensor_parallel_size == 1:
            # The module may apply the factor itself.
            rows = matrix_of(embed.module).T[_token_ids(self._config, stream.device)]
        known = getattr(settings, "embedding_multiplier", 1)
        if settings.model_type.startswith("gemma"):
            known = settings.hidden_size**0.5
        return abs(factor_between(stream, rows) / known - 1) > _FACTOR_TOLERANCE

    def find_unembedding(self, stream: Tensor, n_halves: int) -> None:
        for call in self._after:
            is_wide = call.inputs and all(x.numel() == stream.numel() for x in call.inputs)
            if is_norm(call.module) and is_wide and is_close(_summed(call.inputs[:n_halves]), stream):
                self.paths["ln_final"] = [call.path]
                self.norms.append(call.module)
            elif is_linear(call.module):
                self.paths["unembed_projection"] = [call.path]
        final = self._after[-1].outputs[0] if self._after else stream
        with torch.inference_mode():
            head = unembedding_of(self._model, final.flatten(0, -2)[:1].to(self._config.model_config.dtype))
        paths = [path for path, module in self._model.named_modules(remove_duplicate=False) if module is head]
        if not paths:
            raise StructureError("This model's logits do not come from one unembedding.")
        self.paths["unembed"] = paths[-1:]


def _token_ids(config: VllmConfig, device: torch.device) -> Tensor:
    return torch.arange(_N_TOKENS, device=device) + config.model_config.get_vocab_size() // 3


def _traced(model: Any, config: VllmConfig, device: torch.device, seed: int) -> Call:
    """With no KV cache, as in vLLM's own pass that measures memory."""
    settings = config.model_config
    is_first = get_pp_group().is_first_rank
    positions = torch.arange(_N_TOKENS, device=device)
    given = None
    if not is_first:
        given = model.make_empty_intermediate_tensors(_N_TOKENS, settings.dtype, device)
        generator = torch.Generator().manual_seed(_N_TOKENS)
        for x in given.tensors.values():
            x.copy_(torch.randn(x.shape, generator=generator))
    run = partial(
        model,
        input_ids=_token_ids(config, device) if is_first else None,
        positions=positions.repeat(3, 1) if settings.uses_mrope else positions,
        intermediate_tensors=given,
        inputs_embeds=None,
    )
    in_lists = {inner for each in model.modules() if isinstance(each, nn.ModuleList) for inner in each.modules()}

    def is_scrambled(module: nn.Module) -> bool:
        kinds = (is_linear, is_attention_core, is_recurrent, is_experts)
        return module in in_lists and any(is_kind(module) for is_kind in kinds)

    with set_forward_context(None, config, num_tokens=_N_TOKENS), ieee_float32():
        return record_calls(model, run, is_scrambled, seed)


def _block_list(root: Call, n_layers: int) -> tuple[str, nn.ModuleList]:
    called = {call.module for call in root.descendants()}
    for path, module in root.module.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == n_layers and not called.isdisjoint(module):
            return path, module
    raise StructureError(f"vLLM's {type(root.module).__name__} does not run one list of {n_layers} blocks.")


def _stream_inputs(block: Call) -> list[Tensor]:
    places = filter(None, stream_arguments(block.module))
    given = (block.arguments.get(place, block.arguments.get(name)) for name, place in places)
    return [x for x in given if x is not None]


def _side_inputs(block: Call) -> list[Tensor]:
    stream = _stream_inputs(block)
    return [x for x in block.inputs if not any(x is part for part in stream)]


def _stream_outputs(block: Call) -> list[Tensor]:
    has_residual = stream_arguments(block.module)[1] is not None
    return block.outputs[: 1 + has_residual]


def _ignores_residual(block: Call) -> bool:
    """Where the stream is `hidden + residual`, the `hidden` that a block returns has none of the one that it got."""
    if stream_arguments(block.module)[1] is None:
        return False
    hidden = _stream_inputs(block)[0]
    return factor_between(block.outputs[0], hidden) * hidden.float().norm() > 0.25 * block.outputs[0].float().norm()


def _summed(halves: Iterable[Tensor]) -> Tensor:
    return torch.stack([x.float().flatten(0, -2) for x in halves]).sum(dim=0)


def _is_leaf(module: nn.Module) -> bool:
    return is_embedding(module) or is_linear(module) or (is_norm(module) and norm_epsilon(module) is not None)


def _setting_with(factor: float, config: VllmConfig) -> str | None:
    """The key of the config that has this value, or "" for 1."""
    settings = config.model_config.hf_text_config.to_dict()
    numbers = {key: value for key, value in settings.items() if isinstance(value, float) and value != 1} | {"": 1.0}
    key = min(numbers, key=lambda key: (abs(numbers[key] - factor), "residual" not in key))
    return key if abs(numbers[key] / factor - 1) < _FACTOR_TOLERANCE else None


def _block_paths(calls: list[Call], blocks: list[BlockRoles], has_one_branch: bool) -> dict[str, list[str]]:
    layers = []
    for call, block in zip(calls, blocks, strict=True):
        # A module that blocks share has the first one's path.
        inside = {module: path for path, module in call.module.named_modules()}
        paths = {role: inside[own.module] for role, own in block.roles.items() if own.module in inside}
        branch = paths.get("attn", paths.get("mlp"))
        if has_one_branch and branch:
            paths |= {"attn": branch, "mlp": branch}
        layers.append(paths)
    roles = {}
    for role in BLOCK_ROLES:
        # The empty path, for layers that lack the role, must come last.
        found = sorted({layer.get(role, "") for layer in layers}, reverse=True)
        if any(found):
            roles[role] = found
    return roles
