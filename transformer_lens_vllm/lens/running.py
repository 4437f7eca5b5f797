"""The bridge's methods that run the model. Each builds a call, which then blocks or is awaited."""

from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec

from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.utilities import lm_cross_entropy_loss

from ..edits import Edit, PerPrompt
from .call import Call, Device, Lens, Lora
from .forward import CacheOptions, Forward
from .generation import Generation, GenerationOutputs, StreamedToken
from .hooks import HookFunction, HookList, Hooks, refuse_backward
from .names import NamesFilter
from .parameters import Parameters
from .replies import LogitsProcessors
from .sampling import Sampling, SamplingArguments
from .text import Prompts

_P = ParamSpec("_P")
# TransformerLens' arguments that we cannot honour, each with what to do in its place.
_UNSUPPORTED = {
    "start_at_layer": "put an `edits.Set` on that layer's hook_resid_pre",
    "labels": "pass the logits to `bridge.loss_fn`",
    "past_key_values": "vLLM's prefix cache reuses shared prefixes by itself",
    "position_ids": "positions count from each prompt's first real token",
    "pixel_values": "only a multimodal model's text part is served",
    "input_values": "only text models are served",
    "forced_bos_token_id": "only decoder-only models are served",
}


def _refuse_others(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if name not in _UNSUPPORTED:
            raise TypeError(f"Unexpected argument `{name}`.")
        if value is not None:
            raise NotImplementedError(f"`{name}` is not supported: {_UNSUPPORTED[name]}.")


def _blocking(build: Callable[Concatenate[Any, _P], Call]) -> Callable[Concatenate[Any, _P], Any]:
    @wraps(build)
    def method(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> Any:
        return build(self, *args, **kwargs).run()

    return method


def _awaitable(build: Callable[Concatenate[Any, _P], Call]) -> Callable[Concatenate[Any, _P], Coroutine[Any, Any, Any]]:
    async def fail(error: Exception) -> None:
        raise error

    @wraps(build)
    def method(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> Coroutine[Any, Any, Any]:
        # Built now, so that it has the hooks of the `with` block in which it was made, whenever it is awaited.
        try:
            return build(self, *args, **kwargs).run_async()
        except Exception as error:
            return fail(error)

    return method


class Running(Parameters, Hooks):
    _lens: Lens

    def _forward(
        self,
        input: Prompts,
        return_type: str | None = "logits",
        loss_per_token: bool = False,
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        attention_mask: Int[Tensor, "batch pos"] | None = None,
        *,
        stop_at_layer: int | None = None,
        positions: Sequence[int | Sequence[int]] | None = None,
        logit_tokens: Sequence[int] | None = None,
        lora: Lora = None,
        fwd_hooks: HookList = (),
        _cache: CacheOptions | None = None,
        **unsupported: Any,
    ) -> Forward:
        """Return logits `[batch, pos, d_vocab]` in float32, the loss, both, or None.

        `positions` gives each prompt its own positions to read, and `logit_tokens` narrows the vocabulary.

        >>> logits = bridge(["The capital of France is", "Hello"], positions=[-1, -1], logit_tokens=[6342, 11])
        """
        _refuse_others(unsupported)
        batch = self._batch(input, prepend_bos, padding_side, attention_mask)
        return Forward(
            *(self._lens, self, batch, self._snapshot(fwd_hooks), _cache),
            return_type=return_type,
            loss_per_token=loss_per_token,
            stop_at_layer=stop_at_layer,
            positions=positions,
            logit_tokens=logit_tokens,
            lora=lora,
        )

    def _with_cache(
        self,
        input: Prompts,
        return_cache_object: bool = True,
        remove_batch_dim: bool = False,
        names_filter: NamesFilter = None,
        stop_at_layer: int | None = None,
        start_at_layer: int | None = None,
        pos_slice: Any = None,
        incl_bwd: bool = False,
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
        *,
        device: Device = None,
        **kwargs: Any,
    ) -> Forward:
        """Return the model's output and an `ActivationCache`. Other keywords are those of `forward`.

        >>> _, cache = bridge.run_with_cache(prompts, names_filter="blocks.3.hook_resid_post", return_type=None)
        """
        if incl_bwd:
            raise refuse_backward("incl_bwd")
        if not reset_hooks_end:
            raise NotImplementedError(
                "To keep caching after this call, use `bridge.record` in place of reset_hooks_end=False."
            )
        cache = CacheOptions(names_filter, pos_slice, device, remove_batch_dim, return_cache_object)
        call = self._forward(input, stop_at_layer=stop_at_layer, start_at_layer=start_at_layer, _cache=cache, **kwargs)
        if clear_contexts:
            call.job.done.add_done_callback(lambda _: self.clear_contexts())
        return call

    def _generation(
        self,
        input: Prompts = "",
        max_new_tokens: int = 10,
        stop_at_eos: bool = True,
        eos_token_id: int | Sequence[int] | None = None,
        do_sample: bool = True,
        top_k: int | None = None,
        top_p: float | None = None,
        temperature: float = 1.0,
        freq_penalty: float = 0.0,
        repetition_penalty: float = 1.0,
        use_past_kv_cache: bool = True,
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        return_type: str | None = "input",
        verbose: bool = True,
        output_logits: bool = False,
        return_cache: bool = False,
        return_input_tokens: bool = False,
        names_filter: NamesFilter = None,
        device: Device = None,
        *,
        stop_strings: str | Sequence[str] | None = None,
        stopping_criteria: Any = None,
        attention_mask: Int[Tensor, "batch pos"] | None = None,
        seed: int | None = None,
        n: int = 1,
        sampling_params: Any = None,
        logits_processors: LogitsProcessors = None,
        lora: Lora = None,
        fwd_hooks: HookList = (),
        **unsupported: Any,
    ) -> Generation:
        """Continue each prompt, and return text or tokens as the input was, prompt included.

        With `return_cache`, also a cache that has a row for every returned token.

        >>> text, cache = bridge.generate("Once", max_new_tokens=8, return_cache=True, names_filter="hook_embed")
        """
        _refuse_others(unsupported)
        if not use_past_kv_cache:
            raise NotImplementedError("vLLM always uses its KV cache. Leave out use_past_kv_cache=False.")
        arguments = SamplingArguments(
            *(max_new_tokens, stop_at_eos, do_sample, top_k, top_p, temperature, freq_penalty, repetition_penalty),
            *(stop_strings, seed, n),
        )
        outputs = GenerationOutputs(return_type, output_logits, return_cache, return_input_tokens, names_filter, device)
        batch = self._batch(input, prepend_bos, padding_side, attention_mask, default_side="left")
        sampling = Sampling.of(arguments, sampling_params, self.cfg.d_vocab)
        return Generation(
            *(self._lens, self, batch, self._snapshot(fwd_hooks), sampling, outputs),
            eos_token_id=eos_token_id,
            stopping_criteria=stopping_criteria,
            logits_processors=logits_processors,
            lora=lora,
            verbose=verbose,
        )

    forward = __call__ = _blocking(_forward)
    run_with_cache = _blocking(_with_cache)
    generate = _blocking(_generation)
    arun_with_cache = _awaitable(_with_cache)
    agenerate = _awaitable(_generation)

    def astream(self, input: Prompts, names_filter: NamesFilter = None, **kwargs: Any) -> AsyncIterator[StreamedToken]:
        """Yield tokens as they are made, with their activations at `names_filter`. Other keywords are `generate`'s.

        >>> async for step in bridge.astream("Once", names_filter="blocks.6.hook_resid_post"):
        ...     print(step.text, step.activations["blocks.6.hook_resid_post"].norm())
        """
        if shaping := kwargs.keys() & {"return_type", "output_logits", "return_cache", "return_input_tokens"}:
            raise TypeError(f"astream yields tokens one by one, and takes no `{min(shaping)}`.")
        wanted = {"names_filter": names_filter, "return_cache": names_filter is not None, "return_type": "tokens"}
        return self._generation(input, **wanted, **kwargs).stream()  # type: ignore[arg-type]

    def run_with_hooks(
        self,
        input: Prompts,
        fwd_hooks: HookList = (),
        bwd_hooks: HookList = (),
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
        return_type: str | None = "logits",
        stop_at_layer: int | None = None,
        start_at_layer: int | None = None,
        remove_batch_dim: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Run with these hooks. Each gets the whole batch, and may return a tensor, edit in place, or only look.

        >>> def ablate(z, hook):
        ...     z[:, :, 3] = 0
        >>> loss = bridge.run_with_hooks(tokens, fwd_hooks=[("blocks.5.attn.hook_z", ablate)], return_type="loss")
        """
        if bwd_hooks:
            raise refuse_backward("bwd_hooks")
        if remove_batch_dim:
            fwd_hooks = [(target, _without_batch_axis(function)) for target, function in fwd_hooks]
        # Hooks that end with the call are its own, so that calls on other threads do not get them.
        own, staying = (fwd_hooks, ()) if reset_hooks_end else ((), fwd_hooks)
        for hook in self._resolve(staying):
            hook.point.add_hook(hook.function)
        try:
            return self.forward(
                input, return_type, fwd_hooks=own, stop_at_layer=stop_at_layer, start_at_layer=start_at_layer, **kwargs
            )
        finally:
            if clear_contexts:
                self.clear_contexts()

    def loss_fn(
        self,
        logits: Float[Tensor, "batch pos d_vocab"],
        tokens: Int[Tensor, "batch pos"],
        attention_mask: Int[Tensor, "batch pos"] | None = None,
        per_token: bool = False,
    ) -> Float[Tensor, "..."]:
        mask = None if attention_mask is None else attention_mask.to(logits.device)
        return lm_cross_entropy_loss(logits, tokens.to(logits.device), mask, per_token)


def _without_batch_axis(function: HookFunction) -> HookFunction:
    def hook_one_prompt(activation: Tensor, hook: Any) -> Tensor | None:
        if len(activation) > 1:
            raise ValueError(f"remove_batch_dim needs one prompt, not {len(activation)}.")
        result = function(activation[0], hook=hook)
        return result[None] if isinstance(result, Tensor) else result

    return function if isinstance(function, Edit | PerPrompt) else hook_one_prompt
