"""The bridge's methods that generate."""

from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jaxtyping import Int
from torch import Tensor

from ...readouts import Threshold
from ..context import Device
from ..hooks.names import NamesFilter
from ..hooks.registry import HookList
from ..text.prompts import Prompts, TemplateKwargs
from .builder import Lora
from .call import awaitable
from .callbacks import LogitsProcessors, StoppingCriteria
from .generation import Generation, GenerationOutput, StreamedToken
from .methods import RunMethods, arguments_of, takes_arguments_of
from .readouts import Readouts
from .uncached import UncachedGeneration

if TYPE_CHECKING:
    from vllm import SamplingParams


class GenerationMethods(RunMethods):
    """Generating: at once, awaited, or token by token."""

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
        """Continue each prompt, under any hooks and edits.

        Args:
            input: Text, token ids or chats. A chat that ends with the assistant's message goes on inside it.
            max_new_tokens: The longest reply. It and the prompt together must fit the context.
            stop_at_eos: End a reply at an end-of-sequence token.
            eos_token_id: The ids that end a reply, in place of the model's own.
            do_sample: False always takes the likeliest token.
            top_k: Sample among this many of the likeliest tokens.
            top_p: Sample among the likeliest tokens that have this much probability together.
            temperature: Divides the logits.
            freq_penalty: Subtracted from a token's logit for each time that it has occurred.
            repetition_penalty: Above 1, makes tokens that have occurred less likely.
            use_past_kv_cache: False shows Python hooks the whole sequence at each step, which is slow.
            prepend_bos: Whether text gets a BOS token. By default the model's own rule decides.
            padding_side: Where a batch of different lengths is padded. By default it is on the left.
            return_type: "str", "tokens", or "input" for the kind that you passed.
            verbose: Show a progress bar if the call is slow.
            output_logits: Return an object with `sequences`, and the `logits` of each step.
            return_cache: Also return the activations at every token of the prompt and the reply.
            return_input_tokens: Also return the prompts' ids.
            names_filter: The hooks for that cache.
            device: Where that cache lands.
            stop_strings: End a reply once its text holds one of these.
            stopping_criteria: Functions of the batch's ids and scores that say which rows are done.
            attention_mask: For a tensor of ids, 0 at its padding.
            seed: Sample `j` of every prompt uses `seed + j`. By default `torch.manual_seed` decides.
            n: How many samples each prompt gets, in consecutive rows.
            sampling_params: vLLM's own object, in place of the sampling arguments.
            logits_processors: Functions of the ids so far and the next logits `[d_vocab]`, which return logits.
            lora: A LoRA adapter's folder or name, or a list with one for each prompt.
            fwd_hooks: Pairs of a hook's name and a function or edit, for this call.
            chat_template_kwargs: Options for the chat template, such as `{"enable_thinking": False}`.
            reply_only: Leave the prompt out of the text or tokens.
            readouts: Probes, SAE features or top tokens, by the names that they get in the cache.
            stop_when: A readout's `above(...)`. Each reply ends with the token at which it fires.
            return_stop_reasons: Also return a list that says why each row ended.
            logprobs: Also return the new tokens' log-probabilities, and those of this many of the likeliest.
            structured_outputs: A grammar for the reply, such as `{"regex": "[0-9]+"}` or `{"json": schema}`.
            **unsupported: Any other keyword is refused by name.

        Returns:
            A string, a list of strings, or ids `[batch, pos]`, with the prompt included. If you asked for more, a tuple
                that goes on with the cache, the prompts' ids, the stop reasons and the log-probabilities.

        Raises:
            ValueError: The prompt and reply would pass the context limit, or a sampling argument is out of range.
            KeyError: The model has no such hook.
            MemoryError: The cache would not fit in memory.

        Examples:
            >>> _, cache = bridge.generate("Once", 8, stop_at_eos=False, return_cache=True, names_filter="hook_embed")
            >>> cache["hook_embed"].shape
            torch.Size([1, 10, 768])
        """
        generation = (Generation if use_past_kv_cache else UncachedGeneration)(self._context, locals())
        return generation.run(verbose)

    @takes_arguments_of(generate)
    def agenerate(self, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, GenerationOutput]:
        """`generate`, to be awaited. Calls that are under way together share the engine's steps.

        Examples:
            >>> replies = await asyncio.gather(*(bridge.agenerate(text, max_new_tokens=4) for text in texts))
        """
        return awaitable(
            lambda: Generation(self._context, arguments_of(GenerationMethods.generate, self, *args, **kwargs)).call()
        )

    def astream(self, input: Prompts, names_filter: NamesFilter = None, **kwargs: Any) -> AsyncIterator[StreamedToken]:
        """Generate, and yield each token as it is made.

        Args:
            input: As in `generate`.
            names_filter: The hooks whose activations come with each token.
            **kwargs: The other arguments of `generate`, apart from those that shape its result.

        Returns:
            An async iterator of `StreamedToken`. Leaving it early cancels the rest.

        Raises:
            TypeError: An argument such as `return_cache` or `return_type` was given.

        Examples:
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
            self._context, arguments_of(GenerationMethods.generate, self, input, **wanted, **kwargs), streams=True
        )
        return generation.stream(generation.call())
