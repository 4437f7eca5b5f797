"""Small tokenizers whose chat templates have the forms of published ones, with the habits that make spans hard."""

from functools import cache

import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from . import D_VOCAB

# It trims, opens with a system message of its own, quotes a tool's result, and ends a tool call with another token.
_LLAMA3 = """{{ bos_token }}{% set own = messages[0].role == 'system' %}<|start_header_id|>system<|end_header_id|>

Today: Paris time.

{{ messages[0].content | trim if own }}<|eot_id|>
{%- for m in messages[1 if own else 0:] %}<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}
{{- '<|end_header_id|>\\n\\n' }}
{%- if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}<|eom_id|>
{%- elif m.role == 'tool' %}{{ m.content | tojson }}<|eot_id|>
{%- else %}{{ m.content | trim }}<|eot_id|>{% endif %}
{%- endfor %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' if add_generation_prompt }}"""

# It trims, calls the assistant "model", puts the system message into the first user's turn, and reads parts.
_GEMMA = """{% macro said(m) %}{% if m.content is string %}{{ m.content | trim }}
{%- else %}{% for part in m.content %}{{ part.text | trim }}{% endfor %}{% endif %}{% endmacro %}
{{- bos_token }}{% set own = messages[0].role == 'system' %}
{%- for m in messages[1 if own else 0:] %}<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}
{{ said(messages[0]) + '\\n\\n' if own and loop.first }}{{ said(m) }}<end_of_turn>
{% endfor %}{{ '<start_of_turn>model\\n' if add_generation_prompt }}"""

# It drops the thinking of earlier turns, rewrites that of later ones, and gives a tool's result as a user's turn.
_QWEN3 = """{% set last = namespace(question=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}
{%- if m.role == 'tool' %}{{ '<|im_start|>user\\n<tool_response>\\n' + m.content + '\\n</tool_response>' }}
{%- elif m.role != 'assistant' %}{{ '<|im_start|>' + m.role + '\\n' + m.content }}
{%- else %}{% set parts = (m.content or '').split('</think>') %}
{%- set thought = m.reasoning_content or (parts[0].split('<think>')[-1] if parts | length > 1 else '') %}
{{- '<|im_start|>assistant\\n' }}
{%- if loop.index0 > last.question and (loop.last or thought) %}
{{- '<think>\\n' + thought.strip('\\n') + '\\n</think>\\n\\n' }}{% endif %}
{{- parts[-1].lstrip('\\n') }}
{%- for call in m.tool_calls or [] %}{{ '<tool_call>\\n' }}{{ call.function | tojson }}{{ '\\n</tool_call>' }}
{%- endfor %}{% endif %}{{ '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}
{{- '<think>\\n\\n</think>\\n\\n' if enable_thinking is false }}{% endif %}"""

# It has no headers, moves the system message into a final user's turn, and demands that the roles alternate.
_MISTRAL = """{% set own = messages[0].role == 'system' %}{% set rest = messages[1 if own else 0:] %}
{%- for m in rest if m.role != 'tool' and not m.tool_calls %}
{%- if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Roles must alternate.') }}{% endif %}
{%- endfor %}{{ bos_token }}
{%- for m in rest %}
{%- if m.role == 'user' %}[INST] {{ messages[0].content + '\\n\\n' if own and loop.last }}{{ m.content }}[/INST]
{%- elif m.tool_calls %}[TOOL_CALLS] [{{ m.tool_calls[0].function | tojson }}]{{ eos_token }}
{%- elif m.role == 'tool' %}[TOOL_RESULTS] {"content": {{ m.content }}}[/TOOL_RESULTS]
{%- else %} {{ m.content | trim }}{{ eos_token }}{% endif %}
{%- endfor %}"""

# The template, and the control tokens with BOS and EOS first.
_FORMS = {
    "llama3": (_LLAMA3, "<|begin_of_text|> <|eot_id|> <|eom_id|> <|start_header_id|> <|end_header_id|>"),
    "gemma": (_GEMMA, "<bos> <eos> <start_of_turn> <end_of_turn>"),
    "qwen3": (_QWEN3, "<|endoftext|> <|im_end|> <|im_start|>"),
    "mistral": (_MISTRAL, "<s> </s> [INST] [/INST] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS]"),
}
FORMS = list(_FORMS)
# "_" stands for a space. Any other text is spelt in bytes, so that most characters beyond ASCII span tokens.
_MERGES = "P+a Pa+r Par+i Pari+s _+Paris _+a _+b a+b _+_ Y+e Ye+s _+Yes _+i _i+s e+r u+s us+er a+s s+t n+t"


@cache
def tokenizer_of(form):
    """It has the tiny models' vocabulary size."""
    template, names = _FORMS[form]
    controls = names.split()
    make = _byte_level if form in ("llama3", "qwen3") else _with_byte_fallback
    tokenizer = make(controls)
    if form == "llama3":
        # As GPT-NeoX's does, it leaves a token's spaces out of its offsets.
        tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    tokenizer.add_special_tokens(controls)
    if form == "qwen3":
        tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.add_tokens([f"<{number}>" for number in range(tokenizer.get_vocab_size(), D_VOCAB)])
    bos, eos = controls[:2]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=bos, eos_token=eos, pad_token=bos, chat_template=template
    )


def _model(alphabet, space, **options):
    merges = [tuple(each.replace("_", space).split("+")) for each in _MERGES.split()]
    names = dict.fromkeys([*alphabet, *(part for pair in merges for part in (*pair, "".join(pair)))])
    return Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, merges, **options))


def _byte_level(controls):
    tokenizer = _model([*controls, *sorted(pre_tokenizers.ByteLevel.alphabet())], "Ġ")
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _with_byte_fallback(controls):
    spelt = [chr(byte) if 32 < byte < 127 else f"<0x{byte:02X}>" for byte in range(256)]
    tokenizer = _model([*controls, *spelt], "▁", byte_fallback=True)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def use_tokenizer(patch, bridge, tokenizer):
    patch.setattr(bridge._context.backend, "tokenizer", tokenizer)
    return bridge


def chat(*contents, system=None):
    """The user and the assistant take turns."""
    turns = [{"role": ("user", "assistant")[number % 2], "content": each} for number, each in enumerate(contents)]
    return [{"role": "system", "content": system}] * (system is not None) + turns
