"""Which hook fired on which rank."""

from collections.abc import Iterator, Mapping
from itertools import groupby

from .._utils.hints import aligned
from ..protocol.model_info import ModelInfo
from ..protocol.sites import any_layer, is_hook, is_module_hook, split_site


class Coverage(Mapping[str, tuple[int, ...]]):
    """The ranks on which each hook fired during the boot check. It prints as a table.

    It leaves out the hooks around modules, such as `mlp.hook_in`, which no overlay describes.
    """

    def __init__(self, info: ModelInfo) -> None:
        self._ranks = info.ranks
        self._fired = {
            site: tuple(number for number, rank in enumerate(info.ranks) if site in rank.sites)
            for site in filter(is_hook, info.sites)
            if not is_module_hook(site)
        }
        self.sites = info.sites
        self.absent = info.absent
        self.overlay = info.overlay.name

    def __getitem__(self, hook: str) -> tuple[int, ...]:
        return self._fired[hook]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fired)

    def __len__(self) -> int:
        return len(self._fired)

    def __repr__(self) -> str:
        layers: dict[str, list[list[int | None]]] = {}
        for site, ranks in self._fired.items():
            cells = layers.setdefault(any_layer(site), [[] for _ in self._ranks])
            for rank in ranks:
                cells[rank].append(split_site(site)[0])
        header = ["hook", *(f"rank {n} (pp {r.pp_rank}, tp {r.tp_rank})" for n, r in enumerate(self._ranks))]
        return aligned([header, *([name, *map(_describe, cells)] for name, cells in layers.items())])


def _describe(layers: list[int | None]) -> str:
    numbers = [layer for layer in layers if layer is not None]
    if not numbers:
        return "yes" if layers else "-"
    runs = [[layer for _, layer in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return "N = " + ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
