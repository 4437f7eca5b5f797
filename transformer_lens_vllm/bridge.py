"""The facade."""

import os
import weakref
from collections.abc import Generator, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, Self

import torch

from .engine.requirements import import_vllm

import_vllm()

from .engine.coverage import Coverage
from .engine.engine import Engine
from .engine.options import device_type
from .harvest.batches import ActivationBatch
from .harvest.prompts import Tokenization, TooLong, require_rows
from .harvest.reader import Harvest
from .harvest.stream import Pool, Stream
from .harvest.writer import write_harvest
from .lens.call import Device, Lens
from .lens.config import lacks_tokenizer_files, load_tokenizer, make_cfg, official_name
from .lens.hooks import refuse_backward
from .lens.logits import Unembedding
from .lens.names import Names, NamesFilter
from .lens.processing import Processing
from .lens.recorder import Recorder
from .lens.running import Running
from .lens.sealed import refuse_change
from .lens.views import make_views
from .lens.weights import WeightStore
from .plan.numbers import whole
from .plan.report import StepCounts
from .plan.wire import dtype_name

_MODULES = ("embed", "pos_embed", "hook_embed", "hook_pos_embed", "blocks", "ln_final", "unembed")


class VLLMBridge(Running):
    """A language model on vLLM's engine, with TransformerLens' interface.

    >>> bridge = VLLMBridge.from_pretrained("gpt2")
    >>> logits, cache = bridge.run_with_cache("The capital of France is")
    >>> cache["pattern", 5].shape
    torch.Size([1, 12, 6, 6])
    """

    embed: Any
    ln_final: Any
    unembed: Any

    @classmethod
    def from_pretrained(
        cls,
        model_name: str | Path,
        *,
        dtype: str | torch.dtype | None = None,
        overlay: str | Path | None = None,
        device: Device = None,
        tokenizer: Any = None,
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
        name = official_name(model_name)
        if device is not None and torch.device(device) not in (
            torch.device(device_type()),
            torch.device(device_type(), 0),
        ):
            raise ValueError(
                f"This vLLM runs on {device_type()!r}, not {device!r}. Choose GPUs with CUDA_VISIBLE_DEVICES."
            )
        if n_ctx is not None and vllm_options.setdefault("max_model_len", whole("n_ctx", n_ctx, 2)) != n_ctx:
            raise ValueError("n_ctx and max_model_len are the same setting. Pass one.")
        if isinstance(tokenizer, str | Path):
            vllm_options["tokenizer"], tokenizer = os.path.expanduser(tokenizer), None
        elif tokenizer is not None:
            vllm_options["skip_tokenizer_init"] = True
        elif lacks_tokenizer_files(name):
            # vLLM would load one, and for some families fail.
            vllm_options.setdefault("skip_tokenizer_init", True)
        engine = Engine(name, overlay, {**vllm_options, "dtype": dtype})
        try:
            return cls(engine, name, tokenizer)
        except BaseException:
            engine.close()
            raise

    def __init__(self, engine: Engine, name: str, tokenizer: Any) -> None:
        """Use `from_pretrained`."""
        self._engine = engine
        self.cfg, self._architecture = make_cfg(engine, name)
        self.tokenizer, self._why_no_tokenizer = load_tokenizer(engine, self.cfg, tokenizer)
        self._init_hooks(Names(engine.catalogue, self.cfg))
        raw = Processing()
        self._lens = Lens(engine, self.cfg, self._names, raw, WeightStore(engine, raw), Unembedding(engine, False))
        views = make_views(self, engine.catalogue)
        self.__dict__.update(views)
        self.mod_dict = {
            path: module for name, view in views.items() for path, module in view.named_modules(prefix=name)
        } | self.hook_dict
        weakref.finalize(self, engine.close, wait=False).atexit = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _MODULES:
            raise refuse_change(name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name in _MODULES:
            raise refuse_change(name)
        super().__delattr__(name)

    def __repr__(self) -> str:
        cfg, parallel = self.cfg, self._engine.config.parallel_config
        facts = [
            repr(cfg.model_name),
            f"{cfg.n_layers} layers",
            f"d_model={cfg.d_model}",
            dtype_name(cfg.dtype),
            cfg.device,
        ]
        if parallel.world_size > 1:
            facts.append(f"tp={parallel.tensor_parallel_size} pp={parallel.pipeline_parallel_size}")
        facts += ["compatibility mode"] * self.compatibility_mode + ["closed"] * self._engine.is_stopped()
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
        self._engine.refuse_reentry()
        self._lens.unembedding.release()
        self._lens.weights = WeightStore(self._engine, self._lens.processing)
        self._engine.close()

    @property
    def coverage(self) -> Coverage:
        """Which hook fired on which rank during the boot check."""
        return self._engine.coverage

    @property
    def step_counts(self) -> StepCounts:
        """How many steps since boot replayed a CUDA graph, ran eagerly or left early, and how many tokens ran."""
        return self._engine.step_counts()

    @property
    def early_exit(self) -> bool:
        """Whether a call that needs only lower layers may skip the upper ones. It can be set at any time."""
        return self._lens.early_exit

    @early_exit.setter
    def early_exit(self, allowed: bool) -> None:
        self._lens.early_exit = allowed

    @property
    def compatibility_mode(self) -> bool:
        return self._lens.processing.compatibility_mode

    @property
    def adapter(self) -> Unembedding:
        return self._lens.unembedding

    @property
    def _weights(self) -> WeightStore:  # type: ignore[override]
        return self._lens.weights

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
        engine = self._engine
        wanted = replace(Processing(*flags), compatibility_mode=True)
        processing = wanted.possible_on(engine.catalogue, self._architecture, warn=not disable_warnings)
        self._lens.unembedding.release()
        weights, unembedding = WeightStore(engine, processing), Unembedding(engine, processing.center_unembed)
        self._lens = replace(self._lens, processing=processing, weights=weights, unembedding=unembedding)
        self.cfg.layer_norm_folding = processing.fold_ln

    def record(self, names_filter: NamesFilter, pos_slice: Any = None, device: Device = "cpu") -> Recorder:
        """Keep these hooks' activations from every later call, blocking or async, request by request.

        >>> with bridge.record("blocks.6.hook_resid_post", pos_slice=-1) as recorder:
        ...     await asyncio.gather(*(bridge.agenerate(prompt) for prompt in prompts))
        >>> recorder.collect()[0].activations
        """
        recorders = self._lens.recorders

        def detach(recorder: Recorder) -> None:
            with suppress(ValueError):
                recorders.remove(recorder)

        recorder = Recorder(self._names.select(names_filter), pos_slice, self._lens.device(device), detach)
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
        stream = Stream(self, names_filter, pool, batch_tokens, device)
        return stream.run(stream.batches(Tokenization(self, prepend_bos, max_length, too_long, pack).prompts(texts)))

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
        stream = Stream(self, names_filter, pool, batch_tokens, "cpu")
        tokenization = Tokenization(self, prepend_bos, max_length, too_long, pack)
        return write_harvest(stream, tokenization, texts, Path(out_dir).expanduser(), shard_tokens, verbose)

    def to(self, device: str | torch.device) -> Self:
        """Accepts the device that the engine is on, which cannot move."""
        if isinstance(device, torch.dtype) or self._lens.device(device) != self._engine.device:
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
