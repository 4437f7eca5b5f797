"""What a call adds to a bridge's step counts."""


class Counted:
    """What a `with` block added to a bridge's step counts."""

    def __init__(self, bridge):
        self._bridge = bridge

    def __enter__(self):
        self._before = self._bridge.step_counts
        return self

    def __exit__(self, *exception):
        after = self._bridge.step_counts
        for name in after.__struct_fields__:
            setattr(self, name, getattr(after, name) - getattr(self._before, name))


def tokens_run(bridge, call):
    """The call's result, and how many tokens ran for it."""
    with Counted(bridge) as counts:
        result = call()
    return result, counts.tokens
