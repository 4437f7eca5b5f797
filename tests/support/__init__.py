"""Oracles, tiny random checkpoints, and the measure of agreement."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
PYTHIA = "EleutherAI/pythia-70m"
D_VOCAB = 320
HAS_GPU = torch.cuda.is_available()
ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
STARTUP = ROOT / "tests/startup"
# Family -> the URL of a server of its tiny model. `test_connect.py` sets it to run other tests through `connect`.
SERVERS = json.loads(os.environ.get("TESTS_SERVERS", "{}"))

_SHARED = {"vocab_size": D_VOCAB, "bos_token_id": 0, "eos_token_id": 0, "num_hidden_layers": 4, "hidden_size": 128}
TINY_CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(
        **_SHARED, num_attention_heads=4, num_key_value_heads=2, intermediate_size=192, max_position_embeddings=512
    ),
    # Biases everywhere, and fewer KV heads than two ranks.
    "llama_one_kv_head": lambda: transformers.LlamaConfig(
        **_SHARED,
        num_attention_heads=4,
        num_key_value_heads=1,
        intermediate_size=192,
        max_position_embeddings=512,
        attention_bias=True,
        mlp_bias=True,
    ),
    "gpt2": lambda: transformers.GPT2Config(**_SHARED, n_head=4, n_positions=128),
    "gpt_neox": lambda: transformers.GPTNeoXConfig(
        **_SHARED, num_attention_heads=4, intermediate_size=192, max_position_embeddings=512
    ),
}


def relative_error(ours, reference):
    assert ours.shape == reference.shape, f"shapes {tuple(ours.shape)} and {tuple(reference.shape)}"
    ours, reference = ours.detach().double().cpu(), reference.detach().double().cpu()
    # Masked attention scores must be masked alike, and say nothing about the size of the rest.
    if (masked := reference < -1e30).any():
        if not torch.equal(ours[masked], reference[masked]):
            return float("inf")
        ours, reference = ours[~masked], reference[~masked]
    difference = (ours - reference).norm()
    return 0.0 if difference == 0 else (difference / reference.norm()).item()


def assert_close(ours, reference, tolerance=1e-4, what=""):
    error = relative_error(ours, reference)
    assert error < tolerance, f"{what} relative error {error:.2g}, over {tolerance:g}"


def assert_caches_close(ours, reference, tolerance=1e-4):
    assert len(ours) > 0
    for name in ours:
        assert_close(ours[name], reference[name], tolerance, name)


def assert_same_tensors(ours, reference):
    """Under the same names."""
    assert ours.keys() == reference.keys()
    assert_caches_close(ours, reference)


def random_tokens(*shape, seed=0, d_vocab=D_VOCAB):
    return torch.randint(1, d_vocab, shape, generator=torch.Generator().manual_seed(seed))


def random_prompts(*lengths, seed=0):
    return [random_tokens(length, seed=seed + number).tolist() for number, length in enumerate(lengths)]


def random_vector(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def word_tokenizer():
    """Its words are "w1" to "w319". As in GPT-2, token 0 is BOS, EOS and padding at once."""
    vocabulary = {"<s>": 0, **{f"w{number}": number for number in range(1, D_VOCAB)}}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{{ bos_token }}{% for message in messages %} w2 {{ message.content }}{% endfor %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="<s>",
        pad_token="<s>",
        chat_template=template + "{% if add_generation_prompt %} w3{% endif %}",
    )


def byte_tokenizer():
    """For grammars, tools and reasoning, which need any text. As in `word_tokenizer`, token 0 is BOS and EOS."""
    names = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.add_tokens([f"<{number}>" for number in range(tokenizer.get_vocab_size(), D_VOCAB)])
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="<s>", pad_token="<s>", chat_template=template
    )


def save_tiny_model(config, folder, tokenizer=word_tokenizer):
    """Gains and biases are random too, so that dropping one shows."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                parameter.normal_(std=0.08)
            else:
                parameter.normal_(mean=0.0 if "bias" in name else 1.0, std=0.2)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def boot_oracle(name):
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers(name, device="cpu")


def python_path(*folders):
    """PYTHONPATH with these folders in front."""
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))


def engine_of(bridge):
    return bridge._context.backend.engine


@contextmanager
def restored(bridge):
    """Undo whatever a test did to a bridge that others share."""
    processing = bridge._context.processing
    settings = dict(vars(bridge.cfg))
    recompute = bridge.recompute
    yield
    bridge.reset_hooks(including_permanent=True)
    bridge.reset_saes()
    bridge.reset_weights()
    bridge.requires_grad_(False)
    bridge.recompute = recompute
    bridge._context = bridge._context.with_processing(processing, warn=False)
    vars(bridge.cfg).update(settings)
