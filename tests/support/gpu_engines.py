"""Engines on a GPU, and a record of which steps ran in CUDA graphs."""

from transformer_lens_vllm import VLLMBridge

from . import random_vector
from .steps import Counted

PRE, POST = "blocks.1.hook_resid_pre", "blocks.3.hook_resid_post"
V, READ = random_vector(128), random_vector(128, seed=1) / 11
ENGINES = {
    "default": {},
    # By default Llama runs through the Transformers backend. vLLM's own code carries the stream in two halves.
    "native": {"model_class_overrides": {"LlamaForCausalLM": "vllm.model_executor.models.llama:LlamaForCausalLM"}},
    # What FlashAttention 2 and FlashInfer get.
    "piecewise-prompts": {"compilation_config": {"cudagraph_mode": "FULL_AND_PIECEWISE"}},
    "other-process": {"distributed_executor_backend": "mp"},
}


def in_graphs(name):
    return "resid" in name or name.endswith(("attn_out", "mlp_out", "hook_embed", "unembed.hook_in"))


def boot(folder, engine, **options):
    return VLLMBridge.from_pretrained(folder, **ENGINES[engine], **options)


class Steps(Counted):
    """`replays` are of the graph lane, and `piecewise` steps are also `eager`."""

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self.replays = self.graph_replays - self.piecewise
        self.eager += self.piecewise
