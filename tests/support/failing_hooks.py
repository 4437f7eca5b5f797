"""Hooks that fail, for any engine."""

import pytest

from . import assert_close, random_tokens


def failing_hooks(bridge):
    def raises(x, hook):
        raise ZeroDivisionError("the hook's own error")

    return [
        (raises, ZeroDivisionError, "own error"),
        (lambda x, hook: x[:, :1], ValueError, "shape"),
        (lambda x, hook: 3, TypeError, "returned a int"),
        (lambda x, hook: bridge("w5"), RuntimeError, "cannot run"),
        (lambda x, hook: bridge.close(), RuntimeError, "cannot run or close"),
    ]


def assert_failing_hooks_lose_nothing(bridge, site):
    tokens = random_tokens(2, 5)
    expected = bridge(tokens)
    for hook, error, message in failing_hooks(bridge):
        with pytest.raises(error, match=message):
            bridge.run_with_hooks(tokens, fwd_hooks=[(site, hook)])
        assert_close(bridge(tokens), expected, 1e-5)
