"""The bridge's weight attributes."""

from collections.abc import Iterator
from typing import Any, Literal

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens import FactoredMatrix
from transformer_lens.model_bridge.composition_scores import CompositionScores
from transformer_lens.utilities import composition_scores

from ..context import HasContext
from ..text.methods import TextMethods
from .views import output_value_circuit, query_key_circuit


class _Weight:
    """An attribute for one weight, or for one of every block's, stacked."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = f"{'blocks.*.' if self._module in ('attn', 'mlp') else ''}{self._module}.{name}"

    def __get__(self, bridge: HasContext | None, owner: type | None = None) -> Any:
        return self if bridge is None else bridge._context.weights.get(self._name)

    def __set__(self, bridge: HasContext, value: Any) -> None:
        bridge._context.weights.assign(self._name, value)


def _weight(module: str) -> Any:
    return _Weight(module)


class WeightMethods(TextMethods):
    """Each weight is a copy, made on first use, whose edits reach the next call. A missing bias is zeros."""

    blocks: nn.ModuleList

    W_E: Float[Tensor, "d_vocab d_model"] = _weight("embed")
    W_pos: Float[Tensor, "n_ctx d_model"] = _weight("pos_embed")
    W_U: Float[Tensor, "d_model d_vocab"] = _weight("unembed")
    b_U: Float[Tensor, " d_vocab"] = _weight("unembed")
    W_Q: Float[Tensor, "layer head d_model d_head"] = _weight("attn")
    W_K: Float[Tensor, "layer kv_head d_model d_head"] = _weight("attn")
    W_V: Float[Tensor, "layer kv_head d_model d_head"] = _weight("attn")
    W_O: Float[Tensor, "layer head d_head d_model"] = _weight("attn")
    b_Q: Float[Tensor, "layer head d_head"] = _weight("attn")
    b_K: Float[Tensor, "layer kv_head d_head"] = _weight("attn")
    b_V: Float[Tensor, "layer kv_head d_head"] = _weight("attn")
    b_O: Float[Tensor, "layer d_model"] = _weight("attn")
    W_in: Float[Tensor, "layer d_model d_mlp"] = _weight("mlp")
    W_out: Float[Tensor, "layer d_mlp d_model"] = _weight("mlp")
    b_in: Float[Tensor, "layer d_mlp"] = _weight("mlp")
    b_out: Float[Tensor, "layer d_model"] = _weight("mlp")

    @property
    def W_gate(self) -> Float[Tensor, "layer d_model d_mlp"] | None:
        """The MLPs' gates, or None in a model that has none."""
        weights = self._context.weights
        return weights.get("blocks.*.mlp.W_gate") if "blocks.0.mlp.W_gate" in weights else None

    @W_gate.setter
    def W_gate(self, value: Float[Tensor, "layer d_model d_mlp"]) -> None:
        self._context.weights.assign("blocks.*.mlp.W_gate", value)

    @property
    def W_E_pos(self) -> Float[Tensor, "d_vocab+n_ctx d_model"]:
        """`W_E` and `W_pos`, one after the other."""
        return torch.cat([self.W_E, self.W_pos])

    @property
    def QK(self) -> FactoredMatrix:
        """`W_Q @ W_K.T` as a factored matrix, `[layer, head, d_model, d_model]`."""
        return query_key_circuit(self.W_Q, self.W_K)

    @property
    def OV(self) -> FactoredMatrix:
        """`W_V @ W_O` as a factored matrix, `[layer, head, d_model, d_model]`."""
        return output_value_circuit(self.W_V, self.W_O)

    @property
    def all_head_labels(self) -> list[str]:
        """Names such as "L3H7", layer by layer."""
        return [f"L{layer}H{head}" for layer in range(self.cfg.n_layers) for head in range(self.cfg.n_heads)]

    def all_composition_scores(self, mode: Literal["Q", "K", "V"]) -> CompositionScores:
        """How much each head's output feeds each later head.

        Args:
            mode: "Q", "K" or "V": the later head's queries, keys or values.

        Returns:
            TransformerLens' object, whose `scores` are `[layer, head, layer, head]`.

        Examples:
            >>> scores = bridge.all_composition_scores("K").scores  # doctest: +SKIP
        """
        if mode not in ("Q", "K", "V"):
            raise ValueError(f"mode must be 'Q', 'K' or 'V', not {mode!r}.")
        reader = self.OV if mode == "V" else self.QK if mode == "Q" else self.QK.T
        scores = composition_scores(self.OV, reader, broadcast_dims=True)
        by_layers = rearrange(scores, "layer head later later_head -> head later_head layer later").triu(1)
        later_only = rearrange(by_layers, "head later_head layer later -> layer head later later_head").contiguous()
        return CompositionScores(later_only, list(range(self.cfg.n_layers)), self.all_head_labels)

    def tl_parameters(self) -> dict[str, Tensor]:
        """Every weight by name, with zeros for the biases that the model lacks. This copies the whole model.

        Examples:
            >>> bridge.tl_parameters()["blocks.0.attn.W_O"].shape
            torch.Size([12, 64, 768])
        """
        return dict(self.tl_named_parameters())

    def tl_named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """The items of `tl_parameters`, one at a time.

        Examples:
            >>> name, weight = next(bridge.tl_named_parameters())
        """
        return ((name, self._context.weights.get(name)) for name in self._context.weights.names())

    def parameters(self, recurse: bool = True) -> Iterator[Tensor]:
        """The weights of `named_parameters`.

        Examples:
            >>> sum(weight.numel() for weight in bridge.parameters())
            124439808
        """
        return (weight for _, weight in self.named_parameters(recurse=recurse))

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The model's own weights, by TransformerLens' names. They are frozen, and copied only when values are used.

        The arguments are those of `torch.nn.Module`.

        Examples:
            >>> shapes = {name: weight.shape for name, weight in bridge.named_parameters()}
        """
        return self._context.weights.named_parameters("", prefix, recurse, remove_duplicate)

    def reset_weights(self) -> None:
        """Undo every edit of the weights, in the engine and in the tensors that you hold.

        Examples:
            >>> bridge.blocks[3].mlp.W_out.data *= 0.5
            >>> halved = bridge("Hello")
            >>> bridge.reset_weights()
        """
        self._context.weights.reset()

    def tokens_to_residual_directions(self, tokens: str | int | Int[Tensor, "..."]) -> Float[Tensor, "... d_model"]:
        """A copy of `W_U`'s columns for a token's text, its id, or a tensor of ids. One token gives `[d_model]`.

        Examples:
            >>> bridge.tokens_to_residual_directions(" Paris").shape
            torch.Size([768])
        """
        ids = torch.as_tensor(self.to_single_token(tokens) if isinstance(tokens, str) else tokens)
        # One column would be a view, through which a write would edit the model.
        return self.W_U.T[int(ids) if ids.numel() == 1 else ids.to(self.W_U.device)].clone()

    def accumulated_bias(
        self, layer: int, mlp_input: bool = False, include_mlp_biases: bool = True
    ) -> Float[Tensor, " d_model"]:
        """The sum of the output biases that have been added to the stream so far.

        Args:
            layer: Count the blocks before this one.
            mlp_input: Count this block's attention too.
            include_mlp_biases: False counts attention alone.

        Raises:
            IndexError: The model has no such layer.

        Examples:
            >>> bias = bridge.accumulated_bias(6)
        """
        if not 0 <= layer <= self.cfg.n_layers - mlp_input:
            raise IndexError(f"layer {layer} is outside this model's {self.cfg.n_layers} layers.")
        blocks: list[Any] = list(self.blocks)
        attention = blocks[: layer + (mlp_input and blocks[layer].mlp_input_includes_attn)]
        biases = [self._get_block_variant_bias(block) for block in attention]
        mlps = [block.mlp for block in blocks[:layer] if include_mlp_biases and hasattr(block, "mlp")]
        biases += [getattr(mlp, "b_out", None) for mlp in mlps]
        zeros = torch.zeros(self.cfg.d_model, dtype=self.cfg.dtype, device=self.cfg.device)
        return sum((bias for bias in biases if bias is not None), zeros) * blocks[0].residual_contribution_scale

    def _get_block_variant_bias(self, block: Any) -> Tensor | None:
        # ActivationCache calls this by name.
        return getattr(block.attn, "b_O", None) if hasattr(block, "attn") else None
