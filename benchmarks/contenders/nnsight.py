"""nnsight on vLLM, with CUDA graphs and a tap after every block.

Work that is the same for every prompt is an edit, which goes to the engine once. The rest is one invoke a prompt.
nnsight ships each `with` block as source, with the variables that it names, so the blocks name little.
"""

from importlib.metadata import version
from typing import Any

import torch
import vllm
from nnsight import save
from nnsight.modeling.vllm import VLLM

from ..rows.passes import GREEDY, Pass, Runner
from ..shapes import NO_WARM_UP, Shape


class NNsight:
    version = f"nnsight {version('nnsight')} on vLLM {vllm.__version__}"

    def __init__(self, model: str, shape: Shape) -> None:
        options = {
            # On vLLM 0.30 its taps never fire in a whole decode graph, and it returns nothing.
            "compilation_config": {"cudagraph_mode": "PIECEWISE"},
            "kernel_config": NO_WARM_UP,
        }
        self.model = VLLM(model, dispatch=True, taps=["model.layers.*.output"], **shape.engine_options(), **options)
        self.shape = shape

    def runner(self, row: Pass) -> Runner:
        self.model.clear_edits()
        blocks = [self.model.model.layers[layer] for layer in row.layers(self.shape)]
        vectors = row.vectors(self.shape).bfloat16()
        n_steps = max(row.new_tokens, 1)
        if row.extra == "steer":
            return Runner(lambda tokens: self._steer(tokens, blocks[0], vectors, n_steps), lambda kept: [kept])
        self._install(blocks, vectors[0].clone() if row.extra == "hook" else None, n_steps)
        return Runner(
            lambda tokens: self._generate(tokens, n_steps), lambda by_prompt: list(zip(*by_prompt, strict=True))
        )

    def _generate(self, tokens: torch.Tensor, n_steps: int) -> list[torch.Tensor]:
        prompts = [{"prompt_token_ids": ids} for ids in tokens.tolist()]
        params = vllm.SamplingParams(max_tokens=n_steps, **GREEDY)
        outputs = self.model.vllm_entrypoint.generate(prompts, params, use_tqdm=False)
        assert not any(getattr(output, "nnsight_error", None) for output in outputs), "a block failed"
        return [output.saves["kept"] for output in outputs]

    def _install(self, blocks: list[Any], given: torch.Tensor | None, n_steps: int) -> None:
        """A block's output is two tensors whose sum is the stream. Rows stay on the card until the last step."""
        with self.model.edit() as (tracer, _):
            steps = [[] for _ in blocks]
            for _ in tracer.iter[:n_steps]:
                for block, rows in zip(blocks, steps, strict=True):
                    update, residual = block.output
                    if given is not None:
                        update += given.to(update.device)
                    rows.append(update + residual)
            kept = save(torch.stack([torch.cat(rows) for rows in steps]).cpu())  # noqa: F841

    def _steer(self, tokens: torch.Tensor, block: Any, vectors: torch.Tensor, n_steps: int) -> Any:
        with self.model.trace(max_tokens=n_steps, **GREEDY) as tracer:
            for ids, given in zip(tokens.tolist(), map(torch.clone, vectors), strict=True):
                with tracer.invoke(ids):
                    rows, vector = [], None
                    for _ in tracer.iter[:n_steps]:
                        update, residual = block.output
                        if vector is None:
                            vector = given.to(update.device)
                        update += vector
                        rows.append(update + residual)
                    kept = save(torch.cat(rows).cpu())
        return kept
