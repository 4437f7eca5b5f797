"""An SAE with its place in the model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from ...protocol.sites import SiteInfo

if TYPE_CHECKING:
    from sae_lens import SAE


@dataclass(frozen=True, eq=False)
class AttachedSAE:
    """An SAE or a transcoder. Among a call's hooks it stands as a Python hook on `site`."""

    sae: "SAE"
    # As the SAE's config spells the hook that it reads.
    hook_name: str
    # The site that it reads, and the one whose value it replaces.
    source: str
    site: str
    use_error_term: bool
    # The tokens at which the model keeps its own value.
    excluded: list[int]
    # Whether a token's features depend on the tokens before it.
    reads_context: bool
    # The sites inside it.
    inner: dict[str, SiteInfo]
    # The names of `site`: first the SAE's own spelling and TransformerBridge's, which an unfiltered cache has.
    spellings: list[str]
    n_cached_spellings: int

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"This call cannot run the SAE on {self.hook_name}. Call bridge.reset_saes() first.")

    def names(self, only_cached: bool = False) -> dict[str, list[str]]:
        """Each inner site's."""
        spellings = self.spellings
        if only_cached:
            spellings = spellings[: self.n_cached_spellings]
        return {site: [each + site.removeprefix(self.site) for each in spellings] for site in self.inner}

    def replaces(self, other: "AttachedSAE") -> bool:
        return self.hook_name == other.hook_name or self.site == other.site
