"""The notebook benchmark's figures, as lines while they come and as tables at the end."""

import statistics

from ..turns import Result
from .rows import OURS, ROWS, THEIRS

# Contender -> row -> result, for one shape.
Results = dict[str, dict[str, Result]]


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.1f} GB"


def line(row: str, result: Result) -> str:
    if "text" in result:
        return f"{row}:\n{result['text']}"
    if row == "boot":
        held = gigabytes(result["allocated_bytes"])
        return f"booted in {result['seconds']:.0f} s on {result['card']}; weights and any KV cache take {held}"
    parts = [f"{result['seconds'] * 1e3:.1f} ms (of {len(result['times'])})"] if "seconds" in result else []
    if "peak_extra_bytes" in result and ROWS[row].has_gradients:
        parts.append(f"peak {gigabytes(result['peak_extra_bytes'])} beyond {gigabytes(result['before_bytes'])}")
        if ROWS[row].within_80_gb:
            names = ("peak_reserved", "peak_process", "ballast", "others", "free")
            parts += [f"{name.replace('_', ' ')} {gigabytes(result[f'{name}_bytes'])}" for name in names]
    return f"{row}: {', '.join([*parts, result['error']] if 'error' in result else parts)}"


def succeeded(result: Result | None) -> bool:
    return result is not None and "error" not in result


def summarise(results: Results, shape: str, rows: list[str]) -> Result:
    """Ratios are TransformerLens' time over ours. A forward row that should have one and has none is `missing`."""
    ratios, forward, missing = {}, {}, []
    for row in rows:
        ours, theirs = (results.get(name, {}).get(row) for name in (OURS, THEIRS))
        if succeeded(ours) and succeeded(theirs):
            ratios[row] = theirs["seconds"] / ours["seconds"]
        if ROWS[row].has_gradients or ROWS[row].once or not ROWS[row].is_for(THEIRS, shape):
            continue
        if row in ratios:
            forward[row] = ratios[row]
        else:
            missing.append(row)
    summary = {"ratios": ratios, "missing": missing}
    if forward:
        worst = min(forward, key=forward.__getitem__)
        summary |= {"worst_row": worst, "geometric_mean": statistics.geometric_mean(forward.values())}
    return summary


def cell(row: str, result: Result | None) -> str:
    if not succeeded(result):
        return "failed" if result else "not run"
    has_memory = ROWS[row].has_gradients and "peak_extra_bytes" in result
    return f"{result['seconds'] * 1e3:,.1f}" + (f"; {gigabytes(result['peak_extra_bytes'])}" if has_memory else "")


def print_table(results: Results, shape: str, rows: list[str]) -> None:
    summary = summarise(results, shape, rows)
    ratios = summary["ratios"]
    print(f"\n| {shape}, milliseconds | This package | TransformerLens | Ratio |\n|---|---|---|---|")
    for row in rows:
        cells = [cell(row, results.get(name, {}).get(row)) for name in (OURS, THEIRS)]
        print(f"| {' | '.join([ROWS[row].title, *cells, f'{ratios[row]:.2f}' if row in ratios else ''])} |")
    if worst := summary.get("worst_row"):
        without = f", WITHOUT {', '.join(summary['missing'])}" if summary["missing"] else ""
        mean = summary["geometric_mean"]
        print(f"\nForward rows{without}: worst {ratios[worst]:.2f} ({worst}), geometric mean {mean:.2f}")
