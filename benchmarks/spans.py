"""What finding a span adds to tokenizing chats. It needs a tokenizer, and no model or GPU.

python -m benchmarks.spans --chats 10000
"""

import argparse
import random
import time
from types import SimpleNamespace
from typing import Any

from transformers import AutoTokenizer

from transformer_lens_vllm import spans
from transformer_lens_vllm.lens.text.codec import TextCodec
from transformer_lens_vllm.lens.text.locating import span_mask

REPLY = spans.role("assistant", turn=-1)
SPANS = {
    "The last reply": REPLY,
    "The last reply without its thinking": REPLY - spans.between("<think>", "</think>"),
    "Every reply": spans.role("assistant"),
    "A word": spans.text("Paris"),
    "All but the control tokens": ~spans.special(),
}
WORDS = "the of a river city 1887 tower why is built iron over, people. travel café north light".split()


def random_chats(n_chats: int) -> list[list[dict[str, str]]]:
    """Of one to three exchanges. A question has 5 to 40 words, and a reply 20 to 160, half of them thinking."""
    choose = random.Random(0)

    def words(fewest: int, most: int) -> str:
        return " ".join(choose.choices(WORDS, k=choose.randint(fewest, most)))

    def exchange() -> list[dict[str, str]]:
        reply = f"<think>{words(10, 80)}</think>{words(10, 80)}"
        return [{"role": "user", "content": f"Paris: {words(5, 40)}?"}, {"role": "assistant", "content": reply}]

    return [[message for _ in range(choose.randint(1, 3)) for message in exchange()] for _ in range(n_chats)]


def measure(tokenizer: Any, n_chats: int) -> dict[str, float]:
    """Seconds of this process' CPU time, for tokenizing and then for each span."""
    backend: Any = SimpleNamespace(tokenizer=tokenizer, info=SimpleNamespace(vision=None))
    codec = TextCodec(backend, SimpleNamespace(n_ctx=2**20))
    chats = random_chats(n_chats)
    started = time.process_time()
    batch = codec.batch(chats, check=False)
    seconds = {"Tokenizing": time.process_time() - started}
    for name, span in SPANS.items():
        started = time.process_time()
        mask = span_mask(codec, batch, span, missing="refuse")
        seconds[name] = time.process_time() - started
        if span is REPLY:
            said = tokenizer.decode(batch.tokens[-1, mask[-1]])
            assert said.split()[-5:] == chats[-1][-1]["content"].split()[-5:], f"the span holds {said!r}"
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chats", type=int, default=10_000)
    options = parser.parse_args()
    seconds = measure(AutoTokenizer.from_pretrained(options.tokenizer), options.chats)
    for name, own in seconds.items():
        print(f"| {name} | {own:.2f} s | {own / seconds['Tokenizing']:.1%} |")


if __name__ == "__main__":
    main()
