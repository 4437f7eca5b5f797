"""Spans name tokens by what they are. One goes wherever `positions` does, and is found anew in each prompt.

Examples:
    >>> inside = spans.between("(", ")") - spans.text("(") - spans.text(")")
    >>> bridge.span_mask("one (two three) four", inside[-1]).int().tolist()
    [[0, 0, 0, 0, 1, 0, 0]]
"""

from .._utils.checks import check_int
from .kinds import Between, Images, Role, Span, Special, Text

__all__ = ["Span", "between", "images", "role", "special", "text"]


def role(name: str, turn: int | None = None) -> Span:
    """What a chat's messages of one role say, with none of the template's tokens around them.

    An assistant's thinking and tool calls are a part of its message. In generation, the reply counts as
    the assistant's last turn.

    Args:
        name: Such as "system", "user", "assistant" or "tool".
        turn: Which of that role's messages, from 0, or from the end if negative. By default, all.

    Examples:
        >>> spans.role("assistant", turn=-1)
        role('assistant', turn=-1)
    """
    return Role(_checked_text("name", name), _checked_index("turn", turn))


def text(string: str, occurrence: int | None = None) -> Span:
    """The tokens that overlap some characters.

    A generation must know an edit's positions before it starts, so there write `spans.text(...) & "prompt"`.

    Args:
        string: Matched exactly, in the prompt as the chat template has written it, and in any reply.
        occurrence: Which match, from 0, or from the end if negative. By default, all.

    Examples:
        >>> steer = edits.Add(vector, positions=spans.text("capital"))
        >>> logits = bridge(prompts, fwd_hooks=[("blocks.6.hook_resid_pre", steer)])
    """
    return Text(_checked_text("string", string), _checked_index("occurrence", occurrence))


def between(start: str, end: str, occurrence: int | None = None) -> Span:
    """The tokens from one marker to the next, with both. If the second never comes, the span runs to the last token.

    Args:
        start: The text that opens a stretch.
        end: The text that closes it.
        occurrence: Which stretch, from 0, or from the end if negative. By default, all.

    Examples:
        >>> spans.role("assistant") - spans.between("<think>", "</think>")
        role('assistant') & ~between('<think>', '</think>')
    """
    return Between(_checked_text("start", start), _checked_text("end", end), _checked_index("occurrence", occurrence))


def images() -> Span:
    """The positions that images fill, without the markers around them.

    Examples:
        >>> spans.role("user") - spans.images()
        role('user') & ~images()
    """
    return Images()


def special() -> Span:
    """BOS and the tokenizer's other control tokens, such as those that open and close a chat's turns.

    Examples:
        >>> _, cache = bridge.run_with_cache(prompts, names_filter="hook_embed", positions=~spans.special(), pool="max")
        >>> cache["hook_embed"].shape
        torch.Size([2, 768])
    """
    return Special()


def _checked_text(name: str, given: object) -> str:
    if not isinstance(given, str):
        raise TypeError(f"`{name}` must be a string, not {given!r}.")
    if not given:
        raise ValueError(f"`{name}` is empty. Give it at least one character.")
    return given


def _checked_index(name: str, given: int | None) -> int | None:
    return None if given is None else check_int(name, given)
