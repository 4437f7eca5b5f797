"""Small random SAEs, and SAELens' own model as their oracle."""

import pytest
import torch

sae_lens = pytest.importorskip("sae_lens")

from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge  # noqa: E402
from sae_lens.saes.sae import SAEMetadata  # noqa: E402

D_SAE = 48


def random_sae(hook, kind="StandardSAE", output=None, d_in=128, seed=0, **options):
    """On the CPU. With `output`, `kind` is a transcoder."""
    metadata = SAEMetadata(hook_name=hook, hook_name_out=output)
    options |= {"d_out": 128, "apply_b_dec_to_input": False} if output else {}
    config = getattr(sae_lens, f"{kind}Config")(d_in=d_in, d_sae=D_SAE, metadata=metadata, **options)
    sae, generator = getattr(sae_lens, kind)(config), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in sae.parameters():
            parameter.copy_(0.1 * torch.randn(parameter.shape, generator=generator))
    return sae


def boot_sae_oracle(folder):
    return SAETransformerBridge.boot_transformers(folder, device="cpu")
