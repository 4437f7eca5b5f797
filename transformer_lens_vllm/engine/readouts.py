"""Getting a job's readouts to the ranks that compute them."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ..protocol.model_info import ModelInfo
from ..protocol.readouts import OutputHead, ReadoutWeights
from ..protocol.spec import RankPlan
from ..transport.rank_messages import AddReadout, MakeRoomForReadouts

if TYPE_CHECKING:
    from .ranks import Link


class ReadoutUpload:
    """The weights of one job's readouts. A rank is sent those that it lacks."""

    def __init__(
        self, plan: RankPlan, info: ModelInfo, centres_logits: bool, own_weights: Callable[[], ReadoutWeights]
    ) -> None:
        """Leaves only the weights' keys in `plan`. `own_weights` gives the model's, for the logit lens."""
        self._limit = info.limits.readout_bytes
        self._of_rank: dict[int, dict[str, ReadoutWeights]] = {}
        captures = plan.spec.captures
        for place, capture in enumerate(captures):
            readout = capture.readout
            if readout is None:
                continue
            weights = readout.weights or own_weights()
            head = None
            if readout.kind == "top_tokens":
                is_layer_norm = info.overlay.conventions.norm == "layer"
                eps = info.norm_eps["ln_final"]
                head = OutputHead(is_layer_norm, eps, centres_logits, info.logit_scale, info.logit_cap)
            readout = replace(readout, weights=ReadoutWeights(weights.key, {}), head=head)
            captures[place] = replace(capture, readout=readout)
            for number, rank in enumerate(info.ranks):
                if rank.tp_rank == 0 and capture.sites[0] in rank.sites:
                    self._of_rank.setdefault(number, {})[weights.key] = weights

    def send_to(self, rank: "Link") -> None:
        needed = self._of_rank.get(rank.number)
        if needed:
            sizes = {key: weights.nbytes for key, weights in needed.items()}
            for key in rank.call(MakeRoomForReadouts(sizes, self._limit)):
                rank.call(AddReadout(key, needed[key].tensors))
