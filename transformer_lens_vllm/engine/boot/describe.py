"""The ranks' reports and vLLM's config, put together as a `ModelInfo`."""

import torch
from transformers import MistralConfig, PretrainedConfig

from ..._utils.tensors import dtype_name
from ...protocol.hook_groups import GRADIENTS, why_withheld
from ...protocol.model_info import DirectSupport, Limits, ModelInfo, Provenance, RankInfo, WeightInfo
from ...protocol.overlay import OverlayError
from ...protocol.ranks import RankReport, WeightShard
from ...protocol.sites import all_sites, split_site
from ...vllm_compat.engine.core import Core
from ...vllm_compat.names import ModelConfig, VllmConfig, envs
from ..scheduling.lanes import Lanes
from ..scheduling.sharing import Budget
from .options import device_type


def describe_model(name: str, config: VllmConfig, reports: list[RankReport], step_tokens: int) -> ModelInfo:
    if any(report.overlay.conventions != reports[0].overlay.conventions for report in reports):
        raise OverlayError("The pipeline's stages worked out different overlays. Boot with `tensor_parallel_size`.")
    model = config.model_config
    n_layers = config.model_config.get_total_num_hidden_layers()
    sites = {site: info for report in reports for site, info in report.sites.items()}
    ranks_of_weight: dict[str, list[int]] = {}
    for report in reports:
        for weight in report.weights:
            ranks_of_weight.setdefault(weight, []).append(report.rank)
    shards = {name: shard for report in reports for name, shard in report.shards.items()}
    device = reports[0].device
    if config.parallel_config.distributed_executor_backend == "ray":
        # The first rank may be on another machine.
        device = "cuda:0" if device_type() == "cuda" and torch.cuda.is_available() else "cpu"
    info = ModelInfo(
        name=name,
        architecture=model.architecture,
        dtype=dtype_name(model.dtype),
        device=device,
        n_layers=n_layers,
        d_model=model.get_hidden_size(),
        d_vocab=model.get_vocab_size(),
        overlay=reports[0].overlay,
        sites={site: sites[site] for site in all_sites(n_layers) if site in sites},
        absent={site: why for report in reports for site, why in report.absent.items() if site not in sites},
        norm_eps={norm: eps for report in reports for norm, eps in report.norm_eps.items()},
        ranks_of_weight=ranks_of_weight,
        weights={name: _whole(shards[name]) for name in sorted(shards, key=lambda name: _depth(name, n_layers))},
        tied_embeddings=reports[-1].tied_embeddings,
        branch_scale=reports[0].branch_scale,
        logit_scale=reports[-1].logit_scale,
        logit_cap=reports[-1].logit_cap,
        eos_tokens=_eos_tokens(model),
        limits=Limits(
            model.max_model_len - 1,
            step_tokens,
            config.scheduler_config.max_num_seqs,
            envs.VLLM_MAX_N_SEQUENCES,
            drafts=config.num_speculative_tokens,
        ),
        provenance=_provenance(config),
        # The boot check passes only if each site fires on every rank that reports it.
        ranks=[RankInfo(report.pp_rank, report.tp_rank, frozenset(report.sites)) for report in reports],
    )
    withhold(info, {key: why for report in reports for key, why in report.overlay.absent.items()})
    return info


def withhold(info: ModelInfo, reasons: dict[str, str]) -> None:
    """Take these groups' hooks and weights away."""
    info.overlay.absent.update(reasons | info.overlay.absent)
    for site in list(info.sites):
        reason = why_withheld(site, reasons)
        if reason:
            del info.sites[site]
            info.absent[site] = reason
    for weight in list(info.ranks_of_weight):
        if why_withheld(weight, reasons):
            del info.ranks_of_weight[weight]
            info.weights.pop(weight, None)
            info.norm_eps.pop(weight.rpartition(".")[0], None)


def describe_lanes(config: VllmConfig, reports: list[RankReport], info: ModelInfo, core: Core) -> Lanes:
    supports = [report.direct for report in reports]
    support = DirectSupport(
        next((each.why_not for each in supports if each.why_not), None),
        next((each.why_no_gradients for each in supports if each.why_no_gradients), info.overlay.absent.get(GRADIENTS)),
        any(each.is_slower for each in supports),
        shares_layers=all(each.shares_layers for each in supports),
        shares_positions=all(each.shares_positions for each in supports),
        key_bytes=max(each.key_bytes for each in supports),
        forms_scores=any(each.forms_scores for each in supports),
    )
    return Lanes(
        support,
        info.limits,
        graph_tokens=min(report.prompt_graph_tokens for report in reports),
        block_size=min(core.block_sizes()) if config.cache_config.enable_prefix_caching else None,
        is_pipeline=config.parallel_config.pipeline_parallel_size > 1,
        budget=Budget.of(info, support),
    )


def hugging_face_config(model: ModelConfig) -> PretrainedConfig:
    """vLLM gives a checkpoint in Mistral's own format a config of no class."""
    if model.architecture != "MistralForCausalLM" or model.hf_config.model_type != "transformer":
        return model.hf_config
    return MistralConfig.from_dict({"sliding_window": None} | model.hf_config.to_dict() | {"model_type": "mistral"})


def _depth(weight: str, n_layers: int) -> int:
    if weight.startswith(("embed", "pos_embed")):
        return -1
    layer, _ = split_site(weight)
    return n_layers if layer is None else layer


def _whole(shard: WeightShard) -> WeightInfo:
    shape = list(shard.shape)
    shape[shard.axis] = shard.total or shape[shard.axis]
    return WeightInfo(tuple(shape), shard.writable)


def _eos_tokens(model: ModelConfig) -> list[int]:
    named = [getattr(config, "eos_token_id", None) for config in (model.hf_config, model.hf_text_config)]
    named.append(model.try_get_generation_config().get("eos_token_id"))
    return [token for each in named if each is not None for token in torch.as_tensor(each).flatten().tolist()]


def _provenance(config: VllmConfig) -> Provenance:
    model = config.model_config
    options = {
        "quantization": model.quantization,
        "kv_cache_dtype": config.cache_config.cache_dtype,
        "hf_overrides": getattr(model.hf_overrides, "__qualname__", model.hf_overrides),
        "random_weights": config.load_config.load_format == "dummy",
    }
    return Provenance(
        # The Hub's own subclass of str is not plain data.
        revision=model.revision and str(model.revision),
        options={key: str(value) for key, value in options.items() if value and value != "auto"},
        has_own_config=bool(callable(model.hf_overrides) or model.hf_config_path),
        # vLLM names an engine by the time at which it was configured.
        booted_ns=int(config.instance_id),
    )
