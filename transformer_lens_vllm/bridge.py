"""The class that users boot and call."""

import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ._utils.memory import return_free_memory
from ._utils.tensors import dtype_name
from .harvest.methods import HarvestMethods
from .lens import tl_internals
from .lens.calls.scoring import ScoringMethods
from .lens.config import make_cfg
from .lens.context import BridgeContext, Device
from .lens.coverage import Coverage
from .lens.interface.module import ModuleMethods
from .lens.interface.processing import ProcessingMethods
from .lens.interface.refusals import Refusals
from .lens.interface.running import RunningMethods
from .lens.interface.structure import StructureMethods
from .lens.loading import Checkpoint
from .lens.saes.methods import SAEMethods
from .lens.weights.methods import WeightMethods
from .lens.weights.views import EmbedView, NormView, UnembedView, make_views
from .protocol.backend import Backend, StepCounts
from .remote.backend import RemoteBackend

_PROCESSING_FLAGS = (
    "fold_ln center_writing_weights center_unembed fold_value_biases refactor_factored_attn_matrices".split()
)


class VLLMBridge(
    StructureMethods,
    RunningMethods,
    ScoringMethods,
    SAEMethods,
    WeightMethods,
    ProcessingMethods,
    HarvestMethods,
    ModuleMethods,
    Refusals,
):
    """A language model on vLLM's engine. It is a `TransformerBridge`.

    Examples:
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

        The weights are raw by default. Passing any of the five processing flags turns compatibility mode on, and the
        other four then have HookedTransformer's defaults.

        Args:
            model_name: A Hugging Face name, one of TransformerLens' short names, or a checkpoint's folder.
            dtype: float32 by default, as in TransformerLens. "bfloat16" is what makes a GPU fast.
            overlay: The file or name of an overlay, for a model that is not recognised.
            device: Only checked, against the first rank's. Choose GPUs with `device_ids` or CUDA_VISIBLE_DEVICES.
            tokenizer: A tokenizer, or its name, in place of the model's own.
            n_ctx: The context limit. By default it is the model's, or less if the KV cache cannot hold that.
            n_devices: Divides the layers between this many devices.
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
        flags = {name: value for name, value in locals().items() if name in _PROCESSING_FLAGS and value is not None}
        # Nothing else here needs vLLM.
        from .engine.backend import LocalBackend

        if default_padding_side not in (None, "left", "right"):
            raise ValueError(f"default_padding_side must be 'left' or 'right', not {default_padding_side!r}.")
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
            if flags:
                bridge.enable_compatibility_mode(**flags)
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
        flags: dict[str, Any] = dict.fromkeys(_PROCESSING_FLAGS, False)
        return cls.from_pretrained(model_name, **flags | options)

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

        Python hooks run in this process. Gradients and weight edits raise NotImplementedError.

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
        return cls(RemoteBackend(url, api_key, device))

    def __init__(self, backend: Backend) -> None:
        """Use `from_pretrained` or `connect`."""
        self.cfg, self._architecture = make_cfg(backend)
        if backend.tokenizer is not None:
            backend.tokenizer = tl_internals.configure_tokenizer(backend.tokenizer, self.cfg)
        self._context = BridgeContext.create(self, backend, self.cfg)
        self._coverage = Coverage(backend.info)
        self._files = ExitStack()
        self._mount(make_views(self, backend.info))
        weakref.finalize(self, backend.close, wait=False).atexit = False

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
    def recompute(self) -> bool | None:
        """Whether a backward pass runs each block again, which saves most of a graph's memory for a third more time.

        None, the default, does so where the graph would take more than half of the free memory.
        """
        return self._context.recompute

    @recompute.setter
    def recompute(self, choice: bool | None) -> None:
        self._context.recompute = None if choice is None else bool(choice)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """From now on, give every activation and result a graph in grad mode. The weights stay frozen.

        Args:
            requires_grad: False goes back to building a graph only for calls that need one.

        Returns:
            The bridge.

        Examples:
            >>> logits, cache = bridge.requires_grad_(True).run_with_cache("Hello", names_filter="hook_embed")
            >>> (gradient,) = torch.autograd.grad(logits[0, -1, 42], cache["hook_embed"])
            >>> _ = bridge.requires_grad_(False)
        """
        self._context.requires_grad = bool(requires_grad)
        return self
