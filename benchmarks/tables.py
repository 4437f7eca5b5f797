"""The tables of the benchmarks' page, in Markdown."""

from collections import defaultdict
from collections.abc import Iterable

from .comparisons import COMPARISONS, ROWS
from .contenders import CONTENDERS
from .results import Results


def table(heads: list[str], lines: Iterable[list[str]]) -> str:
    first, *others = (f"| {' | '.join(cells)} |" for cells in [heads, *lines])
    return "\n".join([first, "|---" * len(heads) + "|", *others])


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def ratio(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else f"{value:.2f}"


def beside_baseline(results: Results, name: str, contender: str = "ours") -> str:
    """Each row's time on the baseline and on one contender."""
    baseline = COMPARISONS[name].contenders[0]
    heads = [COMPARISONS[name].shape.title, CONTENDERS[baseline].title, CONTENDERS[contender].title, "Speed ratio"]
    lines = []
    for row, speed in results.speeds(name, contender).items():
        theirs = results.figures(name, row, baseline)
        ours = results.figures(name, row, contender)
        times = [duration(theirs["seconds"]), duration(ours["seconds"])]
        lines.append([ROWS[row].title, *times, ratio(speed), duration(ours["first_seconds"])])
    return table([*heads, "Our first call"], lines)


def each_beside_baseline(results: Results, *names: str) -> str:
    return "\n\n".join(beside_baseline(results, name) for name in names)


def memory(results: Results) -> str:
    contenders = COMPARISONS["notebook-8b"].contenders
    lines = []
    for name in ("notebook-8b", "notebook-gpt2"):
        peaks = [results.figures(name, "gradients", each)["peak_bytes"] for each in contenders]
        lines.append([COMPARISONS[name].shape.title, *(f"{peak / 1e9:.1f} GB" for peak in peaks)])
    return table([ROWS["gradients"].title, *(CONTENDERS[each].title for each in contenders)], lines)


def drafts(results: Results) -> str:
    _, contenders, rows = COMPARISONS["drafts"]
    lines = []
    for row in rows:
        shares = [results.figures("drafts", row, each)["from_drafts"] for each in contenders]
        lines.append([ROWS[row].title, *(f"{share:.0%}" for share in shares)])
    accepted = table(["Tokens that came from drafts", *(CONTENDERS[each].title for each in contenders)], lines)
    return f"{beside_baseline(results, 'drafts')}\n\n{accepted}"


def peers(results: Results) -> str:
    shape, contenders, rows = COMPARISONS["peers"]

    def cell(row: str, contender: str) -> str:
        figures = results.figures("peers", row, contender)
        return duration(figures["seconds"]) if figures else "It cannot"

    lines = []
    for row in rows:
        best = max(results.speeds("peers", peer).get(row, 0) for peer in contenders[1:])
        lines.append([ROWS[row].title, *(cell(row, each) for each in contenders), ratio(1 / best)])
    return table([shape.title, *(CONTENDERS[each].title for each in contenders), "Speed ratio to the best peer"], lines)


def streams(results: Results) -> str:
    shape, contenders, rows = COMPARISONS["streams"]
    lines = []
    for row in rows:
        stock = results.figures("streams", row, contenders[0])
        for contender in contenders:
            own = results.figures("streams", row, contender)
            speed = [f"{own['tokens_per_second']:,.0f}", ratio(results.speeds("streams", contender)[row])]
            wait = own["first_token_seconds"]
            first = [duration(wait), ratio(wait / stock["first_token_seconds"])]
            lines.append([ROWS[row].title, CONTENDERS[contender].title, *speed, *first])
    return table([shape.title, "Server", "Tokens a second", "Speed ratio", "First token", "Ratio of that wait"], lines)


def crowd(results: Results) -> str:
    own = results.figures("crowd", "crowd", "our_server")
    idle, busy = own["idle_seconds"], own["busy_seconds"]
    heads = ["A short request on the idle server", "Beside a sleeping hook and a flood", "Ratio of the times"]
    return table(heads, [[duration(idle), duration(busy), ratio(busy / idle)]])


def machines(results: Results) -> str:
    """One line for each run of the command."""
    by_run = defaultdict(list)
    for name, run in results.runs.items():
        by_run[run["started"]].append(name)
    lines = []
    for names in by_run.values():
        runs = [results.runs[name] for name in names]
        machine = runs[0]["machine"]
        card = f"{machine['card']}, {machine['tflops']} TFLOP/s"
        host = f"{machine['cores']} cores of {machine['cpu']}"
        minutes = max(run["seconds_into_run"] for run in runs) / 60
        lines.append([", ".join(f"`{name}`" for name in names), runs[0]["started"][:10], card, host, f"{minutes:.1f}"])
    return table(["Comparisons in the run", "Date", "Card", "Host", "Minutes"], lines)


def boots(results: Results) -> str:
    """Each contender's version, and its boots on the 8B shape."""
    seconds = defaultdict(list)
    for name, run in results.runs.items():
        for contender, boot in run["contenders"].items():
            if COMPARISONS[name].shape.title == COMPARISONS["passes-8b"].shape.title:
                seconds[contender, boot["version"]].append(boot["boot_seconds"])
    lines = []
    for (contender, version), own in seconds.items():
        span = " to ".join(map(str, sorted({min(own), max(own)})))
        lines.append([CONTENDERS[contender].title, version, f"{span} s"])
    return table(["Contender", "Version", "Imports and boot"], lines)


def page_sections(results: Results) -> dict[str, str]:
    return {
        "experiments": each_beside_baseline(results, "experiments-8b", "experiments-gpt2"),
        "notebook": each_beside_baseline(results, "notebook-8b", "notebook-gpt2"),
        "memory": memory(results),
        "passes": each_beside_baseline(results, "passes-8b", "passes-1b", "passes-experts"),
        "images": beside_baseline(results, "images"),
        "drafts": drafts(results),
        "peers": peers(results),
        "streams": streams(results),
        "crowd": crowd(results),
        "connect": beside_baseline(results, "connect", "our_server"),
        "machines": machines(results),
        "boots": boots(results),
    }
