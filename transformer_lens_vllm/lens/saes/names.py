"""The names of an SAE's hooks: a name of the hook that it writes to, and then the SAE's own."""

from collections.abc import Mapping

PREFIX = "hook_sae_"
ERROR = "hook_sae_error"


def is_sae_hook(name: str) -> bool:
    return f".{PREFIX}" in name


def site_named(name: str, aliases: Mapping[str, str]) -> str:
    """What either spelling of a model's hook, or of an SAE's, stands for."""
    base, mark, leaf = name.partition(f".{PREFIX}")
    return aliases.get(base, base) + mark + leaf


def bridge_spelling(name: str, names_of_site: list[str]) -> str:
    """Of one site's names, that which TransformerBridge resolves this one to."""
    has_alias = name == names_of_site[0] and len(names_of_site) > 1 and not name.endswith((".hook_in", ".hook_out"))
    return names_of_site[1] if has_alias else name
