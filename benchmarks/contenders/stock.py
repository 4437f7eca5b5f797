"""vLLM as it comes, compiled and with its graphs, capturing nothing."""

from collections.abc import Sequence

import torch
import vllm
from PIL.Image import Image

from ..rows.images import QUESTION
from ..rows.passes import GREEDY, Pass, Runner
from ..shapes import IMAGE_TEXT, NO_WARM_UP, Shape, VisionShape


class Stock:
    version = f"vLLM {vllm.__version__}"

    def __init__(self, model: str, shape: Shape) -> None:
        options = shape.engine_options()
        if isinstance(shape, VisionShape):
            options["limit_mm_per_prompt"] = {"image": 1, "video": 0}
        if "speculative_config" in options:
            # It counts drafts only with its statistics on.
            options |= {"kernel_config": NO_WARM_UP, "disable_log_stats": False}
        self.llm = vllm.LLM(model, **options)
        self.shape = shape

    def runner(self, row: Pass) -> Runner:
        n_new = max(row.new_tokens, 1)
        params = vllm.SamplingParams(max_tokens=n_new, **GREEDY)

        def run(tokens: torch.Tensor) -> None:
            outputs = self.llm.generate([{"prompt_token_ids": ids} for ids in tokens.tolist()], params, use_tqdm=False)
            assert [len(output.outputs[0].token_ids) for output in outputs] == [n_new] * row.n_prompts

        return Runner(run, None)

    def accepted_drafts(self) -> int:
        return sum(each.value for each in self.llm.get_metrics() if each.name == "vllm:spec_decode_num_accepted_tokens")

    def look_at(self, images: Sequence[Image]) -> list[list[int]]:
        prompts = [{"prompt": IMAGE_TEXT + QUESTION, "multi_modal_data": {"image": image}} for image in images]
        outputs = self.llm.generate(prompts, vllm.SamplingParams(max_tokens=1, **GREEDY), use_tqdm=False)
        return [output.prompt_token_ids for output in outputs]
