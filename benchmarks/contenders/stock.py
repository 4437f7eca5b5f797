"""vLLM as it comes, compiled and with its graphs, capturing nothing."""

from vllm import LLM, SamplingParams

from ..work import GREEDY, Row, Shape, Work


class Contender:
    def __init__(self, model: str, shape: Shape) -> None:
        self.llm = LLM(model, **shape.engine_options())

    def prepare(self, row: Row) -> Work | None:
        if row.extra in ("patch", "harvest"):
            return None
        n_new = max(row.new_tokens, 1)
        params = SamplingParams(max_tokens=n_new, **GREEDY)

        def run(tokens):
            outputs = self.llm.generate([{"prompt_token_ids": ids} for ids in tokens.tolist()], params, use_tqdm=False)
            assert all(len(output.outputs[0].token_ids) == n_new for output in outputs)

        return Work(run, None, warm_up=not row.is_large)
