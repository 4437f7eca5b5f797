"""From the names that users write to sites."""

from collections.abc import Callable, Iterable

from transformer_lens.config import TransformerBridgeConfig

from ..._utils.hints import nearest
from ...protocol.model_info import ModelInfo
from ...protocol.sites import (
    FLAGS,
    ID_SITES,
    LOGITS,
    aliases_of,
    all_sites,
    is_hook,
    is_legacy,
    is_module_hook,
    split_site,
)
from ..interface.refusals import HOOKS
from ..saes.names import ERROR, is_sae_hook, site_named

NamesFilter = str | Iterable[str] | Callable[[str], bool] | None
# What follows a hook's name in a cache, for its gradient.
GRADIENT = "_grad"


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
        # Any of a site's names -> all of them.
        self.spellings = {name: names for names in self.of_site.values() for name in names}
        # Site -> its names, for the SAEs that the caller has attached.
        self.of_sae_site: Callable[..., dict[str, list[str]]] = lambda only_cached=False: {}
        self._module_hooks = frozenset(filter(is_module_hook, sites))
        self._unfiltered = list(filter(is_legacy, sites))
        # Without the ids, which have no gradient, and a repeat of `attn.o.hook_out` that few families cache.
        left_out = (*ID_SITES, "attn.hook_hidden_states")
        self._every_point = [site for site in sites if split_site(site)[1] not in left_out]
        self._flags = {site: FLAGS[role] for site in sites if (role := split_site(site)[1]) in FLAGS}

    def select(self, names_filter: NamesFilter, every_point: bool = False) -> dict[str, str]:
        """Name -> site, in the model's order. A filter that matches two names of one site gets the first.

        No filter means HookedTransformer's hooks, or with `every_point` those of TransformerLens 4.
        """
        if names_filter is None:
            of_saes = {name: site for site, names in self.of_sae_site(only_cached=True).items() for name in names}
            sites = self._every_point if every_point else self._unfiltered
            return {site: site for site in sites if self._is_on(site)} | of_saes
        if callable(names_filter):
            known = self.of_site | self.of_sae_site()
            matches = ((next(filter(names_filter, names), None), site) for site, names in known.items())
            found = {name: site for name, site in matches if name}
            if not self._module_hooks.issuperset(found.values()):
                found = {
                    name: site
                    for name, site in found.items()
                    if site not in self._module_hooks or _spells_out(names_filter, name)
                }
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
        site = site_named(name, self.aliases)
        if site not in self.of_site and site not in self.of_sae_site():
            raise HookNameError(self._explain(name))
        if not self._is_on(site):
            raise HookNameError(f"{name!r} is off. Call bridge.set_{self._flags[site]}(True) first.")
        return site

    def with_gradients(self, sites: dict[str, str], strict: bool = False) -> dict[str, str]:
        """Without the hooks that no gradient passes through. With `strict`, naming one is an error."""
        infos = {
            name: self._info.sites[site] for name, site in sites.items() if site in self._info.sites and site != LOGITS
        }
        lacking = [name for name, info in infos.items() if "float" not in info.dtype or not info.writable]
        if lacking and strict:
            why = (
                "holds indices" if "float" not in infos[lacking[0]].dtype else "is computed beside this model's kernel"
            )
            raise HookNameError(f"{lacking[0]} {why}, so it has no gradient. Leave it out of the backward hooks.")
        return {name: site for name, site in sites.items() if name not in lacking}

    def _is_on(self, site: str) -> bool:
        return site not in self._flags or bool(getattr(self._cfg, self._flags[site]))

    def _explain(self, name: str) -> str:
        if is_sae_hook(name):
            remedy = "with use_error_term=True" if name.endswith(ERROR) else "first"
            hint = nearest(name, [each for names in self.of_sae_site().values() for each in names])
            return f"No attached SAE has the hook {name!r}. Attach one {remedy}. {hint}"
        info = self._info
        site = aliases_of(set(all_sites(info.n_layers))).get(name, name)
        if reason := info.absent.get(name) or info.absent.get(site):
            return f"This model has no {name!r}: {reason}."
        layer, role = split_site(name)
        if reason := next((reason for names, reason in HOOKS.items() if role in names.split()), None):
            return f"A VLLMBridge has no {name!r}. {reason}."
        beyond = layer is not None and layer >= info.n_layers
        layers = f" Its layers are 0 to {info.n_layers - 1}." if beyond else ""
        return f"This model has no hook {name!r}.{layers} {nearest(name, [*self.of_site, *self.aliases])}"


def _spells_out(names_filter: Callable[[str], bool], name: str) -> bool:
    """Whether it asks for this very hook, and not for all of a module's or for every `hook_in`."""
    *path, module, leaf = name.split(".")
    return not any(names_filter(".".join([*path, *end])) for end in (("other", leaf), (module, "hook_other")))
