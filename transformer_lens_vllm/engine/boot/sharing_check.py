"""The checks that prompts may share layers and positions. A model that fails one runs without that kind of sharing."""

from collections.abc import Callable

from msgspec.structs import replace

from ...protocol.backend import EngineDeadError
from ...protocol.model_info import DirectSupport, ModelInfo
from ...protocol.ops import Positions
from ...protocol.sites import block_site
from ...protocol.spec import Capture, Piece
from ..errors import OutOfMemoryError
from ..job import Job
from .probes import probe_spec, probe_tokens, token_errors

_N_TOKENS = 12
# Of the median token, in float32 and otherwise.
_TOLERANCE = {True: 1e-3, False: 0.05}


def check_sharing(support: DirectSupport, info: ModelInfo, run: Callable[[Job], None]) -> None:
    if support.why_not is None:
        support.shares_layers = support.shares_layers and _shares_layers(info, run)
        support.shares_positions = support.shares_positions and _shares_positions(info, run)


def _shares_layers(info: ModelInfo, run: Callable[[Job], None]) -> bool:
    """Whether each block, run alone on what the one before returned, gives what it gives in a whole pass."""
    tokens = probe_tokens(info)[:_N_TOKENS]
    layers = range(1, info.n_layers)
    pieces = [Piece([0], [0], [0])]
    captures = []
    for layer in layers:
        depth = layer + 1 if layer + 1 in layers else None
        pieces.append(Piece([layer], [0], [0], first_layer=layer, follows=True, depth=depth))
        positions = [Positions(0, len(tokens) * (prompt in (0, layer))) for prompt in range(info.n_layers)]
        captures.append(Capture([block_site(layer, "hook_resid_post")], positions, None))
    return _halves_agree(info, run, tokens, pieces, captures)


def _shares_positions(info: ModelInfo, run: Callable[[Job], None]) -> bool:
    """Whether a prompt's last positions come out the same when they run alone, with the keys of the others."""
    tokens = probe_tokens(info)[:_N_TOKENS]
    start = max(len(tokens) - 3, 0)
    # The second of them also shows any layer that would read the row before its first, which is another prompt's.
    pieces = [Piece([0], [0], [0]), Piece([1, 2], [0, 0], [start, start], follows=True)]
    last = Positions(start, len(tokens))
    # Only the first few are compared, since rounding grows from layer to layer.
    sites = [block_site(layer, "hook_resid_post") for layer in range(min(info.n_layers, 4))]
    return _halves_agree(info, run, tokens, pieces, [Capture(sites, [last, Positions(0, 0), last], None)])


def _halves_agree(
    info: ModelInfo, run: Callable[[Job], None], tokens: list[int], pieces: list[Piece], captures: list[Capture]
) -> bool:
    """Each capture holds the rows of the first prompt, and then as many of another with the same tokens."""
    n_prompts = sum(len(piece.prompts) for piece in pieces)
    spec = replace(probe_spec([], [tokens] * n_prompts), captures=captures, early_exit=True)
    job = Job(spec, info, [], loras={}, is_direct=True)
    job.plan.pieces = pieces
    try:
        run(job)
    except (EngineDeadError, OutOfMemoryError):
        raise
    except RuntimeError:
        return False
    for output in job.outputs:
        for buffer in output.buffers.values():
            whole, shared = buffer.chunk(2)
            if not token_errors(shared, whole).median() <= _TOLERANCE[info.dtype == "float32"]:
                return False
    return True
