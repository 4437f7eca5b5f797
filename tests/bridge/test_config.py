"""Changes to `cfg`."""

import copy
import pickle

import pytest

from ..support import random_tokens

TOKENS = random_tokens(2, 6)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ungroup_grouped_query_attention", True),
        ("attention_dir", "bidirectional"),
        ("output_logits_soft_cap", 30.0),
        ("eps", 0.1),
        ("n_layers", 2),
    ],
)
def test_a_change_of_cfg_that_the_engine_would_ignore_is_refused(llama, name, value):
    before = dict(vars(llama.cfg))
    with pytest.raises(NotImplementedError, match=name):
        setattr(llama.cfg, name, value)
    assert vars(llama.cfg) == before
    for own in (copy.copy(llama.cfg), copy.deepcopy(llama.cfg), pickle.loads(pickle.dumps(llama.cfg))):
        assert vars(own) == before
        setattr(own, name, value)


def test_settings_and_changes_that_mean_nothing_are_taken(llama):
    before = dict(vars(llama.cfg))
    try:
        llama.cfg.ungroup_grouped_query_attention = False
        llama.cfg.output_logits_soft_cap = 0.0
        llama.cfg.note = "mine"
        llama.cfg.use_attn_in = True
        assert llama.run_with_cache(TOKENS)[1]["blocks.0.hook_attn_in"].shape == (2, 6, 4, 128)
        with pytest.raises(ValueError, match="excludes use_attn_in"):
            llama.set_use_split_qkv_input(True)
    finally:
        llama.cfg.__dict__ = before
