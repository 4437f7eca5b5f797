"""The bridge's methods that make a forward pass. Each builds a call, which then blocks or is awaited."""

import functools
import inspect
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import fields, replace
from typing import Any, ParamSpec, TypeVar

from jaxtyping import Float, Int, Shaped
from torch import Tensor
from transformer_lens import ActivationCache
from transformer_lens.hook_points import HookPoint
from transformer_lens.utilities import SliceInput, lm_cross_entropy_loss

from ...edits import Edit, PerPrompt
from ..context import Device
from ..hooks.methods import HookMethods
from ..hooks.names import NamesFilter
from ..hooks.points import Direction
from ..hooks.python_hooks import untupled
from ..hooks.registry import HookFunction, HookList
from ..text.prompts import Prompts, TemplateKwargs
from .builder import Lora
from .call import Call, awaitable
from .extent import Extent
from .forward import CacheOptions, ForwardPass, ModelOutput
from .readouts import Readouts
from .score_mask import ScoreMask

_P = ParamSpec("_P")
_T = TypeVar("_T")
CacheOutput = tuple[ModelOutput, ActivationCache]


def takes_arguments_of(method: Callable[_P, Any]) -> Callable[[Callable[..., _T]], Callable[_P, _T]]:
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
    """Forward passes."""

    def forward(
        self,
        input: Prompts,
        return_type: str | None = "logits",
        loss_per_token: bool = False,
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        attention_mask: Int[Tensor, "batch pos"] | Shaped[Tensor, "batch head query key"] | None = None,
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
        """Run the model. Calling the bridge does the same.

        Args:
            input: Text, token ids `[batch, pos]` or chats, one or many. A float tensor `[batch, pos, d_model]` is the
                embeddings, or with `start_at_layer` the stream before that layer.
            return_type: "logits", "loss", "both" or None.
            loss_per_token: Return the loss as `[batch, pos - 1]`, and not its mean.
            prepend_bos: Whether text gets a BOS token. By default the model's own rule decides.
            padding_side: "left" or "right", for prompts of different lengths.
            attention_mask: `[batch, pos]`, with 0 at the tokens that must not run. Or `[batch, head, query, key]`:
                True where a query sees a key, or numbers to add to the scores.
            stop_at_layer: Return the stream before this block, `[batch, pos, d_model]`.
            positions: For each prompt, the position or positions whose logits you want.
            logit_tokens: Compute logits for these ids only.
            lora: A LoRA adapter's folder or name, or a list with one for each prompt.
            fwd_hooks: Pairs of a hook's name and a function or edit, for this call.
            bwd_hooks: The same, for the backward pass.
            start_at_layer: The block that a float `input` enters.
            position_ids: `[batch, pos]`, in place of counting from each prompt's first token.
            chat_template_kwargs: Options for the chat template, such as `{"enable_thinking": False}`.
            **unsupported: Any other keyword is refused by name.

        Returns:
            Float32 logits `[batch, pos, d_vocab]`, the loss, a pair of both, or None.

        Raises:
            ValueError: A prompt is empty or over the context limit, or an argument does not fit the batch.
            KeyError: The model has no such hook. The message says why.
            MemoryError: The results would not fit in memory.

        Examples:
            >>> bridge(["The capital of France is", "Hello"], positions=[-1, -1], logit_tokens=[6342, 11]).shape
            torch.Size([2, 1, 2])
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
        """Run the model, and keep its activations.

        Args:
            input: As in `forward`.
            return_cache_object: False gives a plain dict in place of an `ActivationCache`.
            remove_batch_dim: Drop the batch axis from the cache of one prompt.
            names_filter: A hook's name, a list of names, or a function that chooses among them. By default those of
                HookedTransformer are kept, or with `incl_bwd` those around modules too. With `readouts`, none is.
            stop_at_layer: As in `forward`.
            start_at_layer: As in `forward`.
            pos_slice: The positions to keep, counted from each prompt's own ends.
            incl_bwd: With `return_type="loss"`, also keep each hook's gradient, under its name and "_grad".
            reset_hooks_end: Must be True. To keep the activations of later calls, use `record`.
            clear_contexts: Empty each hook point's `ctx` afterwards.
            device: Where the cache lands. By default it is the model's device.
            readouts: Probes, SAE features or top tokens, by the names that they get in the cache.
            **kwargs: The other arguments of `forward`.

        Returns:
            What `forward` returns, and the cache. Its tensors are `[batch, pos, ...]`, but scores and patterns are
                `[batch, head, query, key]`. `cache.attention_mask` marks the positions that are not padding.

        Raises:
            KeyError: The filter names a hook that the model lacks, or matches none.
            MemoryError: The cache would not fit in memory.

        Examples:
            >>> _, cache = bridge.run_with_cache(prompts, names_filter="blocks.3.hook_resid_post", pos_slice=-1)
            >>> cache["resid_post", 3].shape
            torch.Size([2, 1, 768])
        """
        return self._cache_call(locals()).run()

    @takes_arguments_of(run_with_cache)
    def arun_with_cache(self, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, CacheOutput]:
        """`run_with_cache`, to be awaited. Calls that are under way together share the engine's steps.

        Examples:
            >>> calls = [bridge.arun_with_cache(text, names_filter="hook_embed") for text in texts]
            >>> results = await asyncio.gather(*calls)
        """
        return awaitable(lambda: self._cache_call(arguments_of(RunMethods.run_with_cache, self, *args, **kwargs)))

    def _forward_call(self, input: Prompts, cache: CacheOptions | None, /, **kwargs: Any) -> Call[Any]:
        context = self._context
        extent = Extent.of(context, input, kwargs.pop("start_at_layer", None), kwargs.pop("stop_at_layer", None))
        extent, mask = extent.with_mask(kwargs.pop("attention_mask", None))
        prepend_bos, padding_side = kwargs.pop("prepend_bos", None), kwargs.pop("padding_side", None)
        batch = extent.batch(context, input, prepend_bos, padding_side, mask, kwargs.pop("chat_template_kwargs", None))
        return ForwardPass.of(context, batch, extent, cache, **kwargs).call()

    def _cache_call(self, arguments: dict[str, Any]) -> Call[CacheOutput]:
        if not arguments["reset_hooks_end"]:
            raise NotImplementedError(
                "To keep caching after this call, use `bridge.record` in place of reset_hooks_end=False."
            )
        cache = CacheOptions(**{each.name: arguments[each.name] for each in fields(CacheOptions)})
        layers = {name: arguments[name] for name in ("stop_at_layer", "start_at_layer")}
        call = self._forward_call(arguments["input"], cache, **layers, **arguments["kwargs"])
        return replace(call, on_end=self.clear_contexts) if arguments["clear_contexts"] else call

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
        """Run the model with these hooks.

        A hook is called as `hook_fn(activation, hook=point)` on the whole batch. It may return a new tensor, edit the
        activation in place, or only look at it.

        Args:
            input: As in `forward`.
            fwd_hooks: Pairs of a hook's name, or a function that chooses names, and a function or an edit.
            bwd_hooks: The same, for the gradients of a later `backward()`.
            reset_hooks_end: False leaves the hooks attached until `reset_hooks`.
            clear_contexts: Empty each hook point's `ctx` afterwards.
            return_type: As in `forward`.
            stop_at_layer: As in `forward`.
            start_at_layer: As in `forward`.
            remove_batch_dim: Show the hooks one prompt's activation without its batch axis.
            **kwargs: The other arguments of `forward`.

        Returns:
            What `forward` returns.

        Raises:
            KeyError: The model has no such hook.
            ValueError: A hook returned a tensor of another shape. A hook's own error reaches you unchanged.

        Examples:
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
        """The cross-entropy of each next token.

        Args:
            logits: What the model returned for `tokens`.
            tokens: The ids that it ran.
            attention_mask: 0 at the padding, which then does not count.
            per_token: Return `[batch, pos - 1]`, and not the mean.

        Examples:
            >>> loss = bridge.loss_fn(bridge(tokens), tokens)
        """
        score_mask = ScoreMask.of(attention_mask)
        mask = attention_mask if score_mask is None else score_mask.scored(tokens)
        mask = None if mask is None else mask.to(logits.device)
        return lm_cross_entropy_loss(logits, tokens.to(logits.device), mask, per_token)


def _without_batch_axis(function: HookFunction) -> HookFunction:
    def hook_one_prompt(activation: Tensor, hook: HookPoint) -> Tensor | None:
        if len(activation) > 1:
            raise ValueError(f"remove_batch_dim needs one prompt, not {len(activation)}.")
        result = untupled(function(activation[0], hook=hook))
        return result[None] if isinstance(result, Tensor) else result

    return function if isinstance(function, Edit | PerPrompt) else hook_one_prompt
