"""The methods of SAELens' `SAETransformerBridge`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import combinations
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from ..._utils.hints import nearest
from ..calls.forward import ModelOutput
from ..calls.methods import CacheOutput, RunMethods
from ..hooks.registry import HookList
from .attached import AttachedSAE, hook_names
from .names import bridge_spelling

if TYPE_CHECKING:
    from sae_lens import SAE

SAEs: TypeAlias = "SAE | Iterable[SAE]"


class SAEMethods(RunMethods):
    """Attaching SAEs and transcoders, and running the model with them."""

    @property
    def acts_to_saes(self) -> dict[str, "SAE"]:
        """The attached SAEs, by the name of the hook that each reads."""
        return {each.hook_name: each.sae for each in self._context.hooks.saes.attached()}

    def get_sae_hook_name(self, sae: "SAE", internal: str = "hook_sae_acts_post") -> str:
        """The name that one of an SAE's hooks has on this bridge, once the SAE is attached.

        Args:
            sae: An SAE or a transcoder of SAELens.
            internal: The hook inside it. The default holds the features, `[batch, pos, d_sae]`.

        Examples:
            >>> features = bridge.get_sae_hook_name(sae)
        """
        names, (_, name) = self._context.names, hook_names(sae)
        return f"{bridge_spelling(name, names.of_site[names.site_of(name)])}.{internal}"

    def add_sae(
        self, sae: "SAE", use_error_term: bool | None = None, exclude_special_tokens: bool | list[int] = False
    ) -> None:
        """Attach an SAE or a transcoder until `reset_saes`, in place of any other at its hook.

        Args:
            sae: One of SAELens'. Its config names its hook.
            use_error_term: Add what the SAE fails to reconstruct, so that only hooks on its features change the model.
                None takes the SAE's own setting.
            exclude_special_tokens: Keep the model's own value at the tokenizer's special tokens, or at these ids.

        Raises:
            KeyError: The model lacks the SAE's hook.

        Examples:
            >>> bridge.add_sae(sae, use_error_term=True)
        """
        self._context.hooks.saes.add(AttachedSAE.of(self._context, sae, use_error_term, exclude_special_tokens))

    def reset_saes(self, act_names: str | list[str] | None = None) -> None:
        """Detach the SAEs that read the hooks `act_names`, or all of them.

        Raises:
            ValueError: One of the hooks has no SAE.

        Examples:
            >>> bridge.reset_saes()
        """
        registry, aliases = self._context.hooks.saes, self._context.names.aliases
        attached = registry.attached()
        chosen = attached if act_names is None else []
        for name in [act_names] if isinstance(act_names, str) else act_names or []:
            named = [each for each in attached if each.hook_name == name]
            if not (named := named or [each for each in attached if each.source == aliases.get(name, name)]):
                raise ValueError(f"No SAE is attached to {name!r}. {nearest(str(name), self.acts_to_saes)}".strip())
            chosen += named
        registry.remove(chosen)

    @contextmanager
    def saes(
        self,
        saes: SAEs = (),
        reset_saes_end: bool = True,
        use_error_term: bool | None = None,
        exclude_special_tokens: bool | list[int] = False,
    ) -> Iterator[Self]:
        """Attach SAEs for the length of a `with` block, for this thread or task and the tasks made inside it.

        Args:
            saes: One SAE or several. Any that they replace come back at the end.
            reset_saes_end: False leaves them attached, as `add_sae` does.
            use_error_term: As in `add_sae`.
            exclude_special_tokens: As in `add_sae`.

        Raises:
            ValueError: Two of them are for one hook.

        Examples:
            >>> with bridge.saes([sae], use_error_term=True):
            ...     text = bridge.generate("I think", max_new_tokens=2)
        """
        with self._with_saes(saes, reset_saes_end, use_error_term, exclude_special_tokens, is_private=False):
            yield self

    def run_with_saes(
        self,
        *model_args: Any,
        saes: SAEs = (),
        reset_saes_end: bool = True,
        use_error_term: bool | None = None,
        exclude_special_tokens: bool | list[int] = False,
        **model_kwargs: Any,
    ) -> ModelOutput:
        """`forward`, inside `bridge.saes(...)`. It takes the arguments of both.

        Examples:
            >>> loss = bridge.run_with_saes(tokens, saes=[sae], return_type="loss")
        """
        with self._with_saes(saes, reset_saes_end, use_error_term, exclude_special_tokens):
            return self.forward(*model_args, **model_kwargs)

    def run_with_cache_with_saes(
        self,
        *model_args: Any,
        saes: SAEs = (),
        reset_saes_end: bool = True,
        use_error_term: bool | None = None,
        exclude_special_tokens: bool | list[int] = False,
        return_cache_object: bool = True,
        remove_batch_dim: bool = False,
        **kwargs: Any,
    ) -> CacheOutput:
        """`run_with_cache`, inside `bridge.saes(...)`. It takes the arguments of both, and can keep the SAEs' hooks.

        Examples:
            >>> features = bridge.get_sae_hook_name(sae)
            >>> _, cache = bridge.run_with_cache_with_saes(tokens, saes=[sae], names_filter=features)
        """
        with self._with_saes(saes, reset_saes_end, use_error_term, exclude_special_tokens):
            kwargs |= {"return_cache_object": return_cache_object, "remove_batch_dim": remove_batch_dim}
            return self.run_with_cache(*model_args, **kwargs)

    def run_with_hooks_with_saes(
        self,
        *model_args: Any,
        saes: SAEs = (),
        reset_saes_end: bool = True,
        use_error_term: bool | None = None,
        exclude_special_tokens: bool | list[int] = False,
        fwd_hooks: HookList = (),
        bwd_hooks: HookList = (),
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
        **model_kwargs: Any,
    ) -> ModelOutput:
        """`run_with_hooks`, inside `bridge.saes(...)`. It takes the arguments of both, and can edit the features.

        Examples:
            >>> halved = [(bridge.get_sae_hook_name(sae), edits.Scale(0.5))]
            >>> logits = bridge.run_with_hooks_with_saes(tokens, saes=[sae], fwd_hooks=halved)
        """
        with self._with_saes(saes, reset_saes_end, use_error_term, exclude_special_tokens):
            model_kwargs |= {"fwd_hooks": fwd_hooks, "bwd_hooks": bwd_hooks}
            model_kwargs |= {"reset_hooks_end": reset_hooks_end, "clear_contexts": clear_contexts}
            return self.run_with_hooks(*model_args, **model_kwargs)

    @contextmanager
    def _with_saes(
        self, saes: Any, resets: bool, use_error_term: bool | None, excluded: Any, is_private: bool = True
    ) -> Iterator[None]:
        """All are checked before any is attached."""
        # An SAE is itself iterable.
        given = saes if isinstance(saes, Iterable) and not hasattr(saes, "cfg") else [saes]
        attached = [AttachedSAE.of(self._context, sae, use_error_term, excluded) for sae in given]
        for first, second in combinations(attached, 2):
            if second.replaces(first):
                raise ValueError(f"The SAE on {second.hook_name} would replace another of `saes`. Leave one out.")
        registry = self._context.hooks.saes
        if not resets:
            for sae in attached:
                registry.add(sae)
        with registry.block(attached if resets else [], is_private):
            yield
