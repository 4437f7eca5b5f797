"""vllm-lens on vLLM's offline `LLM`. Its plugin always turns compilation and graphs off."""

from importlib.metadata import version
from typing import Any

import torch
import vllm
from vllm_lens import Hook, SteeringVector

from ..rows.passes import GREEDY, Pass, Runner
from ..shapes import NO_WARM_UP, Shape


class VllmLens:
    version = f"vllm-lens {version('vllm-lens')} on vLLM {vllm.__version__}"

    def __init__(self, model: str, shape: Shape) -> None:
        self.llm = vllm.LLM(model, kernel_config=NO_WARM_UP, **shape.engine_options())
        self.shape = shape

    def runner(self, row: Pass) -> Runner:
        layers = row.layers(self.shape)
        vectors = row.vectors(self.shape).bfloat16()
        first = vectors[0].clone()

        def add(context: Any, stream: torch.Tensor) -> torch.Tensor:
            return stream + first.to(stream)

        def params_of(prompt: int) -> vllm.SamplingParams:
            # The plugin takes its keys out of `extra_args`, so every request needs parameters of its own.
            extra: dict[str, Any] = {"output_residual_stream": layers}
            if row.extra == "steer":
                steering = SteeringVector(activations=vectors[prompt, None].clone(), layer_indices=layers)
                extra["apply_steering_vectors"] = [steering]
            elif row.extra == "hook":
                extra["apply_hooks"] = [Hook(fn=add, layer_indices=layers)]
            return vllm.SamplingParams(max_tokens=max(row.new_tokens, 1), extra_args=extra, **GREEDY)

        def run(tokens: torch.Tensor) -> list[torch.Tensor]:
            prompts = [{"prompt_token_ids": ids} for ids in tokens.tolist()]
            outputs = self.llm.generate(prompts, list(map(params_of, range(len(prompts)))), use_tqdm=False)
            return [output.activations["residual_stream"] for output in outputs]

        return Runner(run, lambda by_prompt: list(zip(*by_prompt, strict=True)))
