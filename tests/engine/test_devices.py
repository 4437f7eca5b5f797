"""`device` beside `device_ids`."""

import pytest

from transformer_lens_vllm import VLLMBridge
from transformer_lens_vllm.engine.boot.devices import check_device
from transformer_lens_vllm.engine.boot.options import check_keywords

from ..support import HAS_GPU


@pytest.mark.parametrize(
    ("device_ids", "right", "wrong"),
    [(None, "cuda:0", "cuda:2"), ([2], "cuda:2", "cuda:0"), ([3, 1], "cuda:3", "cuda:1"), (["GPU-a"], None, "cuda:0")],
)
def test_device_must_be_the_first_ranks(device_ids, right, wrong):
    check_device(right, "cuda", device_ids)
    check_device("cuda", "cuda", device_ids)
    for device in (wrong, "cpu"):
        with pytest.raises(ValueError, match="device_ids"):
            check_device(device, "cuda", device_ids)


def test_a_boot_holds_the_two_against_each_other(tiny):
    with pytest.raises(ValueError, match="would start on device 2"):
        VLLMBridge.from_pretrained(tiny("llama"), device="cuda:0" if HAS_GPU else "cpu:0", device_ids=[2])


def test_ray_takes_no_device_ids():
    with pytest.raises(NotImplementedError, match="Ray ignores `device_ids`"):
        check_keywords({"distributed_executor_backend": "ray", "device_ids": [0]})
