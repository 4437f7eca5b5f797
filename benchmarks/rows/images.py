"""Prompts with an image each. The time includes the processor and the vision tower."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..shapes import PATCH_PIXELS
from . import Check, Work

QUESTION = "What is in it?"


@dataclass(frozen=True)
class Images:
    """It delivers the last layer's stream to host memory. Stock vLLM gives each prompt's ids instead."""

    title: str
    n_prompts: int
    # Of a square image, in pixels.
    side: int

    def prepare(self, contender: Any, brief: bool) -> Work:
        n_prompts, side = (2, 64) if brief else (self.n_prompts, self.side)
        pixels = torch.randint(256, (n_prompts, side, side, 3), dtype=torch.uint8)
        images = [Image.fromarray(np.asarray(each)) for each in pixels]
        # The image's own, its two markers, and the question's bytes.
        n_tokens = (side // (2 * PATCH_PIXELS)) ** 2 + 2 + len(QUESTION)

        def check(by_prompt: Any) -> None:
            assert [len(each) for each in by_prompt] == [n_tokens] * n_prompts, "an image has other tokens"
            if isinstance(by_prompt, torch.Tensor):
                assert by_prompt.isfinite().all() and not by_prompt[0].equal(by_prompt[1]), "the images changed nothing"

        def work() -> Check:
            return partial(check, contender.look_at(images))

        return work


ROWS = {"images": Images("64 prompts with a 512 x 512 image, the last layer", 64, 512)}
