"""The manual's tables of refusals. `python -m transformer_lens_vllm.authoring.refusals PAGE` renews them."""

import sys
from pathlib import Path

from ..lens.interface.refusals import HOOKS, MEMBERS
from ..lens.loading import UNSUPPORTED
from .pages import with_section


def renewed(page: str) -> str:
    arguments = {name: advice[0].upper() + advice[1:] for name, (_, advice) in UNSUPPORTED.items()}
    tables = []
    for title, table in (("Member", MEMBERS), ("Loading argument", arguments), ("Hook", HOOKS)):
        lines = [f"| {title} | Why, and what to do |", "|---|---|"]
        lines += [f"| `{'`, `'.join(names.split())}` | {reason} |" for names, reason in table.items()]
        tables.append("\n".join(lines))
    return with_section(page, "the refusals", "\n\n".join(tables))


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_text(renewed(file.read_text(encoding="utf-8")), encoding="utf-8")
