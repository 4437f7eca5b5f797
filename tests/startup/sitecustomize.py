"""Python runs this first in each process that inherits the PYTHONPATH which conftest sets."""

import gc
import os
import sys

# At the default of 700, collections take a fifth of the time to import vLLM and TransformerLens.
gc.set_threshold(50_000)

_n_frozen_modules = 0


def _freeze_imports(phase, info):
    """Imports leave a million objects. To walk them at each boot, close and exit takes a third of a short process."""
    global _n_frozen_modules
    if phase == "start" and len(sys.modules) > _n_frozen_modules + 100:
        _n_frozen_modules = len(sys.modules)
        gc.freeze()


if "TESTS_FREEZE_IMPORTS" in os.environ:
    gc.callbacks.append(_freeze_imports)
    gc.unfreeze = lambda: None
