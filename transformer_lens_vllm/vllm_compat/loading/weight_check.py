"""The check that a checkpoint fills the model and fits it, by watching the copies that loading makes.

vLLM's own check passes any linear layer, and its loaders cut a tensor that is too large down to size.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from ..worker.modules import is_quantised
from ..worker.peers import from_every_rank

Weights = Iterable[tuple[str, torch.Tensor]]
# The size in bytes of each part of a tensor that was touched, by its offset.
Parts = dict[int, int]

_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")
_UNEMBEDDINGS = ("lm_head.weight", "embed_out.weight")
_MATRICES = ("weight", "weight_packed", "qweight")
# A quantised checkpoint may leave these to their defaults.
_OPTIONAL = re.compile(r"input_|\.(q|k|v|prob)_(scale|zero_point)|g_idx")
# These methods give a layer an `input_scale` only where the checkpoint must fill it.
_READ_INPUT_SCALES = ("fp8", "compressed-tensors")
_FULL_WIDTH = (torch.float16, torch.bfloat16, torch.float32)
_EXPERT = re.compile(r"(?<=experts\.)\d+(?=\.)")
_SHOWN = 6


class CheckpointError(ValueError):
    """Every rank raises it, with the same words."""


def load_checked(config: VllmConfig, model: nn.Module, load: Callable[[Weights], Any], weights: Weights) -> Any:
    """In place of the model's `load_weights`."""
    copies = _Copies(model)
    loaded = None
    try:
        with copies:
            loaded = load(copies.follow(weights))
            if config.model_config.word_embeddings_untied_by_checkpoint:
                _tie_to_the_one_present(model, copies)
        absent = _unfilled(model, copies, loaded or set()) or _absent_from_all_layers(config, model, copies)
        problem = _lacking(absent) or _dropped_unembedding(model, copies)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        culprit = f"vLLM could not take `{copies.name}`, of shape {copies.shapes[copies.name]}. "
        # vLLM checks shapes with bare assertions.
        cause = str(error).partition(" The available parameters")[0] or "The config may call for another shape."
        problem = culprit * bool(copies.name) + cause
    reports = from_every_rank((problem, copies.read))
    problem = next((each for each, _ in reports if each), None) or _cut_short([read for _, read in reports], copies)
    if problem:
        raise CheckpointError(f"Cannot load {config.model_config.model}. {problem}")
    return loaded


def _memory(tensor: torch.Tensor) -> int:
    """Unlike an address, this tells meta tensors apart, into which quantisation on the fly loads first."""
    return tensor.untyped_storage()._cdata


def _note(parts: Parts, tensor: torch.Tensor) -> None:
    offset = int(tensor.storage_offset()) * tensor.element_size()
    parts[offset] = max(parts.get(offset, 0), tensor.nbytes)


class _Copies(TorchDispatchMode):
    """What is written to each parameter, and what is read of each tensor of the checkpoint."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        # Held, so that no other memory takes their identity.
        self._storages = [each.untyped_storage() for each in model.parameters()]
        self.written: dict[int, Parts] = {storage._cdata: {} for storage in self._storages}
        self.writers: dict[int, set[str]] = defaultdict(set)
        self.read: dict[str, Parts] = defaultdict(dict)
        self.shapes: dict[str, list[int]] = defaultdict(list)
        self.sizes: dict[str, int] = {}
        self.unembeddings: dict[str, torch.Tensor] = {}
        self.name = ""
        self._source = 0

    def follow(self, weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            self.name, self._source = name, _memory(tensor)
            self.shapes[name] = list(tensor.shape)
            self.sizes[name] = tensor.nbytes
            if name.endswith(_UNEMBEDDINGS):
                self.unembeddings[name] = tensor
            yield name, tensor
            self.name = ""
            self._source = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.is_view:
            return result
        for position, tensor in enumerate(args):
            if isinstance(tensor, torch.Tensor):
                memory = _memory(tensor)
                if memory == self._source:
                    _note(self.read[self.name], tensor)
                elif position == 0 and memory in self.written and func._schema.is_mutable:
                    _note(self.written[memory], tensor)
                    self.writers[memory].add(self.name)
        return result


def _vocabulary_layers(model: nn.Module) -> list[Any]:
    return [each for each in model.modules() if isinstance(each, VocabParallelEmbedding) and not is_quantised(each)]


def _tie_to_the_one_present(model: nn.Module, copies: _Copies) -> None:
    """vLLM unties the two on seeing an `lm_head` in any file, though the files that count may hold only one."""
    layers = _vocabulary_layers(model)
    head = next((each.weight for each in layers if isinstance(each, ParallelLMHead)), None)
    embedding = next((each.weight for each in layers if not isinstance(each, ParallelLMHead)), None)
    if head is not None and embedding is not None:
        for target, source in ((head, embedding), (embedding, head)):
            if copies.written.get(_memory(source)) and not copies.written.get(_memory(target)):
                target.data.copy_(source.data)


def _dropped_unembedding(model: nn.Module, copies: _Copies) -> str | None:
    """Hugging Face uses a checkpoint's own unembedding even where the config says that it is tied."""
    for name, tensor in copies.unembeddings.items() if get_pp_group().is_last_rank else ():
        alike = [
            each for each in _vocabulary_layers(model) if tensor.shape == (each.org_vocab_size, each.embedding_dim)
        ]
        if alike and name not in copies.read and not any(_holds(layer, tensor) for layer in alike):
            return (
                f"Its config ties `{name}` to the embedding, and they differ. "
                "Pass hf_overrides={'tie_word_embeddings': False}."
            )
    return None


def _holds(layer: Any, whole: torch.Tensor) -> bool:
    own = whole[layer.shard_indices.org_vocab_start_index : layer.shard_indices.org_vocab_end_index]
    chunks = zip(layer.weight[: len(own)].split(4096), own.split(4096), strict=True)
    return all(torch.equal(ours, theirs.to(ours)) for ours, theirs in chunks)


def _checked_parameters(model: nn.Module, copies: _Copies) -> dict[str, nn.Parameter]:
    towers = tuple(f"{name}." for name in getattr(model, "_tower_model_names", ()))
    # A parameter with other memory than at the start was made anew from what had been loaded.
    return {
        name: each
        for name, each in model.named_parameters()
        if _memory(each) in copies.written and not name.startswith(towers)
    }


def _unfilled(model: nn.Module, copies: _Copies, loaded: set[str]) -> list[str]:
    parameters = _checked_parameters(model, copies)
    filled = {name: sum(copies.written[_memory(each)].values()) for name, each in parameters.items()}
    in_all_layers: dict[str, list[str]] = defaultdict(list)
    for name in parameters:
        in_all_layers[_LAYER.sub("", name, count=1)].append(name)
    absent: list[str] = []
    for name, parameter in parameters.items():
        if filled[name] >= parameter.nbytes or (not filled[name] and name in loaded):
            continue
        path, _, kind = name.rpartition(".")
        module = model.get_submodule(path)
        fused = path.rpartition(".")[2]
        parts = getattr(model, "packed_modules_mapping", {}).get(fused, [fused]) if fused != "experts" else [fused]
        twins = [
            twin
            for twin in in_all_layers[_LAYER.sub("", name, count=1)]
            if (parameters[twin].shape, parameters[twin].dtype) == (parameter.shape, parameter.dtype)
        ]
        if _may_have_gaps(module, parameter.is_meta and kind.endswith("weight")):
            lacks_part = kind.endswith(_MATRICES) and len(copies.written[_memory(parameter)]) < len(parts)
            if _OPTIONAL.search(name) or not (lacks_part or any(filled[twin] > filled[name] for twin in twins)):
                continue
        # The checkpoint's own names are those that filled the same parameter in other layers.
        match = _LAYER.search(name)
        layer = match[0] if match else ""
        elsewhere = set().union(*(copies.writers[_memory(parameters[twin])] for twin in twins))
        usual = {_LAYER.sub(layer, each, count=1) for each in elsewhere if each}
        writers = " ".join(copies.writers[_memory(parameter)])
        unseen = [name.replace(fused, part) for part in parts if part not in writers]
        absent += sorted(usual.difference(copies.sizes)) or unseen or [f"a part of {name}"]
    return absent


def _absent_from_all_layers(config: VllmConfig, model: nn.Module, copies: _Copies) -> list[str]:
    """Layers with gaps may all have the same one. So hold each matrix against its scales, and count experts."""
    parameters = _checked_parameters(model, copies)
    absent = []
    method = (getattr(config.model_config.hf_config, "quantization_config", None) or {}).get("quant_method")
    for name, matrix in parameters.items():
        sources = sorted(filter(None, copies.writers[_memory(matrix)]))
        if not (name.endswith(_MATRICES) and sources):
            continue
        path, _, kind = name.rpartition(".")
        module = model.get_submodule(path)
        is_experts = hasattr(module, "moe_config")
        if is_experts:
            absent += _absent_experts(sources, len(matrix))
        # Quantisation on the fly makes its own scales, and loads its matrices at full width.
        if not is_quantised(module) or matrix.dtype in _FULL_WIDTH:
            continue
        prefix = kind.partition("_")[0] + "_" if is_experts else ""
        for own_kind, parameter in module.named_parameters(recurse=False):
            is_own = own_kind.startswith(prefix) and f"{path}.{own_kind}" in parameters
            if is_own and _goes_with_each_matrix(own_kind, is_experts, method):
                absent += _without_partner(sources, copies.writers[_memory(parameter)], own_kind.removeprefix(prefix))
    return absent


def _goes_with_each_matrix(kind: str, is_experts: bool, method: str | None) -> bool:
    if "input_" in kind:
        return kind.endswith("input_scale") and method in _READ_INPUT_SCALES
    if "scale" in kind:
        return True
    # Kernels for experts, and some other methods, keep zero points and biases that a checkpoint has no need of.
    is_read = kind in ("qzeros", "bias") or (kind == "weight_zero_point" and method == "compressed-tensors")
    return is_read and not is_experts


def _without_partner(matrices: list[str], partners: set[str], kind: str) -> list[str]:
    if len(partners) >= len(matrices):
        return []
    served = {each.rpartition(".")[0] for each in partners}
    modules = [each.rpartition(".")[0] for each in matrices]
    return [f"{module}.{kind}" for module in modules if module not in served]


def _absent_experts(sources: list[str], n_experts: int) -> list[str]:
    """Where the checkpoint has a tensor for each expert, this rank's experts all need the same ones."""
    if not all(map(_EXPERT.search, sources)):
        return []
    numbers = {_EXPERT.findall(each)[0] for each in sources}
    patterns = sorted({_EXPERT.sub("{}", each) for each in sources})
    expected = {pattern.format(number) for pattern in patterns for number in numbers}
    absent = sorted(expected.difference(sources))
    if len(numbers) < n_experts:
        absent.append(patterns[0].format("N") + " of some expert N")
    return absent


def _lacking(absent: list[str]) -> str | None:
    if not absent:
        return None
    rest = f" and {len(absent) - _SHOWN} more" * (len(absent) > _SHOWN)
    return f"It lacks weights that its config calls for: {', '.join(absent[:_SHOWN])}{rest}."


def _may_have_gaps(module: nn.Module, is_yet_to_be_quantised: bool) -> bool:
    """Kernels for experts and for quantised weights may want padding, and such layers are held against each other."""
    experts = getattr(module, "moe_config", None)
    is_padded = experts is not None and (experts.hidden_dim, experts.intermediate_size_per_partition) != (
        experts.hidden_dim_unpadded,
        experts.intermediate_size_per_partition_unpadded,
    )
    return is_padded or (is_quantised(module) and not is_yet_to_be_quantised)


def _cut_short(reads: list[dict[str, Parts]], copies: _Copies) -> str | None:
    for name, size in copies.sizes.items():
        parts = {offset: n_bytes for read in reads for offset, n_bytes in read.get(name, {}).items()}
        if name.endswith((*_MATRICES, "bias")) and 0 < sum(parts.values()) < size:
            return f"`{name}`, of shape {copies.shapes[name]}, is larger than its config says."
    return None
