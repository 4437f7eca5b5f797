"""Searching a corpus for the tokens at which a readout is strongest."""

from collections import deque
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._utils.checks import check_int
from ..lens.context import BridgeContext
from ..lens.jobs.readouts import bind_readouts
from ..protocol.readouts import VALUES
from ..readouts import Readout
from ..readouts.encoders import ModuleEncoder
from .corpus.prompts import RowPrompt
from .corpus.tokenization import Tokenization
from .stream import ActivationStream
from .top_activations import RunningTop, TopActivations


def search_corpus(
    context: BridgeContext,
    texts: Iterable[Any],
    tokenization: Tokenization,
    readout: Readout,
    *,
    k: int,
    n_around: int,
    from_position: int,
    batch_tokens: int | None,
    lora: str | Path | None,
) -> TopActivations:
    """`n_around` is how many tokens are kept on either side of an example, which users call `context`."""
    if not isinstance(readout, Readout):
        raise TypeError(f"Pass one readout, such as readouts.Features(hook, sae), not a {type(readout).__name__}.")
    last_position = context.cfg.n_ctx - 1
    k = check_int("k", k, 1)
    n_around = check_int("context", n_around, 0, last_position)
    from_position = check_int("from_position", from_position, 0, last_position)

    (bound,) = bind_readouts(context, {"readout": readout})
    encoder = bound.with_all_features().op
    if isinstance(encoder, ModuleEncoder):
        stream = ActivationStream(context, readout.hook, None, None, batch_tokens, None, lora)
    else:
        stream = ActivationStream(context, None, {"readout": readout}, None, batch_tokens, None, lora)

    outline = bound.outline(context.info)
    shape, _ = outline.parts(context.info.sites[bound.site].shape)[VALUES]
    top = RunningTop(outline, shape[:-1], k, n_around, from_position, stream.device)
    # For each batch that is under way, which of its tokens count.
    choices: deque[torch.Tensor | None] = deque()

    def whole(prompts: list[RowPrompt]) -> list[RowPrompt]:
        """Every token is kept, since an example's context may need it."""
        flags = [prompt.chosen for prompt in prompts if prompt.chosen is not None]
        choices.append(torch.from_numpy(np.concatenate(flags)) if flags else None)
        return [prompt._replace(chosen=None) for prompt in prompts]

    planned = stream.batching.batches(tokenization.prompts(texts))
    with closing(stream.run(map(whole, planned))) as batches:
        for batch in batches:
            chosen = choices.popleft()
            if isinstance(encoder, ModuleEncoder):
                lengths = batch.offsets.diff().tolist()
                top.add_pieces(batch, encoder.pieces(batch[readout.hook], lengths), chosen)
            else:
                top.add(batch, {part: batch[name] for part, name in bound.names.items()}, chosen=chosen)
    return top.result(context.text.detached())
