"""vLLM as it comes, compiled and with its graphs, capturing nothing."""

import torch
from vllm import LLM, SamplingParams

from ..shapes import Shape
from ..work import GREEDY, Row, Work


class Contender:
    def __init__(self, model: str, shape: Shape) -> None:
        self.llm = LLM(model, **shape.engine_options())
        self.shape = shape

    def prepare(self, row: Row) -> Work | None:
        if row.extra in ("patch", "harvest"):
            return None
        if row.extra == "score":
            return self._score(row)
        n_new = max(row.new_tokens, 1)
        params = SamplingParams(max_tokens=n_new, **GREEDY)

        def run(tokens):
            outputs = self.llm.generate([{"prompt_token_ids": ids} for ids in tokens.tolist()], params, use_tqdm=False)
            assert all(len(output.outputs[0].token_ids) == n_new for output in outputs)

        return Work(run, None, warm_up=not row.is_large)

    def _score(self, row: Row) -> Work:
        n_scored = row.n_scored
        # Flat lists are vLLM's fastest form of log-probabilities. With 0, each position has its own token's alone.
        params = SamplingParams(max_tokens=1, prompt_logprobs=0, flat_logprobs=True, **GREEDY)

        def run(tokens):
            outputs = self.llm.generate([{"prompt_token_ids": ids} for ids in tokens.tolist()], params, use_tqdm=False)
            scored = [output.prompt_logprobs for output in outputs]
            assert [each.token_ids[-n_scored:] for each in scored] == tokens[:, -n_scored:].tolist()
            return torch.tensor([each.logprobs[-n_scored:] for each in scored])

        # One call takes many seconds, so a few prompts warm it up.
        run(row.fresh_prompts(self.shape)[:64])
        return Work(run, None, warm_up=False)
