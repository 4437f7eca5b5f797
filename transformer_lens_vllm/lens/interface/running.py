"""`TransformerBridge`'s less common ways to run the model."""

from collections.abc import Iterator
from typing import Any, cast

from jaxtyping import Float, Int
from torch import Tensor

from ..._utils.checks import check_int
from ..calls.chunks import Chunk, ChunkedGeneration
from ..calls.generation_methods import GenerationMethods
from ..calls.methods import arguments_of
from ..text.prompts import Prompts


class RunningMethods(GenerationMethods):
    """Streaming without asyncio, and running up to the first block."""

    def generate_stream(
        self, input: Prompts = "", max_new_tokens: int = 10, max_tokens_per_yield: int = 25, *args: Any, **kwargs: Any
    ) -> Iterator[Chunk]:
        """Yield what `generate` returns, in pieces, as it is made.

        Args:
            input: As in `generate`.
            max_new_tokens: As in `generate`.
            max_tokens_per_yield: How many tokens make a piece.
            *args: The other arguments of `generate`, from `stop_at_eos` on.
            **kwargs: The same, by name.

        Raises:
            TypeError: A cache, logits or log-probabilities were asked for. `astream` has activations.

        Examples:
            >>> for text in bridge.generate_stream("Once", max_new_tokens=8, max_tokens_per_yield=1):
            ...     print(text, end="")
        """
        size = check_int("max_tokens_per_yield", max_tokens_per_yield, 1)
        arguments = arguments_of(GenerationMethods.generate, self, input, max_new_tokens, *args, **kwargs)
        extras = ("output_logits", "return_cache", "return_input_tokens", "return_stop_reasons")
        if shaping := [name for name in extras if arguments[name]]:
            raise TypeError(f"generate_stream yields tokens or text, and takes no `{shaping[0]}`. See `astream`.")
        generation = ChunkedGeneration(self._context, arguments, streams=True)
        if generation.has_logprobs():
            raise TypeError("generate_stream yields tokens or text, and no log-probabilities. See `astream`.")
        return generation.chunks(generation.call(), size)

    def input_to_embed(
        self,
        input: Prompts,
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        attention_mask: Int[Tensor, "batch pos"] | None = None,
    ) -> tuple[Float[Tensor, "batch pos d_model"], Int[Tensor, "batch pos"], None, Int[Tensor, "batch pos"] | None]:
        """Run up to the first block. The arguments are those of `forward`.

        Returns:
            The stream before that block, the tokens, None, and the mask if any token is padding.

        Examples:
            >>> stream, *_ = bridge.input_to_embed("Hello")
            >>> logits = bridge(stream, start_at_layer=0)
        """
        given: dict[str, Any] = {
            "prepend_bos": prepend_bos,
            "padding_side": padding_side,
            "attention_mask": attention_mask,
        }
        batch, device = self._context.text.batch(input, **given), self._context.device()
        if attention_mask is None and not batch.padding.is_full:
            attention_mask = batch.padding.mask().long().to(device)
        stream = cast(Tensor, self.forward(input, stop_at_layer=0, **given))
        return stream, batch.tokens.to(device), None, attention_mask
