"""The bridge's methods that turn weight processing on."""

from dataclasses import replace

from ..context import HasContext
from ..weights.processing import Processing
from ..weights.refactoring import check_refactorable


class ProcessingMethods(HasContext):
    """Compatibility mode."""

    @property
    def compatibility_mode(self) -> bool:
        """Whether `enable_compatibility_mode` has been called."""
        return self._context.processing.compatibility_mode

    @property
    def _weights_processed(self) -> bool:
        # JacobianLens reads this by name.
        return self._context.processing.changes_weights()

    def enable_compatibility_mode(
        self,
        disable_warnings: bool = False,
        no_processing: bool = False,
        fold_ln: bool = True,
        center_writing_weights: bool = True,
        center_unembed: bool = True,
        fold_value_biases: bool = True,
        refactor_factored_attn_matrices: bool = False,
    ) -> None:
        """Give activations, edits and weights the meaning that they have in HookedTransformer.

        Calling it again replaces the flags. A step that would change what the model computes is left out.

        Args:
            disable_warnings: Do not warn of such steps.
            no_processing: Turn all the flags below off.
            fold_ln: Move each norm's gain and bias into the weights that read it.
            center_writing_weights: Give everything that is added to the stream a mean of zero.
            center_unembed: Give each position's logits a mean of zero.
            fold_value_biases: Move `b_V` into `b_O`.
            refactor_factored_attn_matrices: Factor each head's QK and OV circuits by their singular vectors. The model
                must have no rotary embedding.

        Examples:
            >>> bridge.enable_compatibility_mode()
            >>> bool(bridge.W_U.mean(dim=-1).abs().max() < 1e-5)
            True
        """
        flags = (fold_ln, center_writing_weights, center_unembed, fold_value_biases, refactor_factored_attn_matrices)
        wanted = Processing() if no_processing else Processing(*flags)
        self._process(replace(wanted, compatibility_mode=True), warn=not disable_warnings)

    def process_weights(
        self,
        verbose: bool = False,
        fold_ln: bool = True,
        center_writing_weights: bool = True,
        center_unembed: bool = True,
        fold_value_biases: bool = True,
        refactor_factored_attn_matrices: bool = False,
    ) -> None:
        """The processing of `enable_compatibility_mode`, without its -inf in masked attention scores.

        The flags are the same. With `verbose`, it prints those that are on.

        Examples:
            >>> bridge.process_weights(center_unembed=False)
        """
        flags = (fold_ln, center_writing_weights, center_unembed, fold_value_biases, refactor_factored_attn_matrices)
        self._process(Processing(*flags, compatibility_mode=self.compatibility_mode), warn=True)
        if verbose:
            print(self._context.processing)

    def _process(self, wanted: Processing, warn: bool) -> None:
        if wanted.refactor_factored_attn_matrices:
            check_refactorable(self._context.info)
            # TransformerLens folds them as part of this step, whatever their own flag says.
            wanted = replace(wanted, fold_value_biases=True)
        processing = wanted.possible_on(self._context.info, self._architecture, warn)
        self._context = self._context.with_processing(processing)
        vars(self.cfg).update(layer_norm_folding=processing.fold_ln)
