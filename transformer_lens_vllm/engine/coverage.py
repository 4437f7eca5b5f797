"""What the ranks can serve, put together, and which hook fired on which."""

from collections.abc import Iterator, Mapping
from itertools import groupby

from ..plan.messages import aligned
from ..plan.overlay import OverlayError
from ..plan.report import RankReport, SiteInfo
from ..plan.sites import all_sites, any_layer, is_hook, split_site


class Catalogue:
    """The whole model, as its ranks describe it."""

    def __init__(self, reports: list[RankReport], n_layers: int) -> None:
        if len(names := {report.overlay.name for report in reports}) > 1:
            raise OverlayError(f"The ranks matched different overlays ({sorted(names)}). Choose one with `overlay=`.")
        self.reports = reports
        self.n_layers = n_layers
        self.overlay = reports[0].overlay
        self.branch_scale = reports[0].branch_scale
        self.logit_scale, self.logit_cap = reports[-1].logit_scale, reports[-1].logit_cap
        sites = {site: info for report in reports for site, info in report.sites.items()}
        self.sites: dict[str, SiteInfo] = {site: sites[site] for site in all_sites(n_layers) if site in sites}
        self.absent = {site: why for report in reports for site, why in report.absent.items() if site not in sites}
        self.norm_eps = {name: eps for report in reports for name, eps in report.norm_eps.items()}
        self.ranks_of_weight: dict[str, list[int]] = {}
        for report in reports:
            for name in report.weights:
                self.ranks_of_weight.setdefault(name, []).append(report.rank)


class Coverage(Mapping[str, tuple[int, ...]]):
    """The ranks on which each hook fired during the boot check. It prints as a table."""

    def __init__(self, catalogue: Catalogue, fired: dict[str, tuple[int, ...]]) -> None:
        self._reports = catalogue.reports
        self._fired = {site: ranks for site, ranks in fired.items() if is_hook(site)}
        self.sites = catalogue.sites
        self.absent = catalogue.absent
        self.overlay = catalogue.overlay.name

    def __getitem__(self, hook: str) -> tuple[int, ...]:
        return self._fired[hook]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fired)

    def __len__(self) -> int:
        return len(self._fired)

    def __repr__(self) -> str:
        layers: dict[str, list[list[int | None]]] = {}
        for site, ranks in self._fired.items():
            cells = layers.setdefault(any_layer(site), [[] for _ in self._reports])
            for rank in ranks:
                cells[rank].append(split_site(site)[0])
        header = ["hook", *(f"rank {r.rank} (pp {r.pp_rank}, tp {r.tp_rank})" for r in self._reports)]
        return aligned([header, *([name, *map(_describe, cells)] for name, cells in layers.items())])


def _describe(layers: list[int | None]) -> str:
    numbers = [layer for layer in layers if layer is not None]
    if not numbers:
        return "yes" if layers else "-"
    runs = [[layer for _, layer in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return "N = " + ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
