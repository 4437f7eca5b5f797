"""What `TransformerBridge` has and a bridge refuses, and why. The manual lists its members and hooks."""

from typing import Any, NoReturn

from transformer_lens.model_bridge import TransformerBridge

# Its members that are right as they stand, because they use only what a bridge has of its own.
INHERITED = """
    OV_for_attn_layers QK_for_attn_layers attn_head_labels block_hooks cache_all cache_some check_hooks_to_add
    composition_layer_indices hook_aliases list_hooks stack_params_for
    T_destination apply call_super_init children dump_patches extra_repr get_extra_state get_submodule modules
    named_children named_modules set_extra_state
""".split()

# Members -> why not, and what to do.
MEMBERS = {
    "original_model": "The engine holds the model, and no Hugging Face model exists. `bridge.config` is its config",
    "hf_generate": "No Hugging Face model exists. Use `generate`",
    "boot_native boot_tl_legacy init_weights": "The engine loads Hugging Face checkpoints only. Use TransformerLens",
    "list_supported_models check_model_support": "These describe TransformerLens. See the manual's list of families",
    "diffusion_generate encoder_output predict_next_sentence to_sentence_pair_tokens": (
        "The engine serves decoder-only models"
    ),
    "state_dict get_parameter buffers named_buffers get_buffer": (
        "The engine holds the weights in its own layout. Use `tl_parameters`"
    ),
    "load_state_dict": "The engine loads its weights as it boots. Pass `hf_model` or a folder to `from_pretrained`",
    "add_module register_module set_submodule register_buffer register_parameter clear_hook_registry": (
        "The engine's model cannot gain or lose parts. Use a hook"
    ),
    "register_forward_hook register_forward_pre_hook register_backward_hook register_full_backward_hook "
    "register_full_backward_pre_hook register_state_dict_pre_hook register_state_dict_post_hook "
    "register_load_state_dict_pre_hook register_load_state_dict_post_hook": (
        "The engine would not call torch's hooks. Use `add_hook` or `hooks`"
    ),
    "compile": "Compiled code would drop the hooks, and the engine has CUDA graphs of its own",
    "mps xpu ipu mtia to_empty share_memory": "The engine stays where it booted",
}
_UNKNOWN = "It is newer than this package, and would act on a Hugging Face model that a bridge does not have"

# Hook names without their `blocks.N.` -> why not, and what to do.
HOOKS = {
    "rotary_emb.hook_in rotary_emb.hook_out rotary_emb.hook_cos rotary_emb.hook_sin attn.hook_cos attn.hook_sin": (
        "vLLM's rotary kernel reads a table of its own. Use `attn.hook_rot_q` and `attn.hook_rot_k`"
    ),
    "attn.q_norm.hook_in attn.q_norm.hook_out attn.q_norm.hook_scale attn.q_norm.hook_normalized attn.hook_q_normed "
    "attn.k_norm.hook_in attn.k_norm.hook_out attn.k_norm.hook_scale attn.k_norm.hook_normalized attn.hook_k_normed": (
        "The heads' own norms are not tapped. Use `attn.hook_q` before them, or `attn.hook_rot_q` after the rotation"
    ),
}

# Keywords of TransformerLens' calls, or of another of ours -> what to do in their place.
_KEYWORDS = {
    "start_at_layer": "only a forward pass takes it",
    "readouts": "pass them to run_with_cache, which returns their results",
    "labels": "pass the logits to `bridge.loss_fn`",
    "past_key_values": "vLLM's prefix cache reuses shared prefixes by itself",
    "position_ids": "in generation, positions count from each prompt's first real token",
    "pixel_values_videos": "only text and still images are served",
    "input_values": "only text models are served",
    "forced_bos_token_id": "only decoder-only models are served",
}


def refuse_keyword(name: str, value: Any) -> None:
    """For one that a call does not take. None passes for a known one, since it asks for nothing."""
    if name not in _KEYWORDS:
        raise TypeError(f"Unexpected argument `{name}`.")
    if value is not None:
        raise NotImplementedError(f"`{name}` is not supported: {_KEYWORDS[name]}.")


class Refused(NotImplementedError, AttributeError):
    """Also an AttributeError, so that tools which look for a member with `getattr` go on without it."""


def refusal(name: str) -> Refused:
    reason = next((reason for names, reason in MEMBERS.items() if name in names.split()), _UNKNOWN)
    return Refused(f"A VLLMBridge has no `{name}`. {reason}.")


class Refusals(TransformerBridge):
    """Each member that is not `INHERITED` raises here, so a bridge has only those that its own classes define."""


def _refusing(name: str) -> Any:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise refusal(name)

    refuse.__name__ = name
    refuse.__doc__ = str(refusal(name))
    if callable(getattr(TransformerBridge, name)):
        return refuse
    return property(refuse)


for _name in dir(TransformerBridge):
    if not _name.startswith("_") and _name not in INHERITED:
        setattr(Refusals, _name, _refusing(_name))
