"""An overlay that leaves out a role fails the boot check, or leaves every other hook as it was."""

from contextlib import suppress

import pytest

from transformer_lens_vllm.protocol.overlay import OverlayError
from transformer_lens_vllm.protocol.sites import FLAGS

from ..support import assert_caches_close, random_tokens
from ..support.families import boot, save_family

# The family, its overlay, lines that leave roles out, and what the error must name.
LEFT_OUT = {
    "pos_embed": ("gpt2", "gpt2", 'model.pos_embed = ""', "hook_embed.*`pos_embed`"),
    "embed_norm": ("bloom", "bloom", "conventions.embed_norm = false", "hook_embed.*`embed_norm`"),
    "parallel ln2": ("gpt_neox", "gpt_neox", 'block.ln2 = ""', "hook_mlp_out.*`ln2`"),
    "one branch": ("nemotron_h", "nemotron_h", 'block.mlp_out = ""', "hook_attn_out.*`mlp_out`"),
    "ln1": ("gpt2", "gpt2", 'block.ln1 = ""', "hook_attn_out.*`ln1`"),
    "qkv with a bias": ("gpt2", "gpt2", 'block.qkv = ""', "hook_z.*`qkv`"),
    "k": ("llama", "llama", 'block.qkv = ""\nblock.q = "self_attn.qkv_proj"', "hook_attn_in.*name `k`"),
}


@pytest.mark.parametrize(("family", "parent", "lines", "message"), LEFT_OUT.values(), ids=LEFT_OUT)
def test_a_role_that_other_hooks_need_cannot_be_left_out(tmp_path, family, parent, lines, message):
    overlay = tmp_path / "mine.toml"
    overlay.write_text(f'schema = 1\nextends = "{parent}"\n{lines}\n')
    with pytest.raises(OverlayError, match=message):
        boot(save_family(family, tmp_path / "model"), overlay=overlay, enforce_eager=True)


def every_hook(folder, **options):
    """On the raw model, and in compatibility mode."""
    with boot(folder, enforce_eager=True, **options) as bridge:
        for flag in set(FLAGS.values()) - {"use_attn_in"}:
            setattr(bridge.cfg, flag, True)
        names = [name for name in bridge.coverage if not name.endswith("hook_attn_in")]
        raw = bridge.run_with_cache(random_tokens(1, 9), names_filter=names)[1]
        bridge.enable_compatibility_mode(disable_warnings=True)
        return raw, bridge.run_with_cache(random_tokens(1, 9), names_filter=names)[1]


@pytest.mark.slow
def test_each_role_is_needed_or_changes_no_other_hook(tiny, tmp_path):
    expected, overlay, booted = every_hook(tiny("gpt2")), tmp_path / "mine.toml", []
    for role in ("model.ln_final", "block.o", "block.ln2", "block.mlp", "block.mlp_in", "block.mlp_out"):
        overlay.write_text(f'schema = 1\nextends = "gpt2"\n{role} = ""\n')
        with suppress(OverlayError):
            for ours, theirs in zip(every_hook(tiny("gpt2"), overlay=overlay), expected, strict=True):
                assert_caches_close(ours, theirs)
            booted.append(role)
    assert booted == ["block.o", "block.mlp", "block.mlp_in", "block.mlp_out"]
