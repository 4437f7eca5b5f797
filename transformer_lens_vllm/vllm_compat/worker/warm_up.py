"""A shorter first boot: the sampler's rarer kernels are compiled when a request needs them."""

from contextlib import AbstractContextManager

from vllm import SamplingParams

from ..._utils.wrapping import replaced


def plain_sampler_warm_up() -> AbstractContextManager[None]:
    """Runner V2 warms up every feature of its sampler, whose kernels take most of a first boot to compile."""
    return replaced(SamplingParams, "for_sampler_warmup", staticmethod(lambda: SamplingParams(temperature=0.9)))


def top_k_compiled_at_first_use() -> AbstractContextManager[None]:  # vllm>=0.35
    """As it loads a model, runner V2 plans to compile the kernels of `top_k` and `top_p`, which take up to a minute."""
    from vllm.v1.sample.ops import topk_topp_sampler

    return replaced(topk_topp_sampler, "register_top_k_top_p_warmups", lambda: None)
