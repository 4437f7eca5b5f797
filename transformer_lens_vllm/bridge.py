"""The class that users boot and call.

This file is the public interface: signatures and docstrings, in the order of the manual's reference. Each method hands
its work to a part. The parts that hold state, such as `hooks`, `text` and `weights`, are in the bridge's
`BridgeContext`. The others are modules of functions, such as `passes` and `generating`, which are given that context.
"""

import copy
import weakref
from collections.abc import AsyncIterator, Coroutine, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self, cast

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor, nn
from transformer_lens import FactoredMatrix
from transformer_lens.hook_points import HookPoint
from transformer_lens.model_bridge.composition_scores import CompositionScores
from transformer_lens.utilities import Slice, SliceInput
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from ._utils.checks import check_int
from ._utils.memory import return_free_memory
from ._utils.signatures import name_arguments, takes_arguments_of
from .edits.positions import Where
from .harvest.batches import ActivationBatch
from .harvest.corpus.choice import Missing, TokenChoice
from .harvest.corpus.prompts import TooLong, require_rows
from .harvest.corpus.tokenization import Tokenization
from .harvest.harvester import BridgeHarvester
from .harvest.search import search_corpus
from .harvest.storage.reader import Harvest
from .harvest.stream import ActivationStream, Pool
from .harvest.top_activations import TopActivations
from .harvest.writer import write_harvest
from .lens import tl_internals
from .lens.adapters import Lora
from .lens.calls import passes
from .lens.calls.passes import CacheOutput, ModelOutput, OutputPositions
from .lens.calls.scoring import Scores, next_token_loss, score_completions
from .lens.config import make_cfg
from .lens.context import BridgeContext, Device
from .lens.coverage import Coverage
from .lens.generation import generating
from .lens.generation.callbacks import LogitsProcessors, StoppingCriteria
from .lens.generation.chunks import Chunk
from .lens.generation.generation import GenerationOutput, StreamedToken
from .lens.hooks import ready_made
from .lens.hooks.names import NamesFilter
from .lens.hooks.registry import HookFunction, HookList, HookTarget
from .lens.interface import structure
from .lens.interface.module import FixedModule
from .lens.interface.structure import Adapter
from .lens.jobs.call import Call, awaitable
from .lens.jobs.readouts import Readouts, bind_readouts
from .lens.loading import Checkpoint
from .lens.recorder import Recorder, RecordRequest
from .lens.saes import attaching
from .lens.saes.attaching import SAEs
from .lens.text.locating import span_mask
from .lens.text.prompts import Messages, Prompts, TemplateKwargs
from .lens.weights import derived
from .lens.weights.processing import Processing
from .lens.weights.views import EmbedView, NormView, UnembedView, make_views, weight_of
from .protocol.backend import Backend, StepCounts
from .readouts import Readout, Threshold
from .remote.backend import RemoteBackend
from .spans.kinds import Span, as_span
from .transport.web import WebCarrier

if TYPE_CHECKING:
    from sae_lens import SAE
    from vllm import SamplingParams


class VLLMBridge(FixedModule):
    """A language model on vLLM's engine, with the methods of TransformerLens' `TransformerBridge`, its base class.

    Examples:
        >>> bridge = VLLMBridge.from_pretrained("gpt2")
        >>> logits, cache = bridge.run_with_cache("The capital of France is")
        >>> cache["pattern", 5].shape
        torch.Size([1, 12, 6, 6])
    """

    embed: EmbedView
    blocks: nn.ModuleList
    ln_final: NormView
    unembed: UnembedView

    # --- Loading and closing ---

    @classmethod
    def from_pretrained(
        cls,
        model_name: str | Path,
        *,
        dtype: str | torch.dtype | None = None,
        overlay: str | Path | None = None,
        device: Device = None,
        tokenizer: PreTrainedTokenizerBase | str | Path | None = None,
        n_ctx: int | None = None,
        n_devices: int | None = None,
        hf_model: PreTrainedModel | None = None,
        hf_config_overrides: dict[str, Any] | None = None,
        checkpoint_index: int | None = None,
        checkpoint_value: int | None = None,
        cache_dir: str | Path | None = None,
        default_prepend_bos: bool | None = None,
        default_padding_side: str | None = None,
        fold_ln: bool | None = None,
        center_writing_weights: bool | None = None,
        center_unembed: bool | None = None,
        fold_value_biases: bool | None = None,
        refactor_factored_attn_matrices: bool | None = None,
        **vllm_options: Any,
    ) -> Self:
        """Load a model, start its engine, and check that every hook works.

        The weights are raw by default. Passing `fold_ln` or one of the four flags after it turns compatibility mode on,
        and the others then have the defaults of `enable_compatibility_mode`.

        Args:
            model_name: A Hugging Face name, one of TransformerLens' short names, or a checkpoint's folder.
            dtype: float32 by default, as in TransformerLens. "bfloat16" is what makes a GPU fast.
            overlay: The file or name of an overlay, which says where the model's hooks lie. By default the family's own
                is used, or one is worked out.
            device: It moves nothing, and must be the engine's first device. Choose GPUs with `device_ids` or
                CUDA_VISIBLE_DEVICES.
            tokenizer: A tokenizer, or its name, in place of the model's own.
            n_ctx: The context limit. By default it is the model's, or less if the KV cache cannot hold that.
            n_devices: Divides the layers between this many devices, as vLLM's `pipeline_parallel_size` does.
            hf_model: A model in memory that gives the weights. `model_name` then gives only the tokenizer.
            hf_config_overrides: Values that replace those of the checkpoint's config.
            checkpoint_index: A checkpoint from the model's training, by its place in the list.
            checkpoint_value: The same, by its training step.
            cache_dir: Where the checkpoint is downloaded to.
            default_prepend_bos: Whether text gets a BOS token when a call does not say.
            default_padding_side: "left" or "right", for calls that do not say.
            fold_ln: See `enable_compatibility_mode`.
            center_writing_weights: See `enable_compatibility_mode`.
            center_unembed: See `enable_compatibility_mode`.
            fold_value_biases: See `enable_compatibility_mode`.
            refactor_factored_attn_matrices: See `enable_compatibility_mode`.
            **vllm_options: vLLM's engine arguments, such as `tensor_parallel_size`. One more, `max_readout_bytes`,
                bounds the readouts' weights that stay on a device.

        Returns:
            The bridge. Close it, or use it in a `with` block, to give its memory back.

        Raises:
            ImportError: vLLM is not installed.
            OSError: The checkpoint cannot be found.
            NotImplementedError: The model or an option cannot be served with the right values.
            ValueError: The weights do not fit the config, or a hook fails the boot check.

        Examples:
            >>> bridge = VLLMBridge.from_pretrained("gpt2", n_ctx=256)
            >>> large = VLLMBridge.from_pretrained(  # doctest: +SKIP
            ...     "meta-llama/Llama-3.1-70B", dtype="bfloat16", tensor_parallel_size=4
            ... )
        """
        # Nothing else here needs vLLM.
        from .engine.backend import LocalBackend

        if default_padding_side not in (None, "left", "right"):
            raise ValueError(f"default_padding_side must be 'left' or 'right', not {default_padding_side!r}.")
        flags = {
            "fold_ln": fold_ln,
            "center_writing_weights": center_writing_weights,
            "center_unembed": center_unembed,
            "fold_value_biases": fold_value_biases,
            "refactor_factored_attn_matrices": refactor_factored_attn_matrices,
        }
        given_flags = {name: value for name, value in flags.items() if value is not None}
        options = {**vllm_options, "dtype": dtype, "tokenizer": tokenizer}
        checkpoint = Checkpoint.named(
            model_name, options, n_ctx=n_ctx, n_devices=n_devices, hf_config_overrides=hf_config_overrides
        )
        if checkpoint_index is not None or checkpoint_value is not None:
            if hf_model is not None:
                raise ValueError("hf_model brings its own weights. Leave out checkpoint_index and checkpoint_value.")
            checkpoint.choose_step(checkpoint_index, checkpoint_value)
        if cache_dir is not None:
            checkpoint.download_to(cache_dir, with_weights=hf_model is None)
        with ExitStack() as files, ExitStack() as on_error:
            if hf_model is not None:
                checkpoint.save(hf_model, files)
            tokenizer = checkpoint.options.pop("tokenizer")
            backend = LocalBackend(checkpoint.source, overlay, device, tokenizer, checkpoint.options)
            on_error.callback(backend.close)
            bridge = cls(backend)
            vars(bridge.cfg).update(checkpoint.facts)
            if default_prepend_bos is not None:
                bridge.cfg.default_prepend_bos = default_prepend_bos
            if default_padding_side is not None:
                bridge._context.text.require_tokenizer().padding_side = default_padding_side
            if given_flags:
                bridge.enable_compatibility_mode(**given_flags)
            bridge._files = files.pop_all()
            on_error.pop_all()
        return bridge

    @classmethod
    def from_pretrained_no_processing(cls, model_name: str | Path, **options: Any) -> Self:
        """Load a model in compatibility mode, with each processing flag off unless you pass it.

        The arguments, result and errors are those of `from_pretrained`.

        Examples:
            >>> bridge = VLLMBridge.from_pretrained_no_processing("gpt2", center_writing_weights=True)
        """
        all_off: dict[str, Any] = {
            "fold_ln": False,
            "center_writing_weights": False,
            "center_unembed": False,
            "fold_value_biases": False,
            "refactor_factored_attn_matrices": False,
        }
        return cls.from_pretrained(model_name, **all_off | options)

    @classmethod
    def boot_transformers(
        cls,
        model_name: str | Path,
        hf_config_overrides: dict[str, Any] | None = None,
        device: Device = None,
        dtype: str | torch.dtype | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        **options: Any,
    ) -> Self:
        """`from_pretrained`, under TransformerBridge's name and with its order of arguments.

        Examples:
            >>> bridge = VLLMBridge.boot_transformers("gpt2")
        """
        return cls.from_pretrained(
            model_name,
            hf_config_overrides=hf_config_overrides,
            device=device,
            dtype=dtype,
            tokenizer=tokenizer,
            **options,
        )

    @classmethod
    def connect(cls, url: str, api_key: str | None = None, *, device: str | torch.device = "cpu") -> Self:
        """Use the model of a `tl-vllm serve`. This needs no vLLM and no GPU.

        Python hooks run in this process. Weight edits need a server that was started with --allow-weight-edits.

        Args:
            url: The server's address.
            api_key: One of its keys, if it has any.
            device: Where results and weights arrive.

        Returns:
            A bridge with the same methods as a local one.

        Raises:
            ConnectionError: No server answers at `url`.
            PermissionError: The key is missing or wrong.

        Examples:
            >>> bridge = VLLMBridge.connect("http://127.0.0.1:8000", api_key="KEY")  # doctest: +SKIP
        """
        return cls(RemoteBackend(WebCarrier(url, api_key), device))

    def __init__(self, backend: Backend) -> None:
        """Use `from_pretrained` or `connect`."""
        self.cfg, architecture = make_cfg(backend)
        if backend.tokenizer is not None:
            backend.tokenizer = tl_internals.configure_tokenizer(backend.tokenizer, self.cfg)
        self._context = BridgeContext.create(self, backend, self.cfg, architecture)
        self._coverage = Coverage(backend.info)
        self._files = ExitStack()
        self._mount(make_views(self, backend.info))
        finalizer = weakref.finalize(self, backend.close, wait=False)
        finalizer.atexit = False

    def __repr__(self) -> str:
        return f"VLLMBridge({structure.summary(self._context)})"

    __str__ = __repr__

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy of a cache, or of anything else that holds a bridge, holds the same one."""
        if not memo:
            raise TypeError("A bridge cannot be copied. Boot another with from_pretrained.")
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("A bridge is a running engine, and cannot be saved. Of a cache, save `cache.cache_dict`.")

    def close(self) -> None:
        """Shut the engine down and give its memory back, or leave the server. Caches that it returned stay valid.

        Examples:
            >>> bridge = VLLMBridge.from_pretrained("gpt2")
            >>> bridge.close()
        """
        context = self._context
        context.backend.close()
        context.weights.release()
        self._files.close()
        return_free_memory()

    @property
    def coverage(self) -> Coverage:
        """For each hook, the ranks on which it fired when the model was loaded. It prints as a table."""
        return self._coverage

    @property
    def step_counts(self) -> StepCounts:
        """How many steps since boot replayed a CUDA graph, ran eagerly or left early, and how many tokens ran."""
        return self._context.backend.step_counts()

    @property
    def early_exit(self) -> bool:
        """Whether a call that needs only lower layers may skip the upper ones. It can be set at any time."""
        return self._context.early_exit

    @early_exit.setter
    def early_exit(self, allowed: bool) -> None:
        self._context.early_exit = allowed

    # --- Running the model ---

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
        positions: OutputPositions = None,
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
                embeddings, or with `start_at_layer` the residual stream before that layer.
            return_type: "logits", "loss", "both", or None where only the hooks matter.
            loss_per_token: Return the loss as `[batch, pos - 1]`, and not its mean.
            prepend_bos: Whether text gets a BOS token. By default the model's own rule decides.
            padding_side: "left" or "right", for prompts of different lengths.
            attention_mask: `[batch, pos]`, with 0 at the tokens that must not run. Or `[batch, head, query, key]`:
                True where a query sees a key, or numbers to add to the scores.
            stop_at_layer: Return the residual stream before this block, `[batch, pos, d_model]`.
            positions: Those whose logits you want: a span, a boolean mask `[batch, pos]`, or a list that gives each
                prompt a position or a list of them. Numbers count in the prompt's own tokens, without its padding.
            logit_tokens: Compute logits for these ids only.
            lora: A LoRA adapter's folder or name, or a list with one or None for each prompt. The bridge must have been
                loaded with `enable_lora=True`.
            fwd_hooks: Pairs of a hook's name and a function or edit, for this call.
            bwd_hooks: The same, for the backward pass.
            start_at_layer: The block that a float `input` enters.
            position_ids: `[batch, pos]`, in place of counting from each prompt's first token.
            chat_template_kwargs: Options for the chat template, such as `{"enable_thinking": False}`.
            **unsupported: `pixel_values` and what else `prepare_multimodal_inputs` returns. Any other keyword is
                refused by name.

        Returns:
            Float32 logits `[batch, pos, d_vocab]`, the loss, a pair of both, or None. With `positions` or
                `logit_tokens`, those axes hold only what was chosen.

        Raises:
            ValueError: A prompt is empty or over the context limit, or an argument does not fit the batch.
            KeyError: The model has no such hook. The message says why.
            MemoryError: The results would not fit in memory.

        Examples:
            >>> bridge(["The capital of France is", "Hello"], positions=[-1, -1], logit_tokens=[6342, 11]).shape
            torch.Size([2, 1, 2])
        """
        call = passes.forward_call(
            self._context,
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
        pool: Pool = None,
        **kwargs: Any,
    ) -> CacheOutput:
        """Run the model, and keep its activations.

        Args:
            input: As in `forward`.
            return_cache_object: False gives a plain dict in place of an `ActivationCache`.
            remove_batch_dim: Drop the batch axis from the cache of one prompt.
            names_filter: A hook's name, a list of names, or a function that chooses among them. With no filter, the
                cache has the hooks that HookedTransformer has. `incl_bwd` adds each module's `hook_in` and `hook_out`
                to those, and with `readouts` it has only the readouts.
            stop_at_layer: As in `forward`.
            start_at_layer: As in `forward`.
            pos_slice: The positions to keep, counted in each prompt's own tokens, so -1 is never padding.
            incl_bwd: With `return_type="loss"`, also keep each hook's gradient, under its name and "_grad".
            reset_hooks_end: Must be True. To keep the activations of later calls, use `record`.
            clear_contexts: Empty each hook point's `ctx` afterwards.
            device: Where the cache lands. By default it is the model's device.
            readouts: Probes, SAE features or top tokens, by the names that they get in the cache.
            pool: "mean", "max" or "last" reduces each prompt's positions to one, so the cache's tensors are
                `[batch, ...]`. It takes all positions, unless `positions` or `pos_slice` chooses some.
            **kwargs: The other arguments of `forward`. Its `positions` choose those of the cache too.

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
        call = passes.cache_call(
            self._context,
            input=input,
            return_cache_object=return_cache_object,
            remove_batch_dim=remove_batch_dim,
            names_filter=names_filter,
            stop_at_layer=stop_at_layer,
            start_at_layer=start_at_layer,
            pos_slice=pos_slice,
            incl_bwd=incl_bwd,
            reset_hooks_end=reset_hooks_end,
            clear_contexts=clear_contexts,
            device=device,
            readouts=readouts,
            pool=pool,
            kwargs=kwargs,
        )
        return call.run()

    @takes_arguments_of(run_with_cache)
    def arun_with_cache(self, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, CacheOutput]:
        """`run_with_cache`, to be awaited. Calls that are under way together share the engine's steps.

        Examples:
            >>> calls = [bridge.arun_with_cache(text, names_filter="hook_embed") for text in texts]
            >>> results = await asyncio.gather(*calls)
        """

        def build() -> Call[CacheOutput]:
            arguments = name_arguments(VLLMBridge.run_with_cache, args, kwargs)
            return passes.cache_call(self._context, **arguments)

        return awaitable(build)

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
        if remove_batch_dim:
            fwd_hooks = ready_made.without_batch_axis(fwd_hooks)
            bwd_hooks = ready_made.without_batch_axis(bwd_hooks)
        if reset_hooks_end:
            # Hooks that end with the call are its own, so that calls on other threads do not get them.
            kwargs.update(fwd_hooks=fwd_hooks, bwd_hooks=bwd_hooks)
        else:
            with self.hooks(fwd_hooks, bwd_hooks, reset_hooks_end=False):
                pass
        try:
            return self.forward(
                input, return_type, stop_at_layer=stop_at_layer, start_at_layer=start_at_layer, **kwargs
            )
        finally:
            if clear_contexts:
                self.clear_contexts()

    def score(
        self,
        prompts: Prompts,
        completions: Prompts,
        *,
        prepend_bos: bool | None = None,
        attention_mask: Int[Tensor, "batch pos"] | None = None,
        chat_template_kwargs: TemplateKwargs = None,
        fwd_hooks: HookList = (),
        lora: Lora = None,
        return_tokens: bool = False,
    ) -> Scores | tuple[Scores, list[list[int]]]:
        """The log-probability of each token of each completion, after its prompt.

        Hooks, edits and SAEs apply. An edit's "generated" positions are the completion's.

        Args:
            prompts: Text, token ids or chats, read as `generate` reads them. Repeat a prompt to score several
                completions of it, and it runs only once.
            completions: A text or a row of ids for each prompt, which may be empty.
            prepend_bos: Whether the prompts get a BOS token.
            attention_mask: For a tensor of prompts, 0 at its padding.
            chat_template_kwargs: Options for the chat template.
            fwd_hooks: Pairs of a hook's name and a function or edit, for this call.
            lora: A LoRA adapter's folder or name, or a list with one for each prompt.
            return_tokens: Return a pair, whose second part has each completion's ids.

        Returns:
            Float32 `[batch, completion_pos]`, with 0 at padding.

        Raises:
            ValueError: The counts differ, a pair passes the context limit, or `unembed.hook_out` has a hook.

        Examples:
            >>> scores = bridge.score(["The capital of France is"] * 2, [" Paris", " not Rome"])
            >>> scores.shape, int(scores.sum(dim=1).argmax())
            (torch.Size([2, 2]), 0)
        """
        return score_completions(
            self._context,
            prompts,
            completions,
            prepend_bos=prepend_bos,
            attention_mask=attention_mask,
            chat_template_kwargs=chat_template_kwargs,
            fwd_hooks=fwd_hooks,
            lora=lora,
            return_tokens=return_tokens,
        )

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
        return next_token_loss(logits, tokens, attention_mask, per_token)

    def input_to_embed(
        self,
        input: Prompts,
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        attention_mask: Int[Tensor, "batch pos"] | None = None,
    ) -> tuple[Float[Tensor, "batch pos d_model"], Int[Tensor, "batch pos"], None, Int[Tensor, "batch pos"] | None]:
        """Run up to the first block. The arguments are those of `forward`.

        Returns:
            The residual stream before that block, the tokens, None, and the attention mask if any token is padding.
                The None stands for TransformerLens' shortformer embedding.

        Raises:
            NotImplementedError: A prompt has an image, and the model could not go on from the stream alone.

        Examples:
            >>> stream, *_ = bridge.input_to_embed("Hello")
            >>> logits = bridge(stream, start_at_layer=0)
        """
        batch = self._context.text.batch(input, prepend_bos, padding_side, attention_mask)
        vision = self._context.info.vision
        if vision and batch.has_images() and (vision.family.has_grid or vision.family.is_two_way):
            raise NotImplementedError(
                "This model treats an image's tokens in their own way, and a stream cannot say which those are. "
                "Pass the chat itself, with `edits.Set` at a block's hook_resid_pre."
            )
        stream = self.forward(
            input, prepend_bos=prepend_bos, padding_side=padding_side, attention_mask=attention_mask, stop_at_layer=0
        )
        device = self._context.device()
        if attention_mask is None and not batch.padding.is_full:
            attention_mask = batch.padding.mask().long().to(device)
        return cast(Tensor, stream), batch.tokens.to(device), None, attention_mask

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """From now on, let gradients reach every activation, except under `torch.no_grad()`. The weights stay frozen.

        Args:
            requires_grad: False goes back to the default, where a call has gradients only if a backward hook, or a
                tensor that requires one, is involved.

        Returns:
            The bridge.

        Examples:
            >>> logits, cache = bridge.requires_grad_(True).run_with_cache("Hello", names_filter="hook_embed")
            >>> (gradient,) = torch.autograd.grad(logits[0, -1, 42], cache["hook_embed"])
            >>> _ = bridge.requires_grad_(False)
        """
        self._context.requires_grad = bool(requires_grad)
        return self

    @property
    def recompute(self) -> bool | None:
        """Whether a backward pass runs each block again, which takes longer and saves most of its memory.

        None, the default, does so where autograd would keep more than half of the free memory.
        """
        return self._context.recompute

    @recompute.setter
    def recompute(self, choice: bool | None) -> None:
        self._context.recompute = None if choice is None else bool(choice)

    # --- Generating ---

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
        positions: Where = None,
        pool: Pool = None,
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
            temperature: Divides the logits. 0 always takes the likeliest token.
            freq_penalty: Subtracted from a token's logit for each time that it has occurred.
            repetition_penalty: Above 1, makes tokens that have occurred less likely.
            use_past_kv_cache: False shows Python hooks the whole sequence at each step, which is slow.
            prepend_bos: Whether text gets a BOS token. By default the model's own rule decides.
            padding_side: Where a batch of different lengths is padded. By default it is on the left.
            return_type: "str", "tokens", or "input" for the kind that you passed.
            verbose: Show a progress bar if the call is slow.
            output_logits: Return an object with `sequences`, and the `logits` of each step.
            return_cache: Also return the activations, by default at every token of the prompt and the reply.
            return_input_tokens: Also return the prompts' ids.
            names_filter: The hooks for that cache, as in `run_with_cache`.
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
            stop_when: A readout's `above(...)`. Each reply ends with its first token that passes that threshold.
            return_stop_reasons: Also return a list that says why each row ended.
            logprobs: Also return an object whose `values` are the new tokens' log-probabilities. Its `top_values` and
                `top_tokens` are those of this many of the likeliest tokens at each step.
            structured_outputs: A grammar for the reply, such as `{"regex": "[0-9]+"}` or `{"json": schema}`.
            positions: Those that the cache keeps: "generated", a span, or any other `positions` of `edits.Add`.
            pool: "mean", "max" or "last" reduces those positions to one, so the cache's tensors are `[batch, ...]`.
            **unsupported: As in `forward`.

        Returns:
            A string, a list of strings, or ids `[batch, pos]`, with the prompt included. If you asked for more, that
                is the first item of a tuple. Whichever you asked for follow in this order: the cache, the prompts' ids,
                the stop reasons, the log-probabilities.

        Raises:
            ValueError: The prompt and reply would pass the context limit, or a sampling argument is out of range.
            KeyError: The model has no such hook.
            MemoryError: The cache would not fit in memory.

        Examples:
            >>> _, cache = bridge.generate("Once", 8, stop_at_eos=False, return_cache=True, names_filter="hook_embed")
            >>> cache["hook_embed"].shape
            torch.Size([1, 10, 768])
        """
        arguments = {
            "input": input,
            "max_new_tokens": max_new_tokens,
            "stop_at_eos": stop_at_eos,
            "eos_token_id": eos_token_id,
            "do_sample": do_sample,
            "top_k": top_k,
            "top_p": top_p,
            "temperature": temperature,
            "freq_penalty": freq_penalty,
            "repetition_penalty": repetition_penalty,
            "use_past_kv_cache": use_past_kv_cache,
            "prepend_bos": prepend_bos,
            "padding_side": padding_side,
            "return_type": return_type,
            "verbose": verbose,
            "output_logits": output_logits,
            "return_cache": return_cache,
            "return_input_tokens": return_input_tokens,
            "names_filter": names_filter,
            "device": device,
            "stop_strings": stop_strings,
            "stopping_criteria": stopping_criteria,
            "attention_mask": attention_mask,
            "seed": seed,
            "n": n,
            "sampling_params": sampling_params,
            "logits_processors": logits_processors,
            "lora": lora,
            "fwd_hooks": fwd_hooks,
            "chat_template_kwargs": chat_template_kwargs,
            "reply_only": reply_only,
            "readouts": readouts,
            "stop_when": stop_when,
            "return_stop_reasons": return_stop_reasons,
            "logprobs": logprobs,
            "structured_outputs": structured_outputs,
            "positions": positions,
            "pool": pool,
            "unsupported": unsupported,
        }
        return generating.generate(self._context, arguments)

    @takes_arguments_of(generate)
    def agenerate(self, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, GenerationOutput]:
        """`generate`, to be awaited. Calls that are under way together share the engine's steps.

        Examples:
            >>> replies = await asyncio.gather(*(bridge.agenerate(text, max_new_tokens=4) for text in texts))
        """

        def build() -> Call[GenerationOutput]:
            arguments = name_arguments(VLLMBridge.generate, args, kwargs)
            return generating.generation_call(self._context, arguments)

        return awaitable(build)

    def astream(self, input: Prompts, names_filter: NamesFilter = None, **kwargs: Any) -> AsyncIterator[StreamedToken]:
        """Generate, and yield each token as it is made.

        Args:
            input: As in `generate`.
            names_filter: The hooks whose activations come with each token. By default none does.
            **kwargs: The other arguments of `generate`, apart from those that shape its result.

        Returns:
            An async iterator of `StreamedToken`. Leaving it early cancels the rest.

        Raises:
            TypeError: An argument such as `return_cache` or `return_type` was given.

        Examples:
            >>> async for step in bridge.astream("Once", names_filter="blocks.6.hook_resid_post"):
            ...     print(step.text, step.activations["blocks.6.hook_resid_post"].norm())
        """
        keywords = generating.keywords_for_stream(names_filter, kwargs)
        arguments = name_arguments(VLLMBridge.generate, (input,), keywords)
        return generating.stream_tokens(self._context, arguments)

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
        arguments = name_arguments(VLLMBridge.generate, (input, max_new_tokens, *args), kwargs)
        return generating.stream_chunks(self._context, arguments, size)

    def record(
        self,
        names_filter: NamesFilter = None,
        pos_slice: SliceInput = None,
        device: Device = "cpu",
        readouts: Readouts = None,
        *,
        positions: Span | Literal["prompt", "generated"] | None = None,
    ) -> Recorder:
        """Keep activations from every later call, blocking or async, until the recorder is closed.

        Args:
            names_filter: The hooks to keep, as in `run_with_cache`.
            pos_slice: The positions to keep of each prompt. In a generation they count in the prompt and its reply
                together, so -1 is the reply's last token.
            device: Where the activations land.
            readouts: Probes, SAE features or top tokens to keep, by name.
            positions: A span, "prompt" or "generated", in place of `pos_slice`.

        Returns:
            A `Recorder`, which leaving a `with` block closes.

        Examples:
            >>> with bridge.record("blocks.6.hook_resid_post", pos_slice=-1) as recorder:
            ...     await asyncio.gather(*(bridge.agenerate(prompt) for prompt in prompts))
            >>> recorder.collect()[0].activations["blocks.6.hook_resid_post"].shape
            torch.Size([1, 768])
        """
        context = self._context
        # It raises for a bad one, which would otherwise fail every later call.
        Slice.unwrap(pos_slice)
        if positions is not None:
            if pos_slice is not None:
                raise ValueError("Pass pos_slice or positions, not both.")
            pos_slice = as_span(positions)
        bound = bind_readouts(context, readouts)
        sites = context.names.select_beside(bound, names_filter)
        request = RecordRequest(sites, pos_slice, context.device(device), bound)
        recorder = Recorder(request, context.recorders)
        context.recorders.append(recorder)
        return recorder

    # --- Hooks ---

    @contextmanager
    def hooks(
        self,
        fwd_hooks: HookList = (),
        bwd_hooks: HookList = (),
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
    ) -> Iterator[Self]:
        """Attach hooks for the length of a `with` block, for this thread or task and the tasks made inside it.

        Args:
            fwd_hooks: Pairs of a hook's name, or a function that chooses names, and a function or an edit.
            bwd_hooks: The same, for gradients.
            reset_hooks_end: False leaves the hooks attached until `reset_hooks`.
            clear_contexts: Empty each hook point's `ctx` at the end.

        Raises:
            KeyError: The model has no such hook.

        Examples:
            >>> with bridge.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", edits.Scale(0.0))]):
            ...     loss = bridge("Hello there", return_type="loss")
        """
        on_end = self.clear_contexts if clear_contexts else None
        with self._context.hooks.block(fwd_hooks, bwd_hooks, reset_hooks_end, on_end):
            yield self

    def add_hook(
        self,
        name: HookTarget,
        hook_fn: HookFunction,
        dir: Literal["fwd", "bwd"] = "fwd",
        is_permanent: bool = False,
        level: int | None = None,
        prepend: bool = False,
    ) -> None:
        """Attach a hook to every later call, until `reset_hooks`.

        Args:
            name: A hook's name, or a function that chooses among the names.
            hook_fn: An edit, or a function that is called as `hook_fn(activation, hook=point)`.
            dir: "bwd" gives it the gradient in place of the activation.
            is_permanent: Keep it through `reset_hooks`, unless that has `including_permanent=True`.
            level: A number by which `reset_hooks` can choose it.
            prepend: Run it before the hooks that are already there.

        Raises:
            KeyError: The model has no such hook.

        Examples:
            >>> bridge.add_hook("blocks.6.hook_resid_pre", edits.Add(vector))
        """
        self._context.hooks.add(name, hook_fn, dir, is_permanent, level, prepend)

    def add_perma_hook(self, name: HookTarget, hook_fn: HookFunction, dir: Literal["fwd", "bwd"] = "fwd") -> None:
        """`add_hook` with `is_permanent=True`.

        Examples:
            >>> bridge.add_perma_hook("blocks.0.hook_mlp_out", edits.Scale(0.0))
        """
        self.add_hook(name, hook_fn, dir, is_permanent=True)

    def reset_hooks(
        self,
        clear_contexts: bool = True,
        direction: Literal["fwd", "bwd", "both"] = "both",
        including_permanent: bool = False,
        level: int | None = None,
    ) -> None:
        """Remove hooks. The `with bridge.hooks(...)` blocks of other threads and tasks keep theirs.

        Args:
            clear_contexts: Also empty each hook point's `ctx`.
            direction: "fwd", "bwd" or "both".
            including_permanent: Remove permanent hooks too.
            level: Remove only the hooks that were added with this level.

        Examples:
            >>> bridge.reset_hooks(including_permanent=True)
        """
        self.remove_all_hook_fns(direction, including_permanent, level)
        if clear_contexts:
            self.clear_contexts()

    def remove_all_hook_fns(
        self,
        direction: Literal["fwd", "bwd", "both"] = "both",
        including_permanent: bool = False,
        level: int | None = None,
    ) -> None:
        """`reset_hooks`, without clearing any `ctx`.

        Examples:
            >>> bridge.remove_all_hook_fns("bwd")
        """
        self._context.hooks.remove(direction, including_permanent, level)

    def clear_contexts(self) -> None:
        """Empty the dict `ctx` that each hook point keeps for your hooks.

        Examples:
            >>> bridge.clear_contexts()
        """
        self._context.hooks.clear_contexts()

    @property
    def hook_dict(self) -> dict[str, HookPoint]:
        """The model's hook points, under each of their names. Those of a vision tower are left out."""
        return self._context.hooks.hook_dict()

    def hook_points(self) -> list[HookPoint]:
        """The values of `hook_dict`.

        Examples:
            >>> names = {point.name for point in bridge.hook_points()}
        """
        return list(self.hook_dict.values())

    def get_hook_point(self, hook_name: str) -> HookPoint | None:
        """The hook point of this name, or None.

        Examples:
            >>> point = bridge.get_hook_point("blocks.0.attn.hook_z")
        """
        return self._context.hooks.hook_dict().get(hook_name)

    def get_caching_hooks(
        self,
        names_filter: NamesFilter = None,
        incl_bwd: bool = False,
        device: str | torch.device | None = None,
        remove_batch_dim: bool = False,
        cache: dict[str, torch.Tensor] | None = None,
        pos_slice: SliceInput = None,
    ) -> tuple[dict[str, torch.Tensor], HookList, HookList]:
        """Make Python hooks that fill a dict at each pass. `run_with_cache` is faster.

        Args:
            names_filter: The hooks to keep, as in `run_with_cache`. By default all are, with each module's
                `hook_in` and `hook_out`.
            incl_bwd: Also keep each gradient, under the hook's name and "_grad".
            device: Where the tensors land.
            remove_batch_dim: Drop the batch axis of one prompt.
            cache: A dict of your own to fill.
            pos_slice: Must be None. `record` takes one.

        Returns:
            The dict, the forward hooks and the backward hooks.

        Examples:
            >>> cache, fwd_hooks, _ = bridge.get_caching_hooks("hook_embed")
            >>> logits = bridge.run_with_hooks("Hello", fwd_hooks=fwd_hooks)
            >>> list(cache)
            ['hook_embed']
        """
        if pos_slice is not None:
            raise NotImplementedError("A hook cannot tell where each prompt ends. Pass pos_slice to `bridge.record`.")
        return ready_made.caching_hooks(self._context.names, names_filter, incl_bwd, device, remove_batch_dim, cache)

    def add_caching_hooks(
        self,
        names_filter: NamesFilter = None,
        incl_bwd: bool = False,
        device: str | torch.device | None = None,
        remove_batch_dim: bool = False,
        cache: dict[str, torch.Tensor] | None = None,
    ) -> dict[str, torch.Tensor]:
        """Attach the hooks of `get_caching_hooks` until `reset_hooks`, and return their dict.

        Examples:
            >>> cache = bridge.add_caching_hooks("hook_embed")
        """
        kept, forward, backward = self.get_caching_hooks(names_filter, incl_bwd, device, remove_batch_dim, cache)
        for name, hook in forward:
            self.add_hook(name, hook)
        for name, hook in backward:
            self.add_hook(name, hook, "bwd")
        return kept

    def set_use_attn_result(self, use_attn_result: bool) -> None:
        """Turn `attn.hook_result` on or off. It is each head's own addition to the stream.

        Examples:
            >>> bridge.set_use_attn_result(True)
        """
        self.cfg.use_attn_result = use_attn_result

    def set_use_hook_mlp_in(self, use_hook_mlp_in: bool) -> None:
        """Turn `hook_mlp_in` on or off. It is the MLP's own copy of the stream.

        Examples:
            >>> bridge.set_use_hook_mlp_in(True)
        """
        self.cfg.use_hook_mlp_in = use_hook_mlp_in

    def set_use_attn_in(self, use_attn_in: bool) -> None:
        """Turn `hook_attn_in` on or off. It is each head's own copy of the stream.

        Raises:
            ValueError: `use_split_qkv_input` is on.

        Examples:
            >>> bridge.set_use_attn_in(True)
        """
        if use_attn_in and self.cfg.use_split_qkv_input:
            raise ValueError("use_attn_in excludes use_split_qkv_input. Call set_use_split_qkv_input(False) first.")
        self.cfg.use_attn_in = use_attn_in

    def set_use_split_qkv_input(self, use_split_qkv_input: bool) -> None:
        """Turn `hook_q_input`, `hook_k_input` and `hook_v_input` on or off.

        Raises:
            ValueError: `use_attn_in` is on.

        Examples:
            >>> bridge.set_use_split_qkv_input(True)
        """
        if use_split_qkv_input and self.cfg.use_attn_in:
            raise ValueError("use_split_qkv_input excludes use_attn_in. Call set_use_attn_in(False) first.")
        self.cfg.use_split_qkv_input = use_split_qkv_input

    # --- Text and tokens ---

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The Hugging Face tokenizer, or None on a bridge that takes token ids only."""
        return self._context.backend.tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self._context.backend.tokenizer = tokenizer

    @property
    def processor(self) -> ProcessorMixin | None:
        """The Hugging Face processor that prepares images, or None for a model that takes none. It loads when read."""
        text = self._context.text
        return text.images.processor if text.vision else None

    @processor.setter
    def processor(self, processor: ProcessorMixin) -> None:
        self._context.text.images.processor = processor

    def prepare_multimodal_inputs(self, text: str | list[str], images: Any = None) -> dict[str, Any]:
        """Run the processor, as TransformerLens does. A chat that holds its images needs no such step.

        Args:
            text: One or more prompts, with the model's marker in the place of each image.
            images: A PIL image or a list of them.

        Returns:
            `input_ids`, and the keywords to pass beside them, such as `attention_mask` and `pixel_values`.

        Raises:
            ValueError: The model takes no images.

        Examples:
            >>> inputs = bridge.prepare_multimodal_inputs("<image>What is it?", images=picture)  # doctest: +SKIP
            >>> logits = bridge(inputs.pop("input_ids"), **inputs)  # doctest: +SKIP
        """
        return self._context.text.images.prepared(text, images, self._context.device())

    def to_tokens(
        self,
        input: str | Sequence[str] | Messages | Sequence[Messages],
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        move_to_device: bool = True,
        truncate: bool = True,
        chat_template_kwargs: TemplateKwargs = None,
    ) -> Int[Tensor, "batch pos"]:
        """Turn text or chats into a padded batch of ids.

        Args:
            input: A string, a chat, or a list of either.
            prepend_bos: Whether text gets a BOS token. By default the model's own rule decides.
            padding_side: "left" or "right". By default it is the tokenizer's.
            move_to_device: False leaves the result on the CPU.
            truncate: Cut each row at the context limit.
            chat_template_kwargs: Options for the chat template.

        Raises:
            TypeError: The input holds token ids already.

        Examples:
            >>> bridge.to_tokens(["Hello", "Hello there"], prepend_bos=False).shape
            torch.Size([2, 2])
        """
        tokens = self._context.text.padded_ids(input, prepend_bos, padding_side, truncate, chat_template_kwargs)
        return tokens.to(self.cfg.device) if move_to_device else tokens

    def span_mask(
        self,
        input: Prompts,
        span: Span,
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        chat_template_kwargs: TemplateKwargs = None,
        missing: Missing = "refuse",
    ) -> Bool[Tensor, "batch pos"]:
        """Find a span's tokens. The mask is aligned with `to_tokens(input)`, and is on the model's device.

        Args:
            input: Text, chats or token ids, one or many.
            span: Made by the functions of `spans`.
            prepend_bos: As in `to_tokens`.
            padding_side: As in `to_tokens`.
            chat_template_kwargs: As in `to_tokens`.
            missing: "skip" gives a row of False to a prompt that has no token in the span.

        Raises:
            ValueError: A prompt has no token in the span, or is no chat and the span names a role.

        Examples:
            >>> mask = bridge.span_mask("The Eiffel Tower is tall", spans.text("Eiffel"))
            >>> bridge.to_string(bridge.to_tokens("The Eiffel Tower is tall")[mask])
            ' Eiffel'
        """
        text = self._context.text
        batch = text.batch(input, prepend_bos, padding_side, check=False, chat_template_kwargs=chat_template_kwargs)
        return torch.from_numpy(span_mask(text, batch, as_span(span), missing)).to(self.cfg.device)

    def to_string(self, tokens: Int[Tensor, "*batch pos"] | np.ndarray | Sequence[int]) -> str | list[str]:
        """Turn ids `[pos]` into a string, or ids `[batch, pos]` into a list of strings.

        Raises:
            ValueError: The ids have more than two axes.

        Examples:
            >>> bridge.to_string([15496, 612])
            'Hello there'
        """
        return self._context.text.text_of_rows(tokens)

    def to_str_tokens(
        self,
        input: str | Tensor | np.ndarray | list[Any],
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        chat_template_kwargs: TemplateKwargs = None,
    ) -> list[str] | list[list[str]]:
        """The text of each token of a string, a chat or a row of ids. A list of those gives a list for each.

        The other arguments are those of `to_tokens`.

        Examples:
            >>> bridge.to_str_tokens("Hello there")
            ['<|endoftext|>', 'Hello', ' there']
        """
        return self._context.text.text_of_each_token(input, prepend_bos, padding_side, chat_template_kwargs)

    def to_single_token(self, string: str) -> int:
        """The id of a string that is exactly one token.

        Raises:
            AssertionError: It is not one token.

        Examples:
            >>> bridge.to_single_token(" Paris")
            6342
        """
        return self._context.text.single_id(string)

    def to_single_str_token(self, int_token: int) -> str:
        """The text of one id.

        Examples:
            >>> bridge.to_single_str_token(6342)
            ' Paris'
        """
        return self._context.text.decode([int_token])

    def get_token_position(
        self,
        single_token: str | int | Tensor,
        input: str | Int[Tensor, "*batch pos"],
        mode: Literal["first", "last"] = "first",
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
    ) -> int:
        """Find a token in one prompt.

        Args:
            single_token: Its text or its id.
            input: The prompt's text or ids.
            mode: "first" or "last", for a token that occurs several times.
            prepend_bos: As in `to_tokens`. A BOS token takes position 0.
            padding_side: As in `to_tokens`.

        Raises:
            AssertionError: The token does not occur.

        Examples:
            >>> bridge.get_token_position(" France", "The capital of France is")
            4
        """
        return self._context.text.position_of(single_token, input, mode, prepend_bos, padding_side)

    # --- Weights ---

    # Each is a copy, made on first use, whose edits reach the next call. A missing bias is zeros.
    W_E: Float[Tensor, "d_vocab d_model"] = weight_of("embed")
    W_pos: Float[Tensor, "n_ctx d_model"] = weight_of("pos_embed")
    W_U: Float[Tensor, "d_model d_vocab"] = weight_of("unembed")
    b_U: Float[Tensor, " d_vocab"] = weight_of("unembed")
    W_Q: Float[Tensor, "layer head d_model d_head"] = weight_of("blocks.*.attn")
    W_K: Float[Tensor, "layer kv_head d_model d_head"] = weight_of("blocks.*.attn")
    W_V: Float[Tensor, "layer kv_head d_model d_head"] = weight_of("blocks.*.attn")
    W_O: Float[Tensor, "layer head d_head d_model"] = weight_of("blocks.*.attn")
    b_Q: Float[Tensor, "layer head d_head"] = weight_of("blocks.*.attn")
    b_K: Float[Tensor, "layer kv_head d_head"] = weight_of("blocks.*.attn")
    b_V: Float[Tensor, "layer kv_head d_head"] = weight_of("blocks.*.attn")
    b_O: Float[Tensor, "layer d_model"] = weight_of("blocks.*.attn")
    W_in: Float[Tensor, "layer d_model d_mlp"] = weight_of("blocks.*.mlp")
    W_out: Float[Tensor, "layer d_mlp d_model"] = weight_of("blocks.*.mlp")
    b_in: Float[Tensor, "layer d_mlp"] = weight_of("blocks.*.mlp")
    b_out: Float[Tensor, "layer d_model"] = weight_of("blocks.*.mlp")

    @property
    def W_gate(self) -> Float[Tensor, "layer d_model d_mlp"] | None:
        """The MLPs' gates, or None in a model that has none."""
        weights = self._context.weights
        if "blocks.0.mlp.W_gate" not in weights:
            return None
        return weights.get("blocks.*.mlp.W_gate")

    @W_gate.setter
    def W_gate(self, value: Float[Tensor, "layer d_model d_mlp"]) -> None:
        self._context.weights.assign("blocks.*.mlp.W_gate", value)

    @property
    def W_E_pos(self) -> Float[Tensor, "d_vocab+n_ctx d_model"]:
        """`W_E` and `W_pos`, one after the other."""
        return torch.cat([self.W_E, self.W_pos])

    @property
    def QK(self) -> FactoredMatrix:
        """`W_Q @ W_K.T` as a factored matrix, `[layer, head, d_model, d_model]`."""
        return derived.query_key_circuit(self.W_Q, self.W_K)

    @property
    def OV(self) -> FactoredMatrix:
        """`W_V @ W_O` as a factored matrix, `[layer, head, d_model, d_model]`."""
        return derived.output_value_circuit(self.W_V, self.W_O)

    def reset_weights(self) -> None:
        """Undo every edit of the weights, in the engine and in the tensors that you hold.

        Examples:
            >>> bridge.blocks[3].mlp.W_out.data *= 0.5
            >>> halved = bridge("Hello")
            >>> bridge.reset_weights()
        """
        self._context.weights.reset()

    def parameters(self, recurse: bool = True) -> Iterator[Tensor]:
        """The weights of `named_parameters`.

        Examples:
            >>> sum(weight.numel() for weight in bridge.parameters())
            124439808
        """
        return (weight for _, weight in self.named_parameters(recurse=recurse))

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The model's own weights, by TransformerLens' names. They are frozen, and copied only when values are used.

        The arguments are those of `torch.nn.Module`.

        Examples:
            >>> shapes = {name: weight.shape for name, weight in bridge.named_parameters()}
        """
        return self._context.weights.named_parameters("", prefix, recurse, remove_duplicate)

    def tl_parameters(self) -> dict[str, Tensor]:
        """Every weight by name, with zeros for the biases that the model lacks. This copies the whole model.

        Examples:
            >>> bridge.tl_parameters()["blocks.0.attn.W_O"].shape
            torch.Size([12, 64, 768])
        """
        return dict(self.tl_named_parameters())

    def tl_named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """The items of `tl_parameters`, one at a time.

        Examples:
            >>> name, weight = next(bridge.tl_named_parameters())
        """
        return ((name, self._context.weights.get(name)) for name in self._context.weights.names())

    def get_params(self) -> dict[str, torch.Tensor]:
        """Another name for `tl_parameters`.

        Examples:
            >>> W_E = bridge.get_params()["embed.W_E"]
        """
        return self.tl_parameters()

    def tokens_to_residual_directions(self, tokens: str | int | Int[Tensor, "..."]) -> Float[Tensor, "... d_model"]:
        """A copy of `W_U`'s columns for a token's text, its id, or a tensor of ids. One token gives `[d_model]`.

        Examples:
            >>> bridge.tokens_to_residual_directions(" Paris").shape
            torch.Size([768])
        """
        if isinstance(tokens, str):
            tokens = self.to_single_token(tokens)
        return derived.residual_directions(self.W_U, torch.as_tensor(tokens))

    def accumulated_bias(
        self, layer: int, mlp_input: bool = False, include_mlp_biases: bool = True
    ) -> Float[Tensor, " d_model"]:
        """The sum of the output biases that have been added to the stream so far.

        Args:
            layer: Count the blocks before this one.
            mlp_input: Count this block's attention too.
            include_mlp_biases: False counts attention alone.

        Raises:
            IndexError: The model has no such layer.

        Examples:
            >>> bias = bridge.accumulated_bias(6)
        """
        return derived.accumulated_bias(self.cfg, list(self.blocks), layer, mlp_input, include_mlp_biases)

    def _get_block_variant_bias(self, block: Any) -> Tensor | None:
        # ActivationCache calls this by name.
        return derived.attention_bias(block)

    def all_composition_scores(self, mode: Literal["Q", "K", "V"]) -> CompositionScores:
        """How much each head's output feeds each later head.

        Args:
            mode: "Q", "K" or "V": the later head's queries, keys or values.

        Returns:
            TransformerLens' object, whose `scores` are `[layer, head, layer, head]`.

        Examples:
            >>> scores = bridge.all_composition_scores("K").scores  # doctest: +SKIP
        """
        if mode == "Q":
            reader = self.QK
        elif mode == "K":
            reader = self.QK.T
        elif mode == "V":
            reader = self.OV
        else:
            raise ValueError(f"mode must be 'Q', 'K' or 'V', not {mode!r}.")
        scores = derived.composition_with_later_layers(self.OV, reader)
        return CompositionScores(scores, list(range(self.cfg.n_layers)), self.all_head_labels)

    def enable_compatibility_mode(
        self,
        disable_warnings: bool = False,
        no_processing: bool = False,
        fold_ln: bool = True,
        center_writing_weights: bool = True,
        center_unembed: bool = True,
        fold_value_biases: bool = True,
        refactor_factored_attn_matrices: bool = False,
    ) -> None:
        """Give activations, edits and weights the meaning that they have in HookedTransformer.

        Calling it again replaces the flags. A step that would change what the model computes is left out.

        Args:
            disable_warnings: Do not warn of such steps.
            no_processing: Turn all the flags below off.
            fold_ln: Move each norm's gain and bias into the weights that read it.
            center_writing_weights: Give everything that is added to the stream a mean of zero.
            center_unembed: Give each position's logits a mean of zero.
            fold_value_biases: Move `b_V` into `b_O`.
            refactor_factored_attn_matrices: Factor each head's QK and OV circuits by their singular vectors. The model
                must have no rotary embedding.

        Examples:
            >>> bridge.enable_compatibility_mode()
            >>> bool(bridge.W_U.mean(dim=-1).abs().max() < 1e-5)
            True
        """
        wanted = Processing(
            fold_ln=fold_ln,
            center_writing_weights=center_writing_weights,
            center_unembed=center_unembed,
            fold_value_biases=fold_value_biases,
            refactor_factored_attn_matrices=refactor_factored_attn_matrices,
            compatibility_mode=True,
        )
        if no_processing:
            wanted = Processing(compatibility_mode=True)
        self._context = self._context.with_processing(wanted, warn=not disable_warnings)

    def process_weights(
        self,
        verbose: bool = False,
        fold_ln: bool = True,
        center_writing_weights: bool = True,
        center_unembed: bool = True,
        fold_value_biases: bool = True,
        refactor_factored_attn_matrices: bool = False,
    ) -> None:
        """Process the weights as `enable_compatibility_mode` does, with the same flags.

        That method also shows masked attention scores as -inf, and this one leaves them as they are. With `verbose`, it
        prints whether each step is on.

        Examples:
            >>> bridge.process_weights(center_unembed=False)
        """
        wanted = Processing(
            fold_ln=fold_ln,
            center_writing_weights=center_writing_weights,
            center_unembed=center_unembed,
            fold_value_biases=fold_value_biases,
            refactor_factored_attn_matrices=refactor_factored_attn_matrices,
            compatibility_mode=self.compatibility_mode,
        )
        self._context = self._context.with_processing(wanted, warn=True)
        if verbose:
            print(self._context.processing)

    @property
    def compatibility_mode(self) -> bool:
        """Whether `enable_compatibility_mode` has been called."""
        return self._context.processing.compatibility_mode

    @property
    def _weights_processed(self) -> bool:
        # JacobianLens reads this by name.
        return self._context.processing.changes_weights()

    # --- Sparse autoencoders ---

    def add_sae(
        self, sae: "SAE", use_error_term: bool | None = None, exclude_special_tokens: bool | list[int] = False
    ) -> None:
        """Attach an SAE or a transcoder until `reset_saes`, in place of any other at its hook.

        Args:
            sae: One of SAELens'. Its config names its hook.
            use_error_term: Add what the SAE fails to reconstruct, so that only hooks on its features change the model.
                None takes the SAE's own setting.
            exclude_special_tokens: Keep the model's own value at the tokenizer's special tokens, or at these ids.

        Raises:
            KeyError: The model lacks the SAE's hook.

        Examples:
            >>> bridge.add_sae(sae, use_error_term=True)
        """
        attaching.attach(self._context, sae, use_error_term, exclude_special_tokens)

    def reset_saes(self, act_names: str | list[str] | None = None) -> None:
        """Detach the SAEs that read the hooks `act_names`, or all of them.

        Raises:
            ValueError: One of the hooks has no SAE.

        Examples:
            >>> bridge.reset_saes()
        """
        attaching.detach(self._context, act_names)

    @contextmanager
    def saes(
        self,
        saes: SAEs = (),
        reset_saes_end: bool = True,
        use_error_term: bool | None = None,
        exclude_special_tokens: bool | list[int] = False,
    ) -> Iterator[Self]:
        """Attach SAEs for the length of a `with` block, for this thread or task and the tasks made inside it.

        Args:
            saes: One SAE or several. Any that they replace come back at the end.
            reset_saes_end: False leaves them attached, as `add_sae` does.
            use_error_term: As in `add_sae`.
            exclude_special_tokens: As in `add_sae`.

        Raises:
            ValueError: Two of them are for one hook.

        Examples:
            >>> with bridge.saes([sae], use_error_term=True):
            ...     text = bridge.generate("I think", max_new_tokens=2)
        """
        with attaching.attached_for_block(
            self._context, saes, reset_saes_end, use_error_term, exclude_special_tokens, is_private=False
        ):
            yield self

    def run_with_saes(
        self,
        *model_args: Any,
        saes: SAEs = (),
        reset_saes_end: bool = True,
        use_error_term: bool | None = None,
        exclude_special_tokens: bool | list[int] = False,
        **model_kwargs: Any,
    ) -> ModelOutput:
        """`forward`, inside `bridge.saes(...)`. It takes the arguments of both.

        Examples:
            >>> loss = bridge.run_with_saes(tokens, saes=[sae], return_type="loss")
        """
        with attaching.attached_for_block(self._context, saes, reset_saes_end, use_error_term, exclude_special_tokens):
            return self.forward(*model_args, **model_kwargs)

    def run_with_cache_with_saes(
        self,
        *model_args: Any,
        saes: SAEs = (),
        reset_saes_end: bool = True,
        use_error_term: bool | None = None,
        exclude_special_tokens: bool | list[int] = False,
        return_cache_object: bool = True,
        remove_batch_dim: bool = False,
        **kwargs: Any,
    ) -> CacheOutput:
        """`run_with_cache`, inside `bridge.saes(...)`. It takes the arguments of both, and can keep the SAEs' hooks.

        Examples:
            >>> features = bridge.get_sae_hook_name(sae)
            >>> _, cache = bridge.run_with_cache_with_saes(tokens, saes=[sae], names_filter=features)
        """
        with attaching.attached_for_block(self._context, saes, reset_saes_end, use_error_term, exclude_special_tokens):
            kwargs.update(return_cache_object=return_cache_object, remove_batch_dim=remove_batch_dim)
            return self.run_with_cache(*model_args, **kwargs)

    def run_with_hooks_with_saes(
        self,
        *model_args: Any,
        saes: SAEs = (),
        reset_saes_end: bool = True,
        use_error_term: bool | None = None,
        exclude_special_tokens: bool | list[int] = False,
        fwd_hooks: HookList = (),
        bwd_hooks: HookList = (),
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
        **model_kwargs: Any,
    ) -> ModelOutput:
        """`run_with_hooks`, inside `bridge.saes(...)`. It takes the arguments of both, and can edit the features.

        Examples:
            >>> halved = [(bridge.get_sae_hook_name(sae), edits.Scale(0.5))]
            >>> logits = bridge.run_with_hooks_with_saes(tokens, saes=[sae], fwd_hooks=halved)
        """
        with attaching.attached_for_block(self._context, saes, reset_saes_end, use_error_term, exclude_special_tokens):
            model_kwargs.update(
                fwd_hooks=fwd_hooks, bwd_hooks=bwd_hooks, reset_hooks_end=reset_hooks_end, clear_contexts=clear_contexts
            )
            return self.run_with_hooks(*model_args, **model_kwargs)

    def get_sae_hook_name(self, sae: "SAE", internal: str = "hook_sae_acts_post") -> str:
        """The name that one of an SAE's hooks has on this bridge, once the SAE is attached.

        Args:
            sae: An SAE or a transcoder of SAELens.
            internal: The hook inside it. The default holds the features, `[batch, pos, d_sae]`.

        Examples:
            >>> features = bridge.get_sae_hook_name(sae)
        """
        return attaching.inner_hook_name(self._context, sae, internal)

    @property
    def acts_to_saes(self) -> dict[str, "SAE"]:
        """The attached SAEs, by the name of the hook that each reads."""
        return {each.hook_name: each.sae for each in self._context.hooks.saes.attached()}

    # --- A whole corpus ---

    def iter_activations(
        self,
        texts: Iterable[Any],
        names_filter: NamesFilter = None,
        *,
        pool: Pool = None,
        pack: int | None = None,
        max_length: int | None = None,
        too_long: TooLong = "refuse",
        prepend_bos: bool | None = None,
        batch_tokens: int | None = None,
        device: Device = "cpu",
        chat_template_kwargs: TemplateKwargs = None,
        readouts: Readouts = None,
        lora: str | Path | None = None,
        positions: Where = None,
        missing: Missing = "refuse",
    ) -> Generator[ActivationBatch, None, None]:
        """Stream the activations of a corpus of any size. The engine works ahead of your loop.

        Args:
            texts: Any iterable of texts, lists of ids or chats, such as a `Texts`.
            names_filter: The hooks to keep. Scores, patterns and logits are refused.
            pool: "mean", "max" or "last" keeps one vector for each prompt.
            pack: Join all the texts end to end, and cut that into prompts of this many tokens.
            max_length: The most tokens in a prompt. By default it is the context limit.
            too_long: What becomes of a longer row: "refuse", "truncate", "split" or "skip".
            prepend_bos: As in `to_tokens`.
            batch_tokens: The most tokens in a batch. By default it is what the engine runs in one step, or fewer if
                their activations would pass 256 MiB.
            device: Where the activations land.
            chat_template_kwargs: Options for the chat template.
            readouts: Results to keep beside the hooks, or with no `names_filter` in their place.
            lora: One LoRA adapter's folder or name, for every prompt.
            positions: The tokens to keep or to pool: a span, or indices in each prompt. By default, all.
            missing: What becomes of a row that has none of them: "refuse" or "skip".

        Returns:
            A generator of `ActivationBatch`, in the input's order. Closing it cancels the work ahead.

        Raises:
            ValueError: A row is too long, or a hook cannot be streamed.

        Examples:
            >>> for batch in bridge.iter_activations(texts, "blocks.6.hook_resid_post", pack=128):
            ...     train(batch["blocks.6.hook_resid_post"])
        """
        require_rows(texts)
        stream = ActivationStream(self._context, names_filter, readouts, pool, batch_tokens, device, lora)
        choice = TokenChoice.of(self._context, positions, missing)
        tokenization = Tokenization(
            self._context.text, prepend_bos, max_length, too_long, pack, chat_template_kwargs, choice
        )
        prompts = tokenization.prompts(texts)
        return stream.run(stream.batching.batches(prompts))

    def harvest(
        self,
        texts: Iterable[Any],
        out_dir: str | Path,
        names_filter: NamesFilter = None,
        *,
        pool: Pool = None,
        pack: int | None = None,
        max_length: int | None = None,
        too_long: TooLong = "refuse",
        prepend_bos: bool | None = None,
        batch_tokens: int | None = None,
        shard_tokens: int | None = None,
        verbose: bool = True,
        chat_template_kwargs: TemplateKwargs = None,
        readouts: Readouts = None,
        lora: str | Path | None = None,
        positions: Where = None,
        missing: Missing = "refuse",
    ) -> Harvest:
        """Write a corpus' activations to safetensors shards. The same call resumes after an interruption.

        Args:
            texts: As in `iter_activations`.
            out_dir: A new or empty folder, or one with an unfinished harvest.
            names_filter: As in `iter_activations`.
            pool: As in `iter_activations`.
            pack: As in `iter_activations`.
            max_length: As in `iter_activations`.
            too_long: As in `iter_activations`.
            prepend_bos: As in `iter_activations`.
            batch_tokens: As in `iter_activations`.
            shard_tokens: The most tokens in a shard. By default a shard has up to 512 MiB or 262,144 tokens.
            verbose: Print an estimate of the size, and show a progress bar.
            chat_template_kwargs: As in `iter_activations`.
            readouts: As in `iter_activations`.
            lora: As in `iter_activations`. The manifest records it.
            positions: As in `iter_activations`.
            missing: As in `iter_activations`.

        Returns:
            The finished `Harvest`, open for reading.

        Raises:
            ValueError: The folder's harvest was made with another model, input or setting, which the message names.

        Examples:
            >>> harvest = bridge.harvest(texts, "out/", "blocks.6.hook_resid_post", pool="last")
            >>> harvest[:]["blocks.6.hook_resid_post"].shape
            torch.Size([2, 768])
        """
        require_rows(texts)
        folder = Path(out_dir).expanduser()
        make_stream = partial(ActivationStream, self._context, names_filter, readouts, pool, batch_tokens, "cpu", lora)
        stream = make_stream()
        choice = TokenChoice.of(self._context, positions, missing)
        tokenization = Tokenization(
            self._context.text, prepend_bos, max_length, too_long, pack, chat_template_kwargs, choice
        )
        make_older_stream = partial(make_stream, as_in_0_2=True)
        harvester = BridgeHarvester(stream, tokenization).continuing(folder, make_older_stream)
        return write_harvest(harvester, texts, folder, shard_tokens, verbose)

    def top_activations(
        self,
        texts: Iterable[Any],
        readout: Readout,
        k: int = 20,
        *,
        context: int = 8,
        from_position: int = 0,
        pack: int | None = None,
        max_length: int | None = None,
        too_long: TooLong = "refuse",
        prepend_bos: bool | None = None,
        batch_tokens: int | None = None,
        chat_template_kwargs: TemplateKwargs = None,
        lora: str | Path | None = None,
        positions: Where = None,
        missing: Missing = "refuse",
    ) -> TopActivations:
        """Find the tokens of a corpus at which each feature or probe is strongest.

        Memory does not grow with the corpus.

        Args:
            texts: As in `iter_activations`.
            readout: The probes or features to search for. Every active feature counts, whatever its `top_k`.
            k: How many examples each gets.
            context: How many tokens are kept on either side of an example.
            from_position: Earlier positions do not count, so 1 leaves out BOS.
            pack: As in `iter_activations`.
            max_length: As in `iter_activations`.
            too_long: As in `iter_activations`.
            prepend_bos: As in `iter_activations`.
            batch_tokens: As in `iter_activations`.
            chat_template_kwargs: As in `iter_activations`.
            lora: As in `iter_activations`.
            positions: Only these tokens can be examples. The context around one still shows the others.
            missing: As in `iter_activations`.

        Returns:
            A `TopActivations`, whose `examples` gives those of one feature or probe.

        Raises:
            TypeError: `readout` is not one readout.

        Examples:
            >>> top = bridge.top_activations(texts, readouts.Linear("blocks.6.hook_resid_post", vector), k=3)
            >>> for example in top.examples(0):
            ...     print(f"{example.before}[{example.token}]{example.after}")
        """
        require_rows(texts)
        choice = TokenChoice.of(self._context, positions, missing)
        tokenization = Tokenization(
            self._context.text, prepend_bos, max_length, too_long, pack, chat_template_kwargs, choice
        )
        return search_corpus(
            self._context,
            texts,
            tokenization,
            readout,
            k=k,
            n_around=context,
            from_position=from_position,
            batch_tokens=batch_tokens,
            lora=lora,
        )

    # --- The model's structure ---

    @property
    def config(self) -> PretrainedConfig:
        """A copy of the checkpoint's Hugging Face config."""
        return copy.deepcopy(self._context.backend.hf_config)

    @property
    def n_params_total(self) -> int:
        """How many parameters the Hugging Face model has."""
        return structure.count_parameters(self.config)

    @property
    def all_head_labels(self) -> list[str]:
        """Names such as "L3H7", layer by layer."""
        return [f"L{layer}H{head}" for layer in range(self.cfg.n_layers) for head in range(self.cfg.n_heads)]

    def layer_types(self) -> list[str]:
        """What each block holds beside its norms, such as "attn+mlp".

        Examples:
            >>> bridge.layer_types()[0]
            'attn+mlp'
        """
        return [structure.layer_type(self.block_submodules(layer)) for layer in range(self.cfg.n_layers)]

    def block_submodules(self, layer_idx: int) -> list[str]:
        """The names of a block's parts. Attention that has no heads is "linear_attn".

        Examples:
            >>> bridge.block_submodules(0)
            ['attn', 'mlp', 'ln1', 'ln2']
        """
        layer = range(self.cfg.n_layers)[layer_idx]
        return structure.parts_of_block(self._context, self.blocks[layer], layer)

    def blocks_with(self, submodule: str) -> list[tuple[int, nn.Module]]:
        """The number and the module of each block that has this part.

        Examples:
            >>> len(bridge.blocks_with("attn"))
            12
        """
        return [(layer, block) for layer, block in enumerate(self.blocks) if submodule in self.block_submodules(layer)]

    @property
    def mod_dict(self) -> dict[str, nn.Module]:
        """The bridge's modules and hook points, by name."""
        return structure.modules_by_name(self._modules) | self._context.hooks.hook_dict()

    @property
    def adapter(self) -> Adapter:
        """What TransformerLens' tools ask of an architecture's adapter."""
        return Adapter(self._context, self._modules)
