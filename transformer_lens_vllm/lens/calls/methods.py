"""The bridge's methods that run the model. Each builds a call, which then blocks or is awaited."""

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens import ActivationCache
from transformer_lens.hook_points import HookPoint
from transformer_lens.utilities import SliceInput, lm_cross_entropy_loss

from ...edits import Edit, PerPrompt
from ...readouts import Threshold
from ..context import Device
from ..hooks.methods import HookMethods
from ..hooks.names import NamesFilter
from ..hooks.points import Direction
from ..hooks.registry import HookFunction, HookList
from ..text.prompts import Prompts, TemplateKwargs
from .builder import Lora
from .call import Call, awaitable
from .callbacks import LogitsProcessors, StoppingCriteria
from .extent import Extent
from .forward import CacheOptions, ForwardPass, ModelOutput
from .generation import Generation, GenerationOutput, StreamedToken
from .readouts import Readouts
from .uncached import UncachedGeneration

if TYPE_CHECKING:
    from vllm import SamplingParams

_P = ParamSpec("_P")
_T = TypeVar("_T")
CacheOutput = tuple[ModelOutput, ActivationCache]


def _takes_arguments_of(method: Callable[_P, Any]) -> Callable[[Callable[..., _T]], Callable[_P, _T]]:
    """Give an async method its blocking counterpart's parameters, in `help` and in an editor."""

    def decorate(counterpart: Any) -> Any:
        returns = inspect.signature(counterpart).return_annotation
        counterpart.__signature__ = inspect.signature(method).replace(return_annotation=returns)
        return counterpart

    return decorate


def arguments_of(method: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """What `locals()` would be at the start of this call."""
    bound = _signature(method).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


_signature = functools.cache(inspect.signature)


class RunMethods(HookMethods):
    """Running the model."""

    def forward(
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
        bwd_hooks: HookList = (),
        start_at_layer: int | None = None,
        position_ids: Int[Tensor, "batch pos"] | None = None,
        chat_template_kwargs: TemplateKwargs = None,
        **unsupported: Any,
    ) -> ModelOutput:
        """Return logits `[batch, pos, d_vocab]` in float32, the loss, both, or None.

        `positions` gives each prompt its own positions to read, and `logit_tokens` narrows the vocabulary.
        A float input `[batch, pos, d_model]` is the embeddings, or with `start_at_layer` that layer's stream.

        >>> logits = bridge(["The capital of France is", "Hello"], positions=[-1, -1], logit_tokens=[6342, 11])
        """
        call = self._forward_call(
            input,
            None,
            return_type=return_type,
            loss_per_token=loss_per_token,
            prepend_bos=prepend_bos,
            padding_side=padding_side,
            attention_mask=attention_mask,
            stop_at_layer=stop_at_layer,
            positions=positions,
            logit_tokens=logit_tokens,
            lora=lora,
            fwd_hooks=fwd_hooks,
            bwd_hooks=bwd_hooks,
            start_at_layer=start_at_layer,
            position_ids=position_ids,
            chat_template_kwargs=chat_template_kwargs,
            **unsupported,
        )
        return call.run()

    __call__ = forward

    def run_with_cache(
        self,
        input: Prompts,
        return_cache_object: bool = True,
        remove_batch_dim: bool = False,
        names_filter: NamesFilter = None,
        stop_at_layer: int | None = None,
        start_at_layer: int | None = None,
        pos_slice: SliceInput = None,
        incl_bwd: bool = False,
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
        *,
        device: Device = None,
        readouts: Readouts = None,
        **kwargs: Any,
    ) -> CacheOutput:
        """Return the model's output and an `ActivationCache`. Other keywords are those of `forward`.

        With `incl_bwd` and `return_type="loss"`, the cache also holds each hook's gradient, as its name and "_grad".
        With `readouts` it holds their results by name, and hooks only if a `names_filter` asks for them.

        >>> _, cache = bridge.run_with_cache(prompts, names_filter="blocks.3.hook_resid_post", return_type=None)
        """
        return self._cache_call(locals()).run()

    @_takes_arguments_of(run_with_cache)
    def arun_with_cache(self, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, CacheOutput]:
        """`run_with_cache`, to be awaited. Calls that are under way together share the engine's steps."""
        return awaitable(lambda: self._cache_call(arguments_of(RunMethods.run_with_cache, self, *args, **kwargs)))

    def _forward_call(self, input: Prompts, cache: CacheOptions | None, /, **kwargs: Any) -> Call[Any]:
        context = self._context
        extent = Extent.of(context, input, kwargs.pop("start_at_layer", None), kwargs.pop("stop_at_layer", None))
        of_batch = [
            kwargs.pop(name, None) for name in ("prepend_bos", "padding_side", "attention_mask", "chat_template_kwargs")
        ]
        return ForwardPass.of(context, extent.batch(context, input, *of_batch), extent, cache, **kwargs).call()

    def _cache_call(self, arguments: dict[str, Any]) -> Call[CacheOutput]:
        if not arguments["reset_hooks_end"]:
            raise NotImplementedError(
                "To keep caching after this call, use `bridge.record` in place of reset_hooks_end=False."
            )
        cache = CacheOptions(**{each.name: arguments[each.name] for each in fields(CacheOptions)})
        layers = {name: arguments[name] for name in ("stop_at_layer", "start_at_layer")}
        call = self._forward_call(arguments["input"], cache, **layers, **arguments["kwargs"])
        return replace(call, on_end=self.clear_contexts) if arguments["clear_contexts"] else call

    def generate(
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
        stopping_criteria: StoppingCriteria = None,
        attention_mask: Int[Tensor, "batch pos"] | None = None,
        seed: int | None = None,
        n: int = 1,
        sampling_params: "SamplingParams | None" = None,
        logits_processors: LogitsProcessors = None,
        lora: Lora = None,
        fwd_hooks: HookList = (),
        chat_template_kwargs: TemplateKwargs = None,
        reply_only: bool = False,
        readouts: Readouts = None,
        stop_when: Threshold | None = None,
        return_stop_reasons: bool = False,
        logprobs: int | None = None,
        structured_outputs: Mapping[str, Any] | None = None,
        **unsupported: Any,
    ) -> GenerationOutput:
        """Continue each prompt, and return text or tokens as the input was, prompt included.

        `reply_only` leaves the prompt out. With `return_cache`, also a cache that has a row for every token of both.
        A chat that ends with the assistant's message goes on inside that message.

        `readouts` go into the cache. `stop_when`, which is a readout's `above(...)`, ends each reply with the token at
        which it fires. `return_stop_reasons` adds a list to the result, which says for each row why it ended.

        `logprobs=k` then adds the new tokens' log-probabilities, with those of the `k` likeliest tokens at each step.
        `structured_outputs`, such as `{"regex": "[0-9]+"}` or `{"json": schema}`, is a grammar for the new tokens.

        >>> text, cache = bridge.generate("Once", max_new_tokens=8, return_cache=True, names_filter="hook_embed")
        """
        generation = (Generation if use_past_kv_cache else UncachedGeneration)(self._context, locals())
        return generation.run(verbose)

    @_takes_arguments_of(generate)
    def agenerate(self, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, GenerationOutput]:
        """`generate`, to be awaited. Calls that are under way together share the engine's steps."""
        return awaitable(
            lambda: Generation(self._context, arguments_of(RunMethods.generate, self, *args, **kwargs)).call()
        )

    def astream(self, input: Prompts, names_filter: NamesFilter = None, **kwargs: Any) -> AsyncIterator[StreamedToken]:
        """Yield tokens as they are made, with their activations at `names_filter`. Other keywords are `generate`'s.

        >>> async for step in bridge.astream("Once", names_filter="blocks.6.hook_resid_post"):
        ...     print(step.text, step.activations["blocks.6.hook_resid_post"].norm())
        """
        if shaping := kwargs.keys() & {
            "return_type",
            "output_logits",
            "return_cache",
            "return_input_tokens",
            "reply_only",
            "return_stop_reasons",
        }:
            raise TypeError(f"astream yields tokens one by one, and takes no `{min(shaping)}`.")
        keeps_any = names_filter is not None or kwargs.get("readouts") is not None
        wanted = {"names_filter": names_filter, "return_cache": keeps_any, "return_type": "tokens"}
        generation = Generation(
            self._context, arguments_of(RunMethods.generate, self, input, **wanted, **kwargs), streams=True
        )
        return generation.stream(generation.call())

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
    ) -> ModelOutput:
        """Run with these hooks. Each gets the whole batch, and may return a tensor, edit in place, or only look.

        >>> def ablate(z, hook):
        ...     z[:, :, 3] = 0
        >>> loss = bridge.run_with_hooks(tokens, fwd_hooks=[("blocks.5.attn.hook_z", ablate)], return_type="loss")
        """
        given: dict[Direction, HookList] = {"fwd": fwd_hooks, "bwd": bwd_hooks}
        if remove_batch_dim:
            given = {dir: [(name, _without_batch_axis(hook)) for name, hook in hooks] for dir, hooks in given.items()}
        # Hooks that end with the call are its own, so that calls on other threads do not get them.
        own: dict[str, Any] = {f"{dir}_hooks": hooks for dir, hooks in given.items() if reset_hooks_end}
        if not reset_hooks_end:
            with self.hooks(given["fwd"], given["bwd"], reset_hooks_end=False):
                pass
        try:
            return self.forward(
                input, return_type, stop_at_layer=stop_at_layer, start_at_layer=start_at_layer, **own, **kwargs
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
    def hook_one_prompt(activation: Tensor, hook: HookPoint) -> Tensor | None:
        if len(activation) > 1:
            raise ValueError(f"remove_batch_dim needs one prompt, not {len(activation)}.")
        result = function(activation[0], hook=hook)
        result = result[0] if isinstance(result, tuple) and len(result) == 1 else result
        return result[None] if isinstance(result, Tensor) else result

    return function if isinstance(function, Edit | PerPrompt) else hook_one_prompt
