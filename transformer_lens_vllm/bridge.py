"""The class that users boot and call."""

import weakref
from collections.abc import Generator, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from transformer_lens.utilities import SliceInput
from transformers import PreTrainedTokenizerBase

from ._utils.checks import check_int
from ._utils.memory import return_free_memory
from ._utils.tensors import dtype_name
from .harvest.batches import ActivationBatch
from .harvest.prompts import TooLong, require_rows
from .harvest.reader import Harvest
from .harvest.stream import ActivationStream, Pool
from .harvest.tokenization import Tokenization
from .harvest.writer import write_harvest
from .lens import tl_internals
from .lens.calls.methods import RunMethods
from .lens.config import make_cfg, official_name
from .lens.context import BridgeContext, Device
from .lens.coverage import Coverage
from .lens.hooks.names import NamesFilter
from .lens.hooks.registry import refuse_backward
from .lens.recorder import Recorder, RecordRequest
from .lens.sealed import refuse_change
from .lens.weights.methods import WeightMethods
from .lens.weights.processing import Processing
from .lens.weights.store import WeightStore
from .lens.weights.views import EmbedView, NormView, UnembedView, make_views
from .protocol.backend import Backend, StepCounts
from .protocol.logits import Unembedding

_MODULES = ("embed", "pos_embed", "hook_embed", "hook_pos_embed", "blocks", "ln_final", "unembed")


class VLLMBridge(RunMethods, WeightMethods):
    """A language model on vLLM's engine, with TransformerLens' interface.

    >>> bridge = VLLMBridge.from_pretrained("gpt2")
    >>> logits, cache = bridge.run_with_cache("The capital of France is")
    >>> cache["pattern", 5].shape
    torch.Size([1, 12, 6, 6])
    """

    embed: EmbedView
    ln_final: NormView
    unembed: UnembedView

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
        **vllm_options: Any,
    ) -> Self:
        """Boot an engine, and check that every hook is where the overlay says.

        `dtype` is float32 by default, as in TransformerLens; "bfloat16" is what makes a GPU fast.
        Other keywords go to vLLM.

        >>> bridge = VLLMBridge.from_pretrained(  # doctest: +SKIP
        ...     "meta-llama/Llama-3.1-70B", dtype="bfloat16", tensor_parallel_size=4
        ... )
        """
        # Nothing else here needs vLLM.
        from .engine.backend import LocalBackend

        if n_ctx is not None and vllm_options.setdefault("max_model_len", check_int("n_ctx", n_ctx, 2)) != n_ctx:
            raise ValueError("n_ctx and max_model_len are the same setting. Pass one.")
        backend = LocalBackend(official_name(model_name), overlay, device, tokenizer, {**vllm_options, "dtype": dtype})
        try:
            return cls(backend)
        except BaseException:
            backend.close()
            raise

    def __init__(self, backend: Backend) -> None:
        """Use `from_pretrained`."""
        self.cfg, self._architecture = make_cfg(backend)
        if backend.tokenizer is not None:
            backend.tokenizer = tl_internals.configure_tokenizer(backend.tokenizer, self.cfg)
        self._context = BridgeContext.create(self, backend, self.cfg)
        self._coverage = Coverage(backend.info)
        self.hook_dict = self._context.hooks.points
        views = make_views(self, backend.info)
        self.__dict__.update(views)
        self.mod_dict = {
            path: module for name, view in views.items() for path, module in view.named_modules(prefix=name)
        } | self.hook_dict
        weakref.finalize(self, backend.close, wait=False).atexit = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _MODULES:
            raise refuse_change(name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name in _MODULES:
            raise refuse_change(name)
        super().__delattr__(name)

    def __repr__(self) -> str:
        cfg, ranks = self.cfg, self._context.info.ranks
        facts = [
            repr(cfg.model_name),
            f"{cfg.n_layers} layers",
            f"d_model={cfg.d_model}",
            dtype_name(cfg.dtype),
            cfg.device,
        ]
        if len(ranks) > 1:
            facts.append(f"tp={ranks[-1].tp_rank + 1} pp={ranks[-1].pp_rank + 1}")
        facts += ["compatibility mode"] * self.compatibility_mode + ["closed"] * self._context.backend.is_closed()
        return f"VLLMBridge({', '.join(facts)})"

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
        """Shut the engine down and give its memory back. Caches that it returned stay valid."""
        context = self._context
        context.backend.close()
        context.weights = WeightStore(context.backend, context.processing)
        return_free_memory()

    @property
    def coverage(self) -> Coverage:
        """Which hook fired on which rank during the boot check."""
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

    @property
    def compatibility_mode(self) -> bool:
        return self._context.processing.compatibility_mode

    @property
    def adapter(self) -> Unembedding:
        return self._context.unembedding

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
        """Give activations, edits and weights the meaning that they have under HookedTransformer's processed weights.

        Calling it again replaces the flags.
        """
        if refactor_factored_attn_matrices:
            raise NotImplementedError(
                "refactor_factored_attn_matrices is not supported. Use `bridge.OV.svd()` and `bridge.QK.svd()`."
            )
        flags = () if no_processing else (fold_ln, center_writing_weights, center_unembed, fold_value_biases)
        wanted = replace(Processing(*flags), compatibility_mode=True)
        processing = wanted.possible_on(self._context.info, self._architecture, warn=not disable_warnings)
        self._context = self._context.with_processing(processing)
        self.cfg.layer_norm_folding = processing.fold_ln

    def record(self, names_filter: NamesFilter, pos_slice: SliceInput = None, device: Device = "cpu") -> Recorder:
        """Keep these hooks' activations from every later call, blocking or async, request by request.

        >>> with bridge.record("blocks.6.hook_resid_post", pos_slice=-1) as recorder:
        ...     await asyncio.gather(*(bridge.agenerate(prompt) for prompt in prompts))
        >>> recorder.collect()[0].activations
        """
        recorders = self._context.recorders

        def detach(recorder: Recorder) -> None:
            with suppress(ValueError):
                recorders.remove(recorder)

        recorder = Recorder(
            RecordRequest(self._context.names.select(names_filter), pos_slice, self._context.device(device)), detach
        )
        recorders.append(recorder)
        return recorder

    def iter_activations(
        self,
        texts: Iterable[Any],
        names_filter: NamesFilter,
        *,
        pool: Pool = None,
        pack: int | None = None,
        max_length: int | None = None,
        too_long: TooLong = "refuse",
        prepend_bos: bool | None = None,
        batch_tokens: int | None = None,
        device: Device = "cpu",
    ) -> Generator[ActivationBatch, None, None]:
        """Stream the activations of any number of texts, id lists or chats. The engine works ahead of the loop.

        `pool` keeps one vector for each prompt. `pack` joins the rows and cuts them into contexts of that length.
        `too_long` says what becomes of a row over `max_length`, which is the context limit by default.

        >>> for batch in bridge.iter_activations(texts, "blocks.6.hook_resid_post", pack=128):
        ...     train(batch["blocks.6.hook_resid_post"])
        """
        require_rows(texts)
        stream = ActivationStream(self._context, names_filter, pool, batch_tokens, device)
        return stream.run(
            stream.batches(Tokenization(self._context, prepend_bos, max_length, too_long, pack).prompts(texts))
        )

    def harvest(
        self,
        texts: Iterable[Any],
        out_dir: str | Path,
        names_filter: NamesFilter,
        *,
        pool: Pool = None,
        pack: int | None = None,
        max_length: int | None = None,
        too_long: TooLong = "refuse",
        prepend_bos: bool | None = None,
        batch_tokens: int | None = None,
        shard_tokens: int | None = None,
        verbose: bool = True,
    ) -> Harvest:
        """Write what `iter_activations` yields to safetensors shards. The same call resumes after an interruption.

        >>> harvest = bridge.harvest(texts, "out/", "blocks.6.hook_resid_post", pool="last")
        >>> harvest[:]["blocks.6.hook_resid_post"].shape == (len(texts), bridge.cfg.d_model)
        True
        """
        require_rows(texts)
        stream = ActivationStream(self._context, names_filter, pool, batch_tokens, "cpu")
        tokenization = Tokenization(self._context, prepend_bos, max_length, too_long, pack)
        return write_harvest(stream, tokenization, texts, Path(out_dir).expanduser(), shard_tokens, verbose)

    def to(self, device: str | torch.device) -> Self:
        """Accepts the device that the engine is on, which cannot move."""
        if isinstance(device, torch.dtype) or self._context.device(device) != self._context.device():
            raise NotImplementedError(
                f"The engine stays on {self.cfg.device} in {self.cfg.dtype}. Boot another bridge."
            )
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: int | torch.device | None = None) -> Self:
        return self.to(f"cuda:{device}" if isinstance(device, int) else device or "cuda")

    def eval(self) -> Self:
        """The engine is always in evaluation mode."""
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            raise refuse_backward("requires_grad_(True)")
        return self
