"""The code that the manual's pages show."""

import re


def samples(page, kind="python"):
    """Blocks marked `py`, and not `python`, need several GPUs."""
    return "".join(re.findall(rf"^```{kind}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
