"""From the names that users write to sites, and caches that answer to each name of a hook."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sized
from contextlib import suppress
from functools import cached_property
from typing import Any

from transformer_lens.config import TransformerBridgeConfig

from ..._utils.hints import nearest
from ...protocol.images import is_vision_hook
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

SAE_PREFIX = "hook_sae_"
SAE_ERROR = "hook_sae_error"
NamesFilter = str | Iterable[str] | Callable[[str], bool] | None
# What follows a hook's name in a cache, for its gradient.
GRADIENT = "_grad"


def is_sae_hook(name: str) -> bool:
    return f".{SAE_PREFIX}" in name


def site_named(name: str, aliases: Mapping[str, str]) -> str:
    """What either spelling of a model's hook, or of an SAE's, stands for."""
    base, mark, leaf = name.partition(f".{SAE_PREFIX}")
    return aliases.get(base, base) + mark + leaf


def bridge_spelling(name: str, names_of_site: list[str]) -> str:
    """Of one site's names, that which TransformerBridge resolves this one to."""
    has_alias = name == names_of_site[0] and len(names_of_site) > 1 and not name.endswith((".hook_in", ".hook_out"))
    return names_of_site[1] if has_alias else name


def usable_sites(
    sites: dict[str, str], names_filter: NamesFilter, why_not: Callable[[str], str | None], remedy: str
) -> dict[str, str]:
    """A hook that a call cannot serve is left out. It is refused if the filter names it, or if no other is left."""
    reasons = {name: why_not(site) for name, site in sites.items()}
    unusable = [name for name, why in reasons.items() if why]
    is_named = names_filter is not None and not callable(names_filter)
    if unusable and (is_named or len(unusable) == len(sites)):
        raise ValueError(f"{unusable[0]} {reasons[unusable[0]]}. {remedy}.")
    return {name: site for name, site in sites.items() if not reasons[name]}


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
        if info.vision:
            self.spellings |= {name: names for names in info.vision.hook_names().values() for name in names}
        # Site -> its names, for the SAEs that the caller has attached.
        self.of_sae_site: Callable[..., dict[str, list[str]]] = lambda only_cached=False: {}
        self._module_hooks = frozenset(filter(is_module_hook, sites))
        self._unfiltered = list(filter(is_legacy, sites))
        # Without the ids, which have no gradient, and a repeat of `attn.o.hook_out` that few families cache.
        left_out = (*ID_SITES, "attn.hook_hidden_states")
        self._every_point = [site for site in sites if split_site(site)[1] not in left_out]
        self._flags: dict[str, str] = {}
        for site in sites:
            _, role = split_site(site)
            if role in FLAGS:
                self._flags[site] = FLAGS[role]

    @cached_property
    def vision(self) -> dict[str, str]:
        """Each name of a hook in the vision tower or the projector -> its site. No other table has these."""
        of_site = self._info.vision.hook_names() if self._info.vision else {}
        return {name: site for site, names in of_site.items() for name in names}

    def split_vision(self, names_filter: NamesFilter, has_images: bool) -> tuple[dict[str, str], NamesFilter, bool]:
        """The vision hooks that a filter asks for, a filter of the others, and whether it asks for any of those."""
        if self._info.vision is None or names_filter is None:
            return {}, names_filter, True
        if callable(names_filter):
            # One that looks only at the ends of names means the text model's.
            found: dict[str, str] = {}
            for name in filter(names_filter, self.vision if has_images else ()):
                if self.vision[name] not in found.values() and not names_filter("other." + name.partition(".")[2]):
                    found[name] = self.vision[name]
            with suppress(HookNameError):
                return found, names_filter, not found or bool(self._matching(names_filter))
            return found, names_filter, False
        if not isinstance(names_filter, Iterable):
            return {}, names_filter, True
        given = [names_filter] if isinstance(names_filter, str) else list(names_filter)
        found = {name: self.vision[name] for name in given if isinstance(name, str) and name in self.vision}
        others = [name for name in given if not (isinstance(name, str) and name in found)]
        return found, others, bool(others) or not found

    def select(self, names_filter: NamesFilter, every_point: bool = False) -> dict[str, str]:
        """Name -> site, in the model's order. A filter that matches two names of one site gets the first.

        No filter means HookedTransformer's hooks, or with `every_point` those of TransformerLens 4.
        """
        if names_filter is None:
            of_saes = {name: site for site, names in self.of_sae_site(only_cached=True).items() for name in names}
            sites = self._every_point if every_point else self._unfiltered
            return {site: site for site in sites if self._is_on(site)} | of_saes
        if callable(names_filter):
            return self._matching(names_filter)
        if not isinstance(names_filter, Iterable):
            raise TypeError(f"A filter is a hook name, a list of names or a function, not {names_filter!r}.")
        names = [names_filter] if isinstance(names_filter, str) else list(names_filter)
        if not names:
            raise HookNameError("The list of hook names is empty. Name at least one, or pass None for all.")
        return {name: self.site_of(name) for name in names}

    def select_beside(self, readouts: Sized, names_filter: NamesFilter, every_point: bool = False) -> dict[str, str]:
        """The hooks that are kept beside these readouts: with no filter, none."""
        if readouts and names_filter is None:
            return {}
        return self.select(names_filter, every_point)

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
        kept = {}
        for name, site in sites.items():
            why = self._why_no_gradient(site)
            if why is None:
                kept[name] = site
            elif strict:
                raise HookNameError(f"{name} {why}, so it has no gradient. Leave it out of the backward hooks.")
        return kept

    def _why_no_gradient(self, site: str) -> str | None:
        info = self._info.sites.get(site)
        if info is None or site == LOGITS:
            return None
        if "float" not in info.dtype:
            return "holds indices"
        if not info.writable:
            return "is computed beside this model's kernel"
        return None

    def _matching(self, names_filter: Callable[[str], bool]) -> dict[str, str]:
        found = {}
        for site, names in (self.of_site | self.of_sae_site()).items():
            name = next(filter(names_filter, names), None)
            if name:
                found[name] = site
        if not self._module_hooks.issuperset(found.values()):
            found = {
                name: site
                for name, site in found.items()
                if site not in self._module_hooks or _spells_out(names_filter, name)
            }
        selected = {name: site for name, site in found.items() if self._is_on(site)}
        if selected:
            return selected
        for name in found:
            # It is off, and this raises with the flag that turns it on.
            self.site_of(name)
        raise HookNameError(
            "The filter matches no hook. Names look like 'blocks.0.hook_resid_post' and 'blocks.0.attn.hook_z'; "
            "`bridge.hook_dict` has them all."
        )

    def _is_on(self, site: str) -> bool:
        return site not in self._flags or bool(getattr(self._cfg, self._flags[site]))

    def _explain(self, name: str) -> str:
        if is_sae_hook(name):
            remedy = "with use_error_term=True" if name.endswith(SAE_ERROR) else "first"
            hint = nearest(name, [each for names in self.of_sae_site().values() for each in names])
            return f"No attached SAE has the hook {name!r}. Attach one {remedy}. {hint}"
        if name in self.vision:
            return f"{name!r} has rows for images and not for tokens. Only a forward hook or a whole cache takes it."
        if is_vision_hook(name):
            return f"This model has no hook {name!r}. {nearest(name, self.vision)}"
        info = self._info
        site = aliases_of(set(all_sites(info.n_layers))).get(name, name)
        reason = info.absent.get(name) or info.absent.get(site)
        if reason:
            return f"This model has no {name!r}: {reason}."
        layer, role = split_site(name)
        for roles, reason in HOOKS.items():
            if role in roles.split():
                return f"A VLLMBridge has no {name!r}. {reason}."
        beyond = layer is not None and layer >= info.n_layers
        layers = f" Its layers are 0 to {info.n_layers - 1}." if beyond else ""
        return f"This model has no hook {name!r}.{layers} {nearest(name, [*self.of_site, *self.aliases])}"


def _spells_out(names_filter: Callable[[str], bool], name: str) -> bool:
    """Whether it asks for this very hook, and not for all of a module's or for every `hook_in`."""
    *path, module, leaf = name.split(".")
    return not any(names_filter(".".join([*path, *end])) for end in (("other", leaf), (module, "hook_other")))


class Activations(dict[str, Any]):
    """A cache's entries. Looking one up under another name of the same site finds it too."""

    def __init__(self, entries: Any = (), spellings: dict[str, list[str]] | None = None) -> None:
        """`spellings` has, for each name of a hook, all the names of its site."""
        super().__init__(entries)
        self.spellings = spellings or {}

    def __reduce__(self) -> Any:
        # Saved as a type that `torch.load` accepts by default, and that needs none of this package.
        return OrderedDict, (), None, None, iter(self.items())

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self._stored_name(name) is not None

    def __missing__(self, name: str) -> Any:
        stored = self._stored_name(name)
        if stored is not None:
            return self[stored]
        hint = "To keep it, name it in the filter." if name in self.spellings else nearest(str(name), self)
        raise HookNameError(f"{name!r} is not in this cache. {hint}")

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def _stored_name(self, name: object) -> str | None:
        if not isinstance(name, str):
            return None
        base = name.removesuffix(GRADIENT).partition(f".{SAE_PREFIX}")[0]
        others = (spelling + name.removeprefix(base) for spelling in self.spellings.get(base, ()))
        return next(filter(super().__contains__, others), None)
