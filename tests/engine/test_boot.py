"""Booting: what is refused, and what the boot check catches."""

import re
import warnings

import psutil
import pytest
import torch
import transformers

from transformer_lens_vllm import VLLMBridge
from transformer_lens_vllm.engine.boot import options, requirements
from transformer_lens_vllm.engine.boot.check import decode_findings
from transformer_lens_vllm.protocol.ops import EditOp, Positions
from transformer_lens_vllm.worker.audit import difference

from ..support import D_VOCAB, HAS_GPU, TINY_CONFIGS, assert_close, engine_of, random_tokens, save_tiny_model

ATTN_OUT, FIRST_INPUT = "blocks.0.hook_attn_out", "blocks.0.hook_resid_pre"
REFUSED = {
    "speculative_config": {"method": "medusa", "num_speculative_tokens": 2},
    "data_parallel_size": 2,
    "kv_transfer_config": {"kv_connector": "ExampleConnector", "kv_role": "kv_both"},
    "compilation_config": {"mode": 3},
    "distributed_executor_backend": "external_launcher",
    "worker_cls": "my.Worker",
    "model": "another",
    "kernel_config": {"monokernel": True},
    "additional_config": {"decode_backend": "latency_specialized"},
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_we_cannot_serve_is_refused_by_name(tiny, name):
    with pytest.raises(NotImplementedError, match=name):
        VLLMBridge.from_pretrained(tiny("llama"), **{name: REFUSED[name]})


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"tensor_paralel_size": 2}, TypeError, "tensor_parallel_size"),
        ({"fold_lm": True}, TypeError, "fold_lm"),
        ({"tensor_parallel_size": 0}, ValueError, "at least 1"),
        ({"n_ctx": 1}, ValueError, "at least 2"),
        ({"device": "cuda:3"}, ValueError, "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_wrong_keyword_says_what_is_right(tiny, keywords, error, message):
    with pytest.raises(error, match=message):
        VLLMBridge.from_pretrained(tiny("llama"), **keywords)


# Family, a line of its overlay, and what the error must name.
WRONG_OVERLAYS = {
    "missing path": (
        "llama",
        'block.attn = "self_atn"',
        r"Rank 0.*hook_attn_out.*model\.layers\.0\.self_atn.*self_attn",
    ),
    "wrong module": (
        "llama",
        'block.attn = "input_layernorm"',
        r"hook_resid_mid.*rank 0.*does not add up.*input_layernorm",
    ),
    "wrong width": ("gpt2", 'block.mlp = "mlp.c_fc"', r"hook_mlp_out at '.*mlp\.c_fc' on rank 0.*shape \(512,\)"),
    "swapped norms": ("gpt_neox", 'block.ln1 = "post_attention_layernorm"', r"rank 0"),
    "wrong convention": ("gpt_neox", 'conventions.qkv_layout = "chunks"', r"hook_v.*rank 0"),
    "wrong norm": ("gpt2", 'conventions.norm = "rms"', r"ln1\.hook_normalized.*not a norm of kind 'rms'"),
    "idle module": ("gpt2", 'model.pos_embed = "lm_head"', r"hook_pos_embed at 'lm_head' on rank 0: it never fired"),
    "no final norm": ("gpt2", 'model.ln_final = ""', r"unembed\.hook_in.*not what the model unembeds"),
    "fused gate": (
        "llama",
        'block.mlp_gate_in = ""\nblock.mlp_in = "mlp.gate_up_proj"',
        r"mlp\.hook_pre at '.*gate_up_proj'.*shape \(384,\)",
    ),
    "unembedding as embedding": ("llama", 'model.embed = "lm_head"', "does not embed the tokens"),
    "swapped embeddings": (
        "gpt2",
        'model.embed = ["transformer.wpe", "model.wpe"]\nmodel.pos_embed = ["transformer.wte", "model.wte"]',
        "does not embed the tokens",
    ),
    "swapped branches": ("gpt_neox", 'block.attn = "mlp"\nblock.mlp = "attention"', "holds the attention"),
    "norms on the stream": ("llama", 'conventions.residual = "post_ln"', "does not add up"),
}


@pytest.mark.parametrize(("family", "line", "message"), WRONG_OVERLAYS.values(), ids=WRONG_OVERLAYS)
def test_a_wrong_overlay_fails_at_boot(tiny, tmp_path, family, line, message):
    overlay = tmp_path / "wrong.toml"
    overlay.write_text(f'schema = 1\nextends = "{family}"\n{line}\n')
    with pytest.raises(ValueError, match=re.compile(message, re.DOTALL)):
        VLLMBridge.from_pretrained(tiny(family), overlay=overlay)


@pytest.mark.parametrize(
    ("site", "damaged"),
    [(None, None), (ATTN_OUT, Positions(3, 5)), (ATTN_OUT, Positions(7, 8)), (FIRST_INPUT, Positions(7, 8))],
    ids=["sound", "prompt", "decoded", "another token"],
)
def test_the_boot_check_sees_decoding_that_differs_from_one_eager_pass(llama, site, damaged):
    engine = engine_of(llama)

    def run(job):
        if damaged and not job.plan.eager:
            job.spec.writes[site] = [EditOp("scale", 0, damaged)]
            job.spec.tensors.append(torch.zeros(1, 1, 1))
        engine.run(job)

    findings = decode_findings(engine.runtime.info, random_tokens(200).tolist(), run, HAS_GPU)
    assert [finding[0] for finding in findings] == ([site] if damaged else [])


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('block.mlp_in = "self_attn.q_proj"', "neurons are no activation of it"),
        ('block.q = "self_attn.k_proj"\nblock.k = "self_attn.q_proj"', "these are the keys"),
    ],
)
def test_an_overlay_that_names_another_layer_of_the_right_width_fails_at_boot(tmp_path, lines, message):
    config = transformers.OPTConfig(
        vocab_size=D_VOCAB, hidden_size=128, num_hidden_layers=2, num_attention_heads=4, ffn_dim=128
    )
    (overlay := tmp_path / "wrong.toml").write_text(f'schema = 1\nextends = "opt"\n{lines}\n')
    with pytest.raises(ValueError, match=message):
        VLLMBridge.from_pretrained(save_tiny_model(config, tmp_path), overlay=overlay, model_impl="transformers")


def test_no_comparison_of_the_boot_check_passes_on_infinities():
    assert difference(torch.ones(3), torch.ones(3)) is None
    assert difference(torch.ones(3), torch.tensor([1.0, 1.0, torch.inf]))


def test_a_model_that_cannot_boot_gets_a_short_error_with_the_cause(tiny, tmp_path):
    transformers.GPTNeoConfig(architectures=["GPTNeoForCausalLM"]).save_pretrained(tmp_path / "neo")
    cases = [
        (tmp_path / "neo", {}, ValueError, "GPTNeoForCausalLM.*not supported"),
        (tmp_path / "missing", {}, FileNotFoundError, "no folder .*missing"),
        ("./checkpoints/run/7", {}, FileNotFoundError, "no folder"),
        (f"{tiny('llama')}/model.safetensors", {}, NotADirectoryError, "Pass the folder"),
        (tiny("llama"), {"gpu_memory_utilization": 7}, ValueError, "gpu_memory_utilization"),
        (tiny("llama"), {"dtype": "int8"}, ValueError, "dtype"),
    ]
    if not HAS_GPU:
        config = TINY_CONFIGS["llama"]()
        config.head_dim = 16
        cases.append((save_tiny_model(config, tmp_path / "narrow"), {}, RuntimeError, "cannot run.*head.*16"))
    for source, keywords, kind, cause in cases:
        with pytest.raises(kind, match=cause) as error:
            VLLMBridge.from_pretrained(source, **keywords)
        assert len(str(error.value)) < 600 and "new bridge" not in str(error.value)


def test_coverage_and_repr(llama):
    assert llama.coverage["blocks.3.attn.hook_z"] == (0,)
    assert "hook_pos_embed" not in llama.coverage
    assert re.search(r"blocks\.N\.hook_resid_pre +N = 0-3", str(llama.coverage))
    assert "4 layers, d_model=128, float32" in repr(llama)


def test_two_bridges_live_side_by_side_and_close_in_any_order(tiny, llama, llama_oracle):
    first, second = (VLLMBridge.from_pretrained(tiny(family)) for family in ("gpt2", "gpt_neox"))
    expected = second("w5 w6")
    _, cache = first.run_with_cache("w5 w6")
    first.close()
    assert_close(second("w5 w6"), expected, 1e-6)
    second.close()
    second.close()
    assert_close(llama("w5 w6"), llama_oracle("w5 w6"))
    assert cache["resid_post", 3].isfinite().all() and "closed" in repr(first)
    with pytest.raises(RuntimeError, match="closed"):
        first("w5")


def test_a_tokenizer_object_or_none(tiny, llama):
    with VLLMBridge.from_pretrained(tiny("llama"), tokenizer=llama.tokenizer, n_ctx=64) as bridge:
        assert bridge.cfg.n_ctx == 64
        assert_close(bridge("w5"), llama("w5"), 1e-5)
    with VLLMBridge.from_pretrained(tiny("llama"), skip_tokenizer_init=True) as bridge:
        assert_close(bridge([0, 5]), llama("w5"), 1e-5)
        with pytest.raises(ValueError, match="token ids only"):
            bridge("w5")


def test_an_old_vllm_is_refused_and_an_untested_one_is_warned_of():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        requirements.import_vllm()
        for version, build in [("0.35.0", "cuda"), ("0.36.1rc1", "cuda"), ("0.32.0+cpu", "cpu")]:
            requirements.check_release(version, build)
    for version, build in [("0.30.0", "cuda"), ("0.32.0", "cuda"), ("0.34.1", "cuda"), ("0.31.0", "cpu")]:
        with pytest.raises(ImportError, match=r"too old.*Model Runner V2(.|\n)*pip install"):
            requirements.check_release(version, build)
    with pytest.warns(UserWarning, match="boot check"):
        requirements.check_release("0.37.0", "cuda")


FAULTY_WORKERS = """
from transformer_lens_vllm.vllm_compat.worker import entry, peers
from transformer_lens_vllm.vllm_compat.worker.{platform} import Worker as Sound

class WithoutHooks(Sound):
    def load_model(self, *args, **kwargs):
        peers._ARRIVAL_SECONDS = 2
        (super(entry.LensWorker, self) if self.rank == 1 else super()).load_model(*args, **kwargs)

class OtherVersion(Sound):
    def load_model(self, *args, **kwargs):
        if self.rank == 1:
            entry.__version__ = "0.0.1"
        super().load_model(*args, **kwargs)
"""


@pytest.mark.slow
@pytest.mark.usefixtures("ranks")
@pytest.mark.parametrize(
    ("worker", "message"), [("WithoutHooks", "Rank 1.*never ran"), ("OtherVersion", r"Rank 1 runs.*0\.0\.1")]
)
def test_a_rank_without_our_worker_or_with_another_version_fails_the_boot(tiny, tmp_path, monkeypatch, worker, message):
    (tmp_path / "faulty.py").write_text(FAULTY_WORKERS.format(platform=options.device_type()))
    monkeypatch.syspath_prepend(tmp_path)
    sound = options.engine_options
    faulty = {"worker_cls": f"faulty.{worker}"}
    monkeypatch.setattr(options, "engine_options", lambda *args: (sound(*args)[0] | faulty, None))
    with pytest.raises((ValueError, RuntimeError), match=message):
        VLLMBridge.from_pretrained(tiny("llama"), tensor_parallel_size=2, enforce_eager=True)
    assert not [child for child in psutil.Process().children() if "Worker" in child.name()]
