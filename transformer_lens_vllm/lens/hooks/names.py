"""From the names that users write to sites."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from transformer_lens.config import TransformerBridgeConfig

from ..._utils.hints import nearest
from ...protocol.model_info import ModelInfo
from ...protocol.sites import FLAGS, LOGITS, aliases_of, all_sites, is_hook, is_legacy, split_site

NamesFilter = str | Iterable[str] | Callable[[str], bool] | None


class HookNameError(KeyError, ValueError):
    """A name or filter selects no hook of this model."""

    def __str__(self) -> str:
        return str(self.args[0])


class HookNames:
    """A model's hook names, with their aliases and the flags that turn some on."""

    def __init__(self, info: ModelInfo, cfg: TransformerBridgeConfig) -> None:
        self._info = info
        self._cfg = cfg
        sites = [*filter(is_hook, info.sites), LOGITS]
        self.aliases = aliases_of(set(sites))
        # Site -> its names, HookedTransformer's first.
        self.of_site = {site: [site] for site in sites}
        for alias, site in self.aliases.items():
            self.of_site[site].append(alias)
        self._flags = {site: FLAGS[role] for site in sites if (role := split_site(site)[1]) in FLAGS}

    def select(self, names_filter: NamesFilter) -> dict[str, str]:
        """Name -> site, in the model's order. A filter that matches two names of one site gets the first."""
        if names_filter is None:
            return {site: site for site in self.of_site if is_legacy(site) and self._is_on(site)}
        if callable(names_filter):
            matches = ((next(filter(names_filter, names), None), site) for site, names in self.of_site.items())
            found = {name: site for name, site in matches if name}
            if selected := {name: site for name, site in found.items() if self._is_on(site)}:
                return selected
            for name in found:
                self.site_of(name)
            raise HookNameError(
                "The filter matches no hook. Names look like 'blocks.0.hook_resid_post' and 'blocks.0.attn.hook_z'; "
                "`bridge.hook_dict` has them all."
            )
        if not isinstance(names_filter, Iterable):
            raise TypeError(f"A filter is a hook name, a list of names or a function, not {names_filter!r}.")
        names = [names_filter] if isinstance(names_filter, str) else list(names_filter)
        if not names:
            raise HookNameError("The list of hook names is empty. Name at least one, or pass None for all.")
        return {name: self.site_of(name) for name in names}

    def site_of(self, name: str) -> str:
        if not isinstance(name, str):
            raise TypeError(f"A hook name is a string, not {name!r}. `utilities.get_act_name` builds one.")
        site = self.aliases.get(name, name)
        if site not in self.of_site:
            raise HookNameError(self._explain(name))
        if not self._is_on(site):
            raise HookNameError(f"{name!r} is off. Call bridge.set_{self._flags[site]}(True) first.")
        return site

    def _is_on(self, site: str) -> bool:
        return site not in self._flags or bool(getattr(self._cfg, self._flags[site]))

    def _explain(self, name: str) -> str:
        info = self._info
        site = aliases_of(set(all_sites(info.n_layers))).get(name, name)
        if reason := info.absent.get(name) or info.absent.get(site):
            return f"This model has no {name!r}: {reason}."
        layer, _ = split_site(name)
        beyond = layer is not None and layer >= info.n_layers
        layers = f" Its layers are 0 to {info.n_layers - 1}." if beyond else ""
        return f"This model has no hook {name!r}.{layers} {nearest(name, [*self.of_site, *self.aliases])}"


class Activations(dict[str, Any]):
    """A cache's entries. Looking one up under another name of the same site finds it too."""

    def __init__(self, entries: Any = (), aliases: dict[str, str] | None = None) -> None:
        super().__init__(entries)
        self.aliases = aliases or {}

    def __reduce__(self) -> Any:
        # Saved as a type that `torch.load` accepts by default, and that needs none of this package.
        return OrderedDict, (), None, None, iter(self.items())

    def __missing__(self, name: str) -> Any:
        site = self.aliases.get(name, name)
        for other in self:
            if self.aliases.get(other, other) == site:
                return self[other]
        raise HookNameError(f"{name!r} is not in this cache. {nearest(str(name), self)}")
