"""Loading an adapter whole or not at all. vLLM skips a tensor that has no module, and pads one that is too small."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from safetensors import safe_open
from vllm.distributed import get_world_group
from vllm.lora.layers import LogitsProcessorWithLoRA
from vllm.lora.utils import parse_fine_tuned_lora_name

from .modules import without_lora
from .peers import from_every_rank

# A module's width of input, and the widths of output that it may have.
Widths = tuple[int, set[int]]


def add_whole_adapter(runner: Any, request: Any, add: Callable[[Any], bool]) -> bool:
    problem = None
    homeless = set()
    try:
        homeless = _tensors_without_module(runner.lora_manager._adapter_manager, Path(request.lora_path))
    except Exception as error:
        problem = str(error)
    reports = from_every_rank((problem, homeless))
    problem = next((each for each, _ in reports if each), None)
    nowhere = set.intersection(*(each for _, each in reports))
    if nowhere and not problem:
        problem = (
            f"vLLM has no module here that can take {len(nowhere)} of its tensors, such as `{min(nowhere)}`. "
            "If it was trained on this model under another class, merge it instead."
        )
    if not problem:
        try:
            add(request)
            _leave_file(runner.lora_manager._adapter_manager.get_adapter(request.lora_int_id))
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        problem = next(filter(None, from_every_rank(problem)), None)
    if not problem:
        return True
    runner.lora_manager.remove_adapter(request.lora_int_id)
    # vLLM stops reading the ranks' replies at the first error, and would take the rest for answers to its next call.
    world = get_world_group()
    if world.rank_in_group == world.world_size - 1:
        raise ValueError(f"Cannot apply {request.lora_path}. {problem}")
    return False


def _leave_file(adapter: Any) -> None:
    """Matrices that vLLM has neither cast nor pinned are still mapped from the file, and would change with it."""

    def own(matrix: Any) -> Any:
        if isinstance(matrix, list):
            return list(map(own, matrix))
        return matrix if matrix is None or matrix.is_pinned() else matrix.clone()

    for layer in adapter.loras.values():
        layer.lora_a = own(layer.lora_a)
        layer.lora_b = own(layer.lora_b)


def put_in_slot(manager: Any, number: int) -> int:
    """The slot of an adapter that was added whole, which another may have taken since."""
    manager.activate_adapter(number)
    return manager.lora_index_to_id.index(number)


def unembed_without_adapters(model: Any) -> None:
    """vLLM's LoRA for the logits expects one row for each request, and dies of a prompt's log-probabilities.

    Adapters of the unembedding are refused, so it has nothing to add.
    """
    for module in model.modules():
        if isinstance(module, LogitsProcessorWithLoRA):
            module._get_logits = partial(_base_logits, module.base_layer)


def _base_logits(processor: Any, hidden: Any, head: Any, *args: Any, **kwargs: Any) -> Any:
    return processor._get_logits(hidden, without_lora(head), *args, **kwargs)


def _tensors_without_module(manager: Any, folder: Path) -> set[str]:
    mapper = getattr(manager.model, "hf_to_vllm_mapper", None)
    mapper = mapper and mapper.get_rename_mapper()
    # Text never passes through these.
    towers = tuple(f"{name}." for name in getattr(manager.model, "_tower_model_names", ()))
    widths = dict(_adaptable_modules(manager))
    homeless = set()
    with safe_open(folder / "adapter_model.safetensors", "pt") as file:
        for key in file.keys():  # noqa: SIM118
            name, is_a = parse_fine_tuned_lora_name(key, mapper)
            if name in widths:
                n_in, n_out = widths[name]
                shape = file.get_slice(key).get_shape()
                fits = shape[1] == n_in if is_a else shape[0] in n_out
                if not fits:
                    raise ValueError(f"`{key}`, of shape {shape}, was made for a model of another width.")
            elif not name.startswith(towers):
                homeless.add(key)
    return homeless


def _adaptable_modules(manager: Any) -> Iterator[tuple[str, Widths]]:
    """This rank's modules that would apply an adapter in full, each part of a fused one under its own name."""
    for name, module in manager.modules.items():
        layer = module.base_layer
        parts = manager.packed_modules.get(name, [name])
        experts = getattr(layer, "moe_config", None)
        if experts:
            d_model = experts.hidden_dim_unpadded
            d_mlp = experts.intermediate_size_per_partition_unpadded * experts.tp_size
            for part in parts if len(parts) > 1 else ():
                yield part, (d_mlp, {d_model}) if part.endswith(("down_proj", "w2")) else (d_model, {d_mlp})
        elif hasattr(layer, "input_size") and not _is_bypassed(manager.model, name, module):
            sizes = list(getattr(layer, "output_sizes", None) or [layer.output_size])
            if hasattr(layer, "total_num_kv_heads"):
                sizes[1:] = [size // layer.num_kv_head_replicas for size in sizes[1:]]
            keys_are_values = getattr(manager.model.get_submodule(name.rpartition(".")[0]), "use_k_eq_v", False)
            for number, part in enumerate(parts):
                # Where keys are values too, vLLM before 0.35 adapts only the keys.
                if keys_are_values and number > 0 and parts.count(part) == 1:
                    continue
                if len(parts) == 1:
                    yield part, (layer.input_size, {sum(sizes)})
                elif len(parts) == len(sizes):
                    yield part, (layer.input_size, {sizes[number]})
                else:
                    yield part, (layer.input_size, set(accumulate(sizes[number:])))


def _is_bypassed(model: Any, name: str, module: Any) -> bool:
    """Latent attention decodes with a copy of this weight."""
    is_absorbed = name.endswith("kv_b_proj") and not hasattr(module, "apply_mla_absorbed_kv_b_lora")
    return is_absorbed and any(type(each).__name__ == "MLAAttention" for each in model.modules())
