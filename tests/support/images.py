"""Tiny random checkpoints of the families that take images, and Hugging Face's values for a chat."""

import base64
import io
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from transformer_lens_vllm import VLLMBridge, edits, spans
from transformer_lens_vllm.authoring.judge import boot_uncompared

from . import D_VOCAB, assert_close, random_vector

GREEDY = {"do_sample": False, "stop_at_eos": False, "verbose": False, "return_type": "tokens", "reply_only": True}
D_MODEL = 128
_MARKERS = [
    *("<image>", "<open>", "<close>", "<video>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
]
IMAGE, OPEN, CLOSE, VIDEO = range(257, 261)
# As the real ones of Llava and SmolVLM, it reads only parts, and writes a space before text and none before an image.
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{{ '' if message.content[0].type == 'image' else ' ' }}"
    "{% for part in message.content %}{% if part.type == 'image' %}MARKER{% elif part.type == 'text' %}"
    "{{ part.text }}{% endif %}{% endfor %}{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_TEXT = {
    **{"vocab_size": D_VOCAB, "hidden_size": D_MODEL, "intermediate_size": 192, "num_hidden_layers": 4},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 512},
    **{"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0},
}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
_TOWER |= {"image_size": 32, "patch_size": 4}
_QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 48, "depth": 3, "num_heads": 2, "patch_size": 4}
_QWEN_TOWER |= {"out_hidden_size": D_MODEL}
_QWEN_IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": OPEN}
_QWEN_IDS |= {"vision_end_token_id": CLOSE, "tie_word_embeddings": False}


def _rope(*sections, **more):
    return {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections), **more}


CONFIGS = {
    "qwen3_vl": lambda: hf.Qwen3VLConfig(
        text_config={**_TEXT, "head_dim": 64, "rope_parameters": _rope(12, 10, 10, mrope_interleaved=True)},
        vision_config={**_QWEN_TOWER, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 64},
        **_QWEN_IDS,
    ),
    "qwen2_5_vl": lambda: hf.Qwen2_5_VLConfig(
        text_config={**_TEXT, "rope_parameters": _rope(8, 12, 12)},
        vision_config={**_QWEN_TOWER, "window_size": 16, "fullatt_block_indexes": [1]},
        **_QWEN_IDS,
    ),
    "qwen3_5": lambda: hf.Qwen3_5Config(
        text_config={
            **_TEXT,
            **{"head_dim": 256, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
            "layer_types": ["linear_attention", "full_attention"] * 2,
            "rope_parameters": _rope(11, 11, 10, mrope_interleaved=True, partial_rotary_factor=0.25),
        },
        vision_config={**_QWEN_TOWER, "num_position_embeddings": 64},
        **_QWEN_IDS,
    ),
    "gemma3": lambda: hf.Gemma3Config(
        text_config={
            **_TEXT,
            **{"head_dim": 64, "query_pre_attn_scalar": 48, "sliding_window": 24},
            "layer_types": ["sliding_attention", "full_attention"] * 2,
        },
        vision_config={**_TOWER, "vision_use_head": False},
        mm_tokens_per_image=16,
        image_token_index=IMAGE,
        boi_token_index=OPEN,
        eoi_token_index=CLOSE,
    ),
    "llava": lambda: hf.LlavaConfig(
        text_config={"model_type": "llama", **_TEXT},
        vision_config={"model_type": "clip_vision_model", **_TOWER, "patch_size": 8},
        image_token_index=IMAGE,
        image_seq_length=16,
    ),
    "smolvlm": lambda: hf.Idefics3Config(
        text_config={"model_type": "llama", **_TEXT},
        vision_config=dict(_TOWER),
        scale_factor=4,
        image_token_id=IMAGE,
        pad_token_id=0,
    ),
}
CONFIGS["smolvlm2"] = lambda: hf.SmolVLMConfig(**{**CONFIGS["smolvlm"]().to_dict(), "model_type": "smolvlm"})


def _tokenizer(adds_bos=False, **named):
    names = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_MARKERS)
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    ends = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "<s>")
    named = {"image_token": "<image>", **named}
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, extra_special_tokens=named, **ends)


def processor_of(family, patch_size=4, most_pixels=64 * 64):
    square = {"height": 32, "width": 32}
    if family == "gemma3":
        tokenizer = _tokenizer(boi_token="<open>", eoi_token="<close>")
        template = _TEMPLATE.replace("MARKER", "<open>")
        return hf.Gemma3Processor(hf.Gemma3ImageProcessor(size=square), tokenizer, template, image_seq_length=16)
    if family == "llava":
        images = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=square)
        options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        template = _TEMPLATE.replace("MARKER", "<image>")
        return hf.LlavaProcessor(images, _tokenizer(adds_bos=True), chat_template=template, **options)
    if family.startswith("smolvlm"):
        images = hf.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        template = _TEMPLATE.replace("MARKER", "<image>")
        return hf.Idefics3Processor(images, _tokenizer(), image_seq_len=4, chat_template=template)
    size = {"shortest_edge": 64, "longest_edge": most_pixels}
    images = hf.Qwen2VLImageProcessor(size=size, patch_size=patch_size)
    tokenizer = _tokenizer(video_token="<video>", vision_start_token="<open>", vision_end_token="<close>")
    template = _TEMPLATE.replace("MARKER", "<open><image><close>")
    if family == "qwen2_5_vl":
        return hf.Qwen2_5_VLProcessor(images, tokenizer, hf.Qwen2VLVideoProcessor(), chat_template=template)
    return hf.Qwen3VLProcessor(images, tokenizer, hf.Qwen3VLVideoProcessor(), chat_template=template)


def save_family(family, folder):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = hf.AutoModelForImageTextToText.from_config(CONFIGS[family]())
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                parameter.normal_(std=0.08)
            elif "norm" in name or "bias" in name:
                parameter.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    processor_of(family).save_pretrained(folder)
    return str(folder)


def boot(folder, load=boot_uncompared, **options):
    return load(folder, **{"n_ctx": 512, **options})


def picture(seed, width=48, height=32):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def url_of(image, kind="PNG", n_bytes=None):
    return "data:image/png;base64," + base64.b64encode(file_of(image, kind)[:n_bytes]).decode()


def said(*parts, role="user"):
    typed = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts]
    return {"role": role, "content": typed}


def ragged_chats():
    """One image, none, and three in two turns, of which two are neighbours."""
    turns = [said("Compare ", picture(1, 32, 56), picture(2)), said("Two.", role="assistant"), said(picture(3), "Now?")]
    return [[said(picture(0), "What is in this picture?")], [said("No picture here.")], turns]


class Oracle:
    """Hugging Face's model and processor, in float32 on the CPU."""

    def __init__(self, folder):
        kind = hf.AutoModelForImageTextToText
        self.model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
        self.model.requires_grad_(False)
        self.processor = hf.AutoProcessor.from_pretrained(folder)
        self.blocks = self.model.get_decoder().layers

    def inputs(self, chat):
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return dict(self.processor.apply_chat_template(chat, **options))

    def run(self, chat, vector=None):
        """One prompt's values by hook name. `vector` is added at the images' positions, before the second block."""
        inputs = self.inputs(chat)
        at_images = inputs["input_ids"][..., None] == self.model.config.image_token_id
        kept = {}

        def before(layer, module, args):
            x = args[0] + at_images * vector if layer == 1 and vector is not None else args[0]
            kept[f"blocks.{layer}.hook_resid_pre"] = x[0].detach().clone()
            return x, *args[1:]

        def after(layer, module, args, output):
            kept[f"blocks.{layer}.hook_resid_post"] = (output[0] if isinstance(output, tuple) else output)[0].clone()

        def pattern(module, args, output):
            kept["blocks.1.attn.hook_pattern"] = output[1][0]

        with ExitStack() as hooks:
            for layer, block in enumerate(self.blocks):
                hooks.enter_context(block.register_forward_pre_hook(partial(before, layer)))
                hooks.enter_context(block.register_forward_hook(partial(after, layer)))
            hooks.enter_context(self.blocks[1].self_attn.register_forward_hook(pattern))
            return {"logits": self.model(**inputs, use_cache=False).logits[0]} | kept

    def greedy(self, chat, n_new):
        inputs = self.inputs(chat)
        options = {"max_new_tokens": n_new, "do_sample": False, "eos_token_id": None, "repetition_penalty": 1.0}
        output = self.model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
        return output.sequences[0, -n_new:], torch.cat(output.logits)


def assert_pass_matches(bridge: VLLMBridge, oracle, chats, tolerance):
    """The stream, a pattern and the logits, with and without an edit at the images."""
    expected = [oracle.run(chat) for chat in chats]
    names = [name for name in expected[0] if name != "logits"]
    # A pattern takes another lane than the stream alone does.
    for own_names in (names, [name for name in names if "resid" in name]):
        logits, cache = bridge.run_with_cache(chats, names_filter=own_names, padding_side="right")
        for row, theirs in enumerate(expected):
            length = len(theirs["logits"])
            assert cache.input_ids[row, :length].tolist() == oracle.inputs(chats[row])["input_ids"][0].tolist()
            assert_close(logits[row, :length], theirs["logits"], tolerance, f"logits of prompt {row}")
            for name in own_names:
                ours = cache[name][row, :, :length, :length] if "pattern" in name else cache[name][row, :length]
                assert_close(ours, theirs[name], tolerance, f"{name} of prompt {row}")

    vector = random_vector(bridge.cfg.d_model).requires_grad_()
    direction = random_vector(bridge.cfg.d_vocab, seed=1)
    theirs = oracle.run(chats[0], vector)["logits"]
    (gradient,) = torch.autograd.grad(theirs[-1] @ direction, vector)
    for value in (vector.detach(), vector):
        logits = bridge(chats[0], fwd_hooks=[("blocks.1.hook_resid_pre", edits.Add(value, positions=spans.images()))])
        assert_close(logits[0], theirs, tolerance, "logits after an edit")
    assert_close(torch.autograd.grad(logits[0, -1].cpu() @ direction, vector)[0], gradient, 2 * tolerance, "gradient")


def assert_generation_matches(bridge: VLLMBridge, oracle, chats, tolerance, n_new=6):
    output = bridge.generate(chats, max_new_tokens=n_new, output_logits=True, **GREEDY)
    for row, chat in enumerate(chats):
        tokens, logits = oracle.greedy(chat, n_new)
        is_same = (output.sequences[row].cpu() == tokens).cumprod(0)
        # In half precision a near tie may fall the other way.
        assert is_same.all() or bridge.cfg.dtype != torch.float32
        n_compared = min(int(is_same.sum()) + 1, n_new)
        ours = torch.stack(output.logits)[:n_compared, row]
        assert_close(ours, logits[:n_compared], tolerance, f"logits of reply {row}")


def assert_tower_matches(bridge: VLLMBridge, oracle, tolerance):
    """In TransformerLens' form: two of the tower's blocks are read, and the projector's output is edited."""
    vision = bridge._context.info.vision
    marker = oracle.processor.apply_chat_template([said(picture(0))])
    inputs = bridge.prepare_multimodal_inputs([marker, marker + " and more"], [[picture(4)], [picture(5, 32, 64)]])
    model = oracle.model.model
    modules = model.get_submodule(vision.family.tower).named_modules()
    blocks = next(module for name, module in modules if name.endswith(("blocks", "layers")))
    expected = {}

    def keep(name, module, args, output):
        expected[name] = args[0] if name.endswith("_pre") else output

    def weighted(x, hook=None):
        """It shows the order of the rows."""
        return x * torch.linspace(0, 2, x.shape[-2]).to(x)[:, None]

    with ExitStack() as hooks:
        projector = model.get_submodule(vision.family.projector)
        hooks.enter_context(projector.register_forward_hook(lambda module, args, output: weighted(output)))
        for name, module in {
            vision.block_site(0, "hook_resid_pre"): blocks[0],
            vision.block_site(1, "mlp.hook_out"): blocks[1].mlp,
            vision.block_site(1, "hook_out"): blocks[1],
            "vision_projector.hook_out": projector,
        }.items():
            hooks.enter_context(module.register_forward_hook(partial(keep, name)))
        theirs = oracle.model(**{key: x.cpu() for key, x in inputs.items()}).logits

    edit = [("vision_projector.hook_out", weighted)]
    logits, cache = bridge.run_with_cache(
        inputs.pop("input_ids"), names_filter=list(expected), fwd_hooks=edit, **inputs
    )
    real = inputs["attention_mask"].bool().cpu()
    assert_close(logits.cpu()[real], theirs[real], tolerance, "logits")
    assert cache.keys() == expected.keys()
    for name, value in expected.items():
        assert_close(cache[name], value, tolerance, name)
