"""The parts of the manual's pages that are generated."""


def with_section(page: str, source: str, text: str) -> str:
    """The page with this text between the two comments that name its source."""
    start, end = (f"<!-- Generated from {source}: {mark} -->" for mark in ("start", "end"))
    if start not in page or end not in page:
        raise ValueError(f"The page has no place for the table. Give it the lines {start} and {end}.")
    return "\n\n".join([page[: page.index(start)] + start, text, page[page.index(end) :]])
