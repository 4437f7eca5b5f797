"""`python -m benchmarks.report` writes the results into the README, its chart and the benchmarks' page."""

from pathlib import Path

from transformer_lens_vllm.authoring.pages import with_section

from . import chart, headlines, tables
from .results import Results

_ROOT = Path(__file__).parents[1]
CHART = _ROOT / "docs" / "speed.png"
PAGES = {_ROOT / "README.md": headlines.readme_sections, _ROOT / "docs" / "benchmarks.md": tables.page_sections}


def renewed(page: Path, results: Results) -> str:
    text = page.read_text(encoding="utf-8")
    for name, section in PAGES[page](results).items():
        text = with_section(text, f"the results, {name}", section)
    return text


def main() -> None:
    results = Results()
    for page in PAGES:
        page.write_text(renewed(page, results), encoding="utf-8")
    chart.draw(chart.bars_of(results), CHART)


if __name__ == "__main__":
    main()
