"""Tiny quantised checkpoints, each with a twin that holds its dequantised weights for Hugging Face."""

import re
import shutil
from functools import partial
from pathlib import Path

import torch
import transformers as hf
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from transformer_lens_vllm import VLLMBridge

from . import D_VOCAB, HAS_GPU, assert_close, edit_json, random_tokens, random_vector, relative_error, save_tiny_model

GROUP = 128
_SHARED = {
    "vocab_size": D_VOCAB,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "intermediate_size": 512,
    "max_position_embeddings": 512,
}
MODELS = {
    "dense": lambda: hf.LlamaConfig(**_SHARED, attention_bias=True),
    "experts": lambda: hf.Qwen3MoeConfig(
        **_SHARED, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=256, norm_topk_prob=True
    ),
    # DeepSeek-V3's latent attention, whose 576 outputs end in half a block, and its shared expert.
    "latent": lambda: hf.DeepseekV3Config(
        **_SHARED,
        q_lora_rank=128,
        first_k_dense_replace=1,
        n_routed_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=256,
        n_group=2,
        topk_group=1,
    ),
    "gpt_oss": lambda: hf.GptOssConfig(**_SHARED | {"max_position_embeddings": 2**17}, num_local_experts=8),
}


# Each takes a matrix `[out, in]`, and gives the checkpoint's tensors and the matrix that they stand for.


def _in_blocks(weight, rows, columns, dtype, name):
    rows, columns = rows or weight.shape[0], columns or weight.shape[1]
    padded = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    largest = 448 if dtype.is_floating_point else 127
    # Unlike scales, so that taking a neighbour's shows.
    scales = blocks.abs().amax(dim=(1, 3), keepdim=True) / largest * (1 + torch.rand_like(blocks[:, :1, :, :1]))
    scales = scales.bfloat16().float()
    codes = (blocks / scales if dtype.is_floating_point else (blocks / scales).round()).to(dtype)
    tensors = {"weight": codes.reshape(padded.shape)[: len(weight)], name: scales[:, 0, :, 0]}
    return tensors, (codes.float() * scales).reshape(padded.shape)[: len(weight)]


def _fp8_static(weight):
    """One scale for all matrices, so that vLLM need not round them again as it fuses them."""
    scale = torch.tensor(2**-11 * 1.25)
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.023)}, codes.float() * scale


def _int8_static(weight):
    tensors, matrix = _in_blocks(weight, 1, None, torch.int8, "weight_scale")
    return tensors | {"input_scale": torch.tensor([0.04])}, matrix


def _int4(weight, symmetric):
    """Codes from 0 to 15, and a zero point and a scale for each group."""
    groups = weight.unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(dim=2, keepdim=True) / 6).bfloat16().float()
    zeros = torch.full_like(scales, 8) if symmetric else torch.randint_like(scales, 6, 10)
    codes = (groups / scales + zeros).round().clamp(0, 15)
    return codes.flatten(1), zeros[..., 0], scales[..., 0].bfloat16(), ((codes - zeros) * scales).flatten(1)


def _words(codes, axis=1):
    return pack_to_int32((codes - 8).to(torch.int8), 4, packed_dim=axis)


def _compressed_int4(weight, symmetric):
    codes, zeros, scales, matrix = _int4(weight, symmetric)
    tensors = {"weight_packed": _words(codes), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
    return tensors | ({} if symmetric else {"weight_zero_point": _words(zeros, axis=0)}), matrix


def _gptq(weight):
    codes, zeros, scales, matrix = _int4(weight, symmetric=True)
    groups = torch.arange(weight.shape[1], dtype=torch.int32) // GROUP
    return {"qweight": _words(codes).T, "qzeros": _words(zeros.T - 1), "scales": scales.T, "g_idx": groups}, matrix


def _awq(weight):
    def words(x):
        return _words(x.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1))

    codes, zeros, scales, matrix = _int4(weight, symmetric=False)
    return {"qweight": words(codes), "qzeros": words(zeros), "scales": scales.T}, matrix


def _compressed(layout, weights, inputs=None):
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    ignore = ["lm_head", "re:.*mlp.gate$"]
    return {"quant_method": "compressed-tensors", "format": layout, "ignore": ignore, "config_groups": {"all": scheme}}


_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
_ROUTERS = {"modules_to_not_convert": ["model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]}
_FOUR_BITS = {"bits": 4, "group_size": GROUP}
# Name -> the config's `quantization_config`, and what quantises a matrix.
FORMATS = {
    "fp8-blocks": (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [GROUP, GROUP], **_ROUTERS},
        partial(_in_blocks, rows=GROUP, columns=GROUP, dtype=torch.float8_e4m3fn, name="weight_scale_inv"),
    ),
    "fp8-channels": (
        _compressed("float-quantized", _FP8 | {"strategy": "channel"}, _FP8 | {"strategy": "token", "dynamic": True}),
        partial(_in_blocks, rows=1, columns=None, dtype=torch.float8_e4m3fn, name="weight_scale"),
    ),
    "fp8-static": ({"quant_method": "fp8", "activation_scheme": "static", **_ROUTERS}, _fp8_static),
    "int8-static": (
        _compressed("int-quantized", _INT8 | {"strategy": "channel"}, _INT8 | {"strategy": "tensor", "dynamic": False}),
        _int8_static,
    ),
    "int4": (_compressed("pack-quantized", _INT4 | {"symmetric": True}), partial(_compressed_int4, symmetric=True)),
    "int4-zeros": (
        _compressed("pack-quantized", _INT4 | {"symmetric": False}),
        partial(_compressed_int4, symmetric=False),
    ),
    "gptq": ({"quant_method": "gptq", **_FOUR_BITS, "sym": True, "desc_act": False}, _gptq),
    "gptq-head": ({"quant_method": "gptq", **_FOUR_BITS, "sym": True, "desc_act": False, "lm_head": True}, _gptq),
    "awq": ({"quant_method": "awq", **_FOUR_BITS, "zero_point": True, "version": "gemm"}, _awq),
    "mxfp4": ({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}, None),
}
ROUNDS_INPUTS = ("fp8-blocks", "fp8-channels", "fp8-static", "int8-static")


def _mxfp4(name, weights):
    """Random codes for gpt-oss's experts, which Hugging Face's own function reads."""
    n_experts, d_in, d_out = weights[name].shape
    blocks = torch.randint(256, (n_experts, d_out, d_in // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, convert_moe_packed_tensors(blocks, scales).cpu()


def save_quantised(model, form, folder):
    """The folders of the checkpoint and of its twin."""
    twin = Path(save_tiny_model(MODELS[model](), Path(folder) / "twin"))
    own = Path(shutil.copytree(twin, Path(folder) / "quantised"))
    settings, quantise = FORMATS[form]
    weights = {name: x.bfloat16() for name, x in load_file(twin / "model.safetensors").items()}
    stored = {}
    matrices = r"(_proj|lm_head)\.weight$" if settings.get("lm_head") else r"_proj(_with_mqa)?\.weight$"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for name in weights:
            if form == "mxfp4" and name.endswith("_proj"):
                tensors, weights[name] = _mxfp4(name, weights)
                stored |= tensors
            elif form != "mxfp4" and re.search(matrices, name):
                # Halved, since larger scores make attention magnify every rounding.
                tensors, weights[name] = quantise(weights[name].float() / 2)
                stored |= {name.removesuffix("weight") + kind: x for kind, x in tensors.items()}
            else:
                stored[name] = weights[name]
    save_file({name: x.float().contiguous() for name, x in weights.items()}, twin / "model.safetensors")
    save_file({name: x.contiguous() for name, x in stored.items()}, own / "model.safetensors")
    edit_json(own / "config.json", quantization_config=settings, dtype="bfloat16")
    return str(own), str(twin)


def boot(folder, **options):
    small = {"max_num_batched_tokens": 256, "max_num_seqs": 8, "n_ctx": 128}
    if HAS_GPU:
        small |= {"cudagraph_capture_sizes": [1, 64], "kv_cache_memory_bytes": 2**28, "gpu_memory_utilization": 0.02}
    return VLLMBridge.from_pretrained(folder, **small | options)


def load_twin(folder):
    plain = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    return hf.AutoModelForCausalLM.from_pretrained(folder, **plain).requires_grad_(False)


def assert_same_weights(bridge, twin):
    """To the last bit of bfloat16."""
    pairs = {"W_U": (bridge.W_U, twin.lm_head.weight.T)}
    for number, (ours, theirs) in enumerate(zip(bridge.blocks, twin.model.layers, strict=True)):
        for letter in "QKV":
            linear = getattr(theirs.self_attn, f"{letter.lower()}_proj")
            matrix = linear.weight.unflatten(0, (4, -1)).mT
            pairs[f"{number}.W_{letter}"] = getattr(ours.attn, f"W_{letter}"), matrix
            if linear.bias is not None:
                pairs[f"{number}.b_{letter}"] = getattr(ours.attn, f"b_{letter}"), linear.bias.view(4, -1)
        pairs[f"{number}.W_O"] = ours.attn.W_O, theirs.self_attn.o_proj.weight.T.unflatten(0, (4, -1))
        if theirs.self_attn.o_proj.bias is not None:
            pairs[f"{number}.b_O"] = ours.attn.b_O, theirs.self_attn.o_proj.bias
        for name, part in {"W_gate": "gate_proj", "W_in": "up_proj", "W_out": "down_proj"}.items():
            if hasattr(theirs.mlp, part):
                pairs[f"{number}.{name}"] = getattr(ours.mlp, name), getattr(theirs.mlp, part).weight.T
    for name, (ours, theirs) in pairs.items():
        assert torch.equal(ours.cpu(), theirs.bfloat16()), f"{name}: relative error {relative_error(ours, theirs):.2g}"


def assert_same_branches(bridge, twin, form):
    """Each branch's output and gradient, from the input and the gradient that it had on the bridge.

    By the median token, since rounding sends a few to other experts. The skip connection hides nothing this way.
    """
    tokens = random_tokens(2, 24)
    leaves = ("hook_resid_pre", "hook_attn_out", "hook_resid_mid", "hook_mlp_out", "ln1.hook_in", "hook_mlp_in")
    bridge.set_use_hook_mlp_in(True)
    _, cache = bridge.run_with_cache(
        tokens, names_filter=lambda name: name.endswith(leaves), return_type="loss", incl_bwd=True, device="cpu"
    )
    bridge.set_use_hook_mlp_in(False)
    # FP8 keeps three bits of each activation, which an MLP rounds twice. bfloat16 keeps seven.
    tolerance = 0.1 if form in ROUNDS_INPUTS else 0.02
    rotation = twin.model.rotary_emb(torch.zeros(()), torch.arange(24)[None])
    mask = torch.full((1, 1, 24, 24), -1e9).triu(1)
    for number, block in enumerate(twin.model.layers):

        def attention(x, block=block):
            return block.self_attn(block.input_layernorm(x), position_embeddings=rotation, attention_mask=mask)[0]

        def mlp(x, block=block):
            output = block.mlp(block.post_attention_layernorm(x))
            return output[0] if isinstance(output, tuple) else output

        for branch, start, end in ((attention, "ln1.hook_in", "hook_attn_out"), (mlp, "hook_mlp_in", "hook_mlp_out")):
            start, end = f"blocks.{number}.{start}", f"blocks.{number}.{end}"
            x = cache[start].detach().float().requires_grad_()
            output = branch(x)
            (gradient,) = torch.autograd.grad(output, x, cache[f"{end}_grad"].float())
            for name, expected in ((end, output), (f"{start}_grad", gradient)):
                # The last position has no loss.
                errors = ((cache[name].float() - expected).norm(dim=-1) / expected.norm(dim=-1))[:, :-1]
                assert errors.median() < tolerance, f"{name}: relative error {errors.median():.2g}"


def assert_same_gradient(bridge, twin, form):
    """Through the whole model, from the logits to a vector that is added to the embedding."""
    tokens, direction = random_tokens(2, 24), random_vector(D_VOCAB)
    vector = torch.zeros(2, 24, 256, requires_grad=True)
    logits = bridge.run_with_hooks(tokens, fwd_hooks=[("hook_embed", lambda x, hook: x + vector.to(x))])
    expected = twin(inputs_embeds=twin.model.embed_tokens(tokens) + vector).logits
    ours, theirs = (
        torch.autograd.grad((each.cpu() @ direction.to(each.dtype)).sum(), vector)[0] for each in (logits, expected)
    )
    errors = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)
    assert errors.median() < (0.25 if form in ROUNDS_INPUTS else 0.08), f"relative error {errors.median():.2g}"


def assert_heads_sum(bridge, form):
    attention = bridge.blocks[1].attn
    names = ["blocks.1.attn.hook_z", "blocks.1.attn.hook_result", "blocks.1.hook_attn_out"]
    bridge.set_use_attn_result(True)
    _, cache = bridge.run_with_cache(random_tokens(2, 24), names_filter=names)
    bridge.set_use_attn_result(False)
    z, results, output = (cache[name].float() for name in names)
    assert_close(results, torch.einsum("bphd,hdm->bphm", z, attention.W_O.float()), 0.005)
    assert_close(results.sum(dim=2) + attention.b_O, output, 0.1 if form in ROUNDS_INPUTS else 0.01)


def assert_matches_twin(bridge, twin_folder, form):
    twin = load_twin(twin_folder)
    assert_same_weights(bridge, twin)
    assert_heads_sum(bridge, form)
    assert_same_branches(bridge, twin, form)
    assert_same_gradient(bridge, twin, form)
