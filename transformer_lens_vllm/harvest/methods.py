"""The bridge's methods that collect activations over many calls."""

from collections.abc import Generator, Iterable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from transformer_lens.utilities import SliceInput

from .._utils.checks import check_int
from ..lens.calls.readouts import Readouts, bind_readouts, select_beside
from ..lens.context import Device, HasContext
from ..lens.hooks.names import NamesFilter
from ..lens.recorder import Recorder, RecordRequest
from ..lens.text.prompts import TemplateKwargs
from ..protocol.readouts import VALUES
from ..readouts import Readout
from ..readouts.encoders import ModuleEncoder
from .batches import ActivationBatch
from .harvester import BridgeHarvester
from .prompts import TooLong, require_rows
from .reader import Harvest
from .stream import ActivationStream, Pool
from .tokenization import Tokenization
from .top_activations import RunningTop, TopActivations
from .writer import write_harvest


class HarvestMethods(HasContext):
    """Recording, streaming, harvesting, and searching a corpus."""

    def record(
        self,
        names_filter: NamesFilter = None,
        pos_slice: SliceInput = None,
        device: Device = "cpu",
        readouts: Readouts = None,
    ) -> Recorder:
        """Keep activations from every later call, blocking or async, until the recorder is closed.

        Args:
            names_filter: The hooks to keep, as in `run_with_cache`.
            pos_slice: The positions to keep of each request.
            device: Where the activations land.
            readouts: Probes, SAE features or top tokens to keep, by name.

        Returns:
            A `Recorder`, which leaving a `with` block closes.

        Examples:
            >>> with bridge.record("blocks.6.hook_resid_post", pos_slice=-1) as recorder:
            ...     await asyncio.gather(*(bridge.agenerate(prompt) for prompt in prompts))
            >>> recorder.collect()[0].activations["blocks.6.hook_resid_post"].shape
            torch.Size([1, 768])
        """
        recorders = self._context.recorders

        def detach(recorder: Recorder) -> None:
            with suppress(ValueError):
                recorders.remove(recorder)

        bound = bind_readouts(self._context, readouts)
        sites = select_beside(self._context, names_filter, bound)
        recorder = Recorder(RecordRequest(sites, pos_slice, self._context.device(device), bound), detach)
        recorders.append(recorder)
        return recorder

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
    ) -> Generator[ActivationBatch, None, None]:
        """Stream the activations of a corpus of any size. The engine works ahead of your loop.

        Args:
            texts: Any iterable of texts, lists of ids or chats, such as a `Texts`.
            names_filter: The hooks to keep. Scores, patterns and logits are refused.
            pool: "last" or "mean" keeps one vector for each prompt.
            pack: Join the rows, and cut them into contexts of this length.
            max_length: The most tokens in a prompt. By default it is the context limit.
            too_long: What becomes of a longer row: "refuse", "truncate", "split" or "skip".
            prepend_bos: As in `to_tokens`.
            batch_tokens: The most tokens in a batch. By default it is one engine step, up to 256 MiB.
            device: Where the activations land.
            chat_template_kwargs: Options for the chat template.
            readouts: Results to keep beside the hooks, or with no `names_filter` in their place.
            lora: One LoRA adapter's folder or name, for every prompt.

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
        tokenization = Tokenization(self._context.text, prepend_bos, max_length, too_long, pack, chat_template_kwargs)
        return stream.run(stream.batching.batches(tokenization.prompts(texts)))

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
        tokenization = Tokenization(self._context.text, prepend_bos, max_length, too_long, pack, chat_template_kwargs)
        harvester = BridgeHarvester(stream, tokenization).continuing(folder, partial(make_stream, as_in_0_2=True))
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
    ) -> TopActivations:
        """Find the tokens of a corpus at which each feature or probe is strongest. Memory does not grow with the
        corpus.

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

        Raises:
            TypeError: `readout` is not one readout.

        Examples:
            >>> top = bridge.top_activations(texts, readouts.Linear("blocks.6.hook_resid_post", vector), k=3)
            >>> for example in top.examples(0):
            ...     print(f"{example.before}[{example.token}]{example.after}")
        """
        require_rows(texts)
        if not isinstance(readout, Readout):
            raise TypeError(f"Pass one readout, such as readouts.Features(hook, sae), not a {type(readout).__name__}.")
        k, last = check_int("k", k, 1), self.cfg.n_ctx - 1
        context, from_position = (
            check_int("context", context, 0, last),
            check_int("from_position", from_position, 0, last),
        )
        (bound,) = bind_readouts(self._context, {"readout": readout})
        encoder = bound.with_all_features().op
        if isinstance(encoder, ModuleEncoder):
            stream = ActivationStream(self._context, readout.hook, None, None, batch_tokens, None, lora)
        else:
            stream = ActivationStream(self._context, None, {"readout": readout}, None, batch_tokens, None, lora)
        tokenization = Tokenization(self._context.text, prepend_bos, max_length, too_long, pack, chat_template_kwargs)
        outline = bound.outline(self._context.info)
        shape, _ = outline.parts(self._context.info.sites[bound.site].shape)[VALUES]
        top = RunningTop(outline, shape[:-1], k, context, from_position, stream.device)
        with closing(stream.run(stream.batching.batches(tokenization.prompts(texts)))) as batches:
            for batch in batches:
                if isinstance(encoder, ModuleEncoder):
                    top.add_pieces(batch, encoder.pieces(batch[readout.hook], batch.offsets.diff().tolist()))
                else:
                    top.add(batch, {part: batch[name] for part, name in bound.names.items()})
        return top.result(self._context.text.detached())
