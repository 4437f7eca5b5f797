"""Python runs this first in each process that inherits the PYTHONPATH which conftest sets."""

import gc

# At the default of 700, collections take a fifth of the time to import vLLM and TransformerLens.
gc.set_threshold(50_000)
