"""Overlay files, and the commands that list, draft and check them."""

import re

import pytest
import torch
import transformers
from hypothesis import assume, given
from hypothesis import strategies as st

from transformer_lens_vllm.authoring.check import relative_error
from transformer_lens_vllm.authoring.table import renewed
from transformer_lens_vllm.authoring.tiny import save_tiny, shrink
from transformer_lens_vllm.cli import make_parser
from transformer_lens_vllm.protocol.overlay import (
    BLOCK_ROLES,
    ENTRY_POINT_GROUP,
    MODEL_ROLES,
    Conventions,
    OverlayError,
    load_overlay,
)

from ..support import ROOT
from ..support.families import CONFIGS, boot, save_config
from ..support.manual import samples

DOCS = ROOT / "docs"
LIKE_LLAMA = 'schema = 1\nextends = "llama"\n'
STARCODER2 = LIKE_LLAMA + (
    'model_types = ["starcoder2"]\nconventions.norm = "layer"\n'
    'block = { mlp_gate_in = "", mlp_in = "mlp.c_fc", mlp_out = "mlp.c_proj" }\n'
)


def tl_vllm(*argv):
    arguments = make_parser().parse_args(list(map(str, argv)))
    return arguments.run(arguments)


def write(file, text):
    file.write_text(text)
    return file


@pytest.fixture(scope="module")
def starcoder2(tmp_path_factory):
    return save_tiny(transformers.Starcoder2Config(hidden_size=1536), tmp_path_factory.mktemp("starcoder2"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LIKE_LLAMA + 'block.qvk = "x"', "`block.qvk`. Nearest: 'qkv'"),
        (LIKE_LLAMA + 'model.ln_finale = "x"', "`model.ln_finale`. Nearest: 'ln_final'"),
        (LIKE_LLAMA + "convention.rotary = true", "`convention`. Nearest: 'conventions'"),
        (LIKE_LLAMA + 'conventions.norm = "rmsnorm"', "`conventions.norm` cannot be 'rmsnorm'. Nearest: 'rms'"),
        (LIKE_LLAMA + 'conventions.rotary = "yes"', r"`bool`.*conventions\.rotary"),
        (LIKE_LLAMA + 'absent.attn.hook_patern = "x"', "`absent.attn.hook_patern`. Nearest: 'attn.hook_pattern'"),
        (LIKE_LLAMA + 'absent.hook_resid_mid = "x"', "`absent.hook_resid_mid`"),
        (LIKE_LLAMA + 'absent.neuron = "x"', "`absent.neuron`. Nearest: 'neurons'"),
        (LIKE_LLAMA + "block.o = 3", "`block.o` must be a module path"),
        (LIKE_LLAMA + 'block = "x"', "`block` must be a table"),
        (LIKE_LLAMA + 'block.attn = ""', "`block.attn` is required"),
        (LIKE_LLAMA + 'block = { mlp = "", mlp_out = "" }', "`block.mlp` or `block.mlp_out` is required"),
        ('schema = 1\nextends = "lama"', "Nearest: 'llama'"),
        ('schema = 1\nextends = "mine.toml"', "leads back"),
        ('extends = "llama"', "no `schema` key"),
        ('schema = 2\nextends = "llama"', "`schema = 2`"),
        ("schema = ", "not valid TOML"),
    ],
)
def test_a_mistake_in_a_file_is_named(tmp_path, text, message):
    with pytest.raises(OverlayError, match=message):
        load_overlay(write(tmp_path / "mine.toml", text))


@given(
    st.lists(st.dictionaries(st.sampled_from(BLOCK_ROLES), st.from_regex(r"[a-z][a-z_.]*", fullmatch=True)), max_size=4)
)
def test_the_last_file_in_a_chain_to_name_a_role_decides_it(tmp_path_factory, changes):
    folder, parent, expected = tmp_path_factory.mktemp("chain"), "llama", load_overlay("llama").block
    for number, change in enumerate([*changes, {}]):
        lines = [f'schema = 1\nextends = "{parent}"', *(f'block.{role} = "{path}"' for role, path in change.items())]
        parent = write(folder / f"{number}.toml", "\n".join(lines)).name
        expected |= {role: [path] for role, path in change.items()}
    overlay = load_overlay(folder / parent)
    assert (overlay.block, overlay.model_types) == (expected, [])


@given(st.sampled_from([role for role in BLOCK_ROLES if len(role) > 5]), st.integers(0, 5))
def test_a_doubled_letter_leads_back_to_its_role(tmp_path_factory, role, place):
    typo = role[: place + 1] + role[place:]
    assume(typo not in BLOCK_ROLES)
    with pytest.raises(OverlayError, match=f"Nearest: '{role}'"):
        load_overlay(write(tmp_path_factory.mktemp("typo") / "mine.toml", f'{LIKE_LLAMA}block.{typo} = "x"'))


@given(st.floats(0.1, 10), st.booleans())
def test_a_wrong_scale_shows_in_the_error(factor, by_median):
    x = torch.arange(1.0, 25).view(6, 4).double()
    assert relative_error("hook_embed", factor * x, x, by_median) == pytest.approx(abs(factor - 1), abs=1e-9)


def test_masks_shapes_and_nans_count_and_the_order_of_experts_does_not():
    scores = torch.tensor([[[1.0, torch.finfo(torch.float32).min], [2.0, 3.0]]])
    assert relative_error("attn.hook_attn_scores", scores.masked_fill(scores < 0, -torch.inf), scores) == 0
    for wrong in (scores.clamp(min=0), scores[:, :1], scores * torch.nan, scores.flip(1)):
        assert relative_error("attn.hook_attn_scores", wrong, scores) > 1
    chosen = torch.tensor([[0, 5], [3, 2]])
    assert relative_error("mlp.hook_expert_indices", chosen.flip(1), chosen) == 0
    assert relative_error("mlp.hook_expert_indices", chosen + 1, chosen) > 0.5


@given(st.integers(1, 80), st.sampled_from([(64, 8), (32, 32), (16, 1), (3, 1), (9, 3)]), st.sampled_from([64, 96]))
def test_shrinking_keeps_head_size_and_grouping(n_layers, heads, d_head):
    big = transformers.Qwen2Config(
        num_hidden_layers=n_layers,
        num_attention_heads=heads[0],
        num_key_value_heads=heads[1],
        hidden_size=heads[0] * d_head,
    )
    small = shrink(big)
    assert small.num_hidden_layers == len(small.layer_types) == min(n_layers, 4)
    assert small.hidden_size == small.num_attention_heads * d_head <= 4 * d_head
    assert small.num_attention_heads % small.num_key_value_heads == 0
    assert (small.num_key_value_heads < small.num_attention_heads) == (heads[1] < heads[0])


def test_one_branch_needs_a_parallel_block(tmp_path):
    (tmp_path / "one.toml").write_text('schema = 1\nextends = "llama"\n[conventions]\none_branch = true\n')
    with pytest.raises(OverlayError, match='needs `residual = "parallel"`'):
        load_overlay(tmp_path / "one.toml")


def test_the_table_of_families_is_current():
    page = (DOCS / "families.md").read_text()
    assert page == renewed(page), "run: python -m transformer_lens_vllm.authoring.table docs/families.md"


def test_the_guide_names_every_key():
    page = (DOCS / "overlays.md").read_text()
    assert [key for key in (*MODEL_ROLES, *BLOCK_ROLES, *Conventions.__struct_fields__) if f"`{key}`" not in page] == []


@pytest.mark.slow
def test_the_guides_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(samples(DOCS / "overlays.md"), {})
    assert tl_vllm("check-overlay", "arcee", "--overlay", "arcee.toml") == 0


@pytest.mark.slow
def test_another_packages_overlay_is_found_by_its_entry_point(starcoder2, tmp_path, monkeypatch, recwarn):
    for folder in ("their_overlays", "theirs-1.dist-info"):
        (tmp_path / folder).mkdir()
    write(tmp_path / "theirs-1.dist-info" / "METADATA", "Name: theirs\nVersion: 1\n")
    write(tmp_path / "theirs-1.dist-info" / "entry_points.txt", f"[{ENTRY_POINT_GROUP}]\ntheirs = their_overlays\n")
    write(tmp_path / "their_overlays" / "coder.toml", STARCODER2 + 'absent.attn.hook_rot_k = "they said so"')
    monkeypatch.syspath_prepend(tmp_path)
    with boot(starcoder2) as bridge:
        assert bridge.coverage.overlay == "coder"
        assert not [warning for warning in recwarn if "overlay" in str(warning.message)]
        assert "blocks.0.attn.hook_rot_q" in bridge.hook_dict
        with pytest.raises(KeyError, match="they said so"):
            bridge.run_with_cache([[1, 2]], names_filter="blocks.0.attn.hook_rot_k")


def test_hooks_lists_paths_shapes_and_absences(tiny, capsys):
    assert tl_vllm("hooks", tiny("llama")) == 0
    listing = capsys.readouterr().out
    assert re.search(r"blocks\.3\.attn\.hook_k +model\.layers\.3\.self_attn\.qkv_proj +\[batch, pos, 2, 32\]", listing)
    assert re.search(r"blocks\.0\.attn\.hook_pattern +\S+ +\[batch, 4, pos, pos\]", listing)
    assert "hook_pos_embed: this model has no learned position embedding" in listing


def test_tiny_checks_a_70b_model_from_its_config_alone(tmp_path, capsys):
    config = transformers.LlamaConfig(
        num_hidden_layers=80, hidden_size=8192, num_attention_heads=64, num_key_value_heads=8, intermediate_size=28672
    )
    assert tl_vllm("check-overlay", save_config(config, tmp_path), "--tiny") == 0
    table = capsys.readouterr().out
    assert re.search(r"blocks\.N\.attn\.hook_pattern +\d +\d\.\de-0[5-9] +1\.0e-03 +ok", table)
    assert re.search(r"gradient at blocks\.N\.hook_resid_pre +\d +\d\.\de-0[5-9] +1\.0e-03 +ok", table)
    assert "MISMATCH" not in table


def test_the_check_finds_a_mistake_that_the_boot_check_cannot(tmp_path, capsys):
    # The hook then comes before the embedding's factor, and nothing is recomputed from it.
    overlay = write(tmp_path / "early.toml", 'schema = 1\nextends = "granite"\nconventions.embed_norm = true')
    assert (
        tl_vllm("check-overlay", save_config(CONFIGS["granite"](), tmp_path / "model"), "--tiny", "--overlay", overlay)
        == 1
    )
    failed = {line.split("  ")[0] for line in capsys.readouterr().out.splitlines() if "MISMATCH" in line}
    assert failed == {"hook_embed", "gradient at hook_embed"}


def test_the_check_says_why_a_model_refuses_gradients(tiny, capsys):
    dtype = ["--dtype", "float16"] if torch.cuda.is_available() else []
    options = ["--vllm", "enable_lora=true", "--vllm", "fully_sharded_loras=true", "--vllm", "enforce_eager=true"]
    assert tl_vllm("check-overlay", tiny("llama"), *dtype, *options) == 0
    table = capsys.readouterr().out
    assert re.search(r"gradients +refused: .*fully_sharded_loras", table) and "gradient at" not in table
