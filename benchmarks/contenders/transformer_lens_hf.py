"""TransformerLens on Hugging Face: batched, caching only the names asked for, with no logits that nobody reads."""

import torch
from transformer_lens import patching
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ..shapes import Shape
from ..work import ONCE, TOP_K, TWICE, Row, Work, logit_difference, random_sae

# As many as one of vLLM's steps takes. Attention scores are held whole, so more would only cost memory.
BATCH_TOKENS = 16384
# A decode step costs the same at any of these lengths.
NEW_TOKENS = 32


class Contender:
    def __init__(self, model: str, shape: Shape) -> None:
        self.shape, self.device = shape, "cuda" if torch.cuda.is_available() else "cpu"
        dtype = getattr(torch, shape.dtype)
        with torch.device(self.device):
            weights = AutoModelForCausalLM.from_config(
                AutoConfig.from_pretrained(model), dtype=dtype, attn_implementation="eager"
            )
        self.bridge = TransformerBridge.boot_transformers(
            model,
            hf_model=weights.eval(),
            tokenizer=AutoTokenizer.from_pretrained(model),
            device=self.device,
            dtype=dtype,
        )
        with torch.no_grad():
            self._generate(torch.ones(2, 16, dtype=torch.long), [], [], 2)

    def prepare(self, row: Row) -> Work | None:
        # It has no writer, and a long job is only more of the same batches.
        if row.is_large or row.extra in ("probes", "clamp", "head"):
            return None
        if row.extra == "patch":
            return Work(self._patch, None, **ONCE)
        layers = row.layers(self.shape)
        names = [f"blocks.{layer}.hook_out" for layer in layers]
        if row.extra == "sae":
            return self._features(row, names[0], layers[0] + 1)
        vectors = row.vectors(self.shape).to(self.device, torch.bfloat16)
        unit = row.direction(self.shape).to(self.device, torch.bfloat16)
        edit = {
            "steer": lambda stream, hook: stream + vectors[:, None],
            "project": lambda stream, hook: stream - (stream @ unit)[..., None] * unit,
            "hook": lambda stream, hook: stream + vectors[0],
        }.get(row.extra)
        edits = [(name, edit) for name in names if edit]
        if row.new_tokens:
            return Work(
                lambda tokens: self._generate(tokens, names, edits, NEW_TOKENS), list, new_tokens=NEW_TOKENS, **ONCE
            )
        options = {"names_filter": names, "device": "cpu", "return_type": None}
        options |= {"output_attentions": False, "use_cache": False, "logits_to_keep": 1}
        if row.extra == "early exit":
            options["stop_at_layer"] = layers[-1] + 1

        def run(tokens):
            with self.bridge.hooks(fwd_hooks=edits):
                batches = tokens.to(self.device).split(BATCH_TOKENS // row.length)
                return [self.bridge.run_with_cache(batch, **options)[1] for batch in batches]

        def activations(caches):
            return [[x for cache in caches for x in cache[name]] for name in names]

        if row.n_prompts == 1:
            return Work(run, activations)
        return Work(run, activations, n_prompts=(8 if row.all_layers else 64) if row.length > 16 else None, **TWICE)

    def _features(self, row: Row, name: str, stop: int) -> Work:
        sae = random_sae(self.shape, self.device)
        options = {"names_filter": name, "stop_at_layer": stop, "output_attentions": False, "use_cache": False}

        def run(tokens):
            batches = tokens.to(self.device).split(BATCH_TOKENS // row.length)
            tops = [sae.encode(self.bridge.run_with_cache(batch, **options)[1][name]).topk(TOP_K) for batch in batches]
            return [torch.cat(part).cpu() for part in zip(*tops, strict=True)]

        return Work(run, None, **TWICE)

    def _generate(self, tokens, names, edits, n_new):
        """`return_cache` takes one prompt only, and runs it a second time, so hooks keep each step's rows."""
        steps = {name: [] for name in names}
        keep = [(name, lambda stream, hook, kept=kept: kept.append(stream)) for name, kept in steps.items()]
        with self.bridge.hooks(fwd_hooks=[*edits, *keep]):
            self.bridge.generate(tokens.to(self.device), n_new, stop_at_eos=False, do_sample=False, verbose=False)
        return [torch.cat(kept, dim=1).cpu() for kept in steps.values()]

    def _patch(self, tokens):
        tokens = tokens.to(self.device)
        names = [f"blocks.{layer}.hook_resid_pre" for layer in range(self.shape.n_layers)]
        clean = self.bridge.run_with_cache(tokens.flip(1), names_filter=names)[1]
        return patching.get_act_patch_resid_pre(self.bridge, tokens, clean, logit_difference).cpu()
