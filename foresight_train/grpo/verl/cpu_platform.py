"""The CPU as a verl platform. It must be set before verl's workers are imported."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from verl.plugin.platform import PlatformBase, PlatformRegistry, set_platform

from foresight_train.grpo.verl.worker_config import CPU_RESOURCE_NAME


class _NoAccelerator:
    """What verl calls on torch.cuda. There is no device memory to measure or release."""

    get_rng_state = staticmethod(torch.get_rng_state)
    set_rng_state = staticmethod(torch.set_rng_state)

    def return_zero(self, *_: Any) -> int:
        return 0

    memory_allocated = memory_reserved = max_memory_allocated = max_memory_reserved = return_zero
    is_available = empty_cache = synchronize = set_device = return_zero

    def mem_get_info(self) -> tuple[int, int]:
        return 0, 0

    def get_device_name(self) -> str:
        return "CPU"


@PlatformRegistry.register(platform="cpu")
class CpuPlatform(PlatformBase):
    """Makes every device operation of verl's platform interface a no-op or a CPU equivalent."""

    device_name = vendor_name = "cpu"
    device_module = _NoAccelerator()

    def ignore_call(self, *_: Any) -> None:
        return None

    set_device = synchronize = empty_cache = set_allocator_settings = ignore_call
    profiler_start = profiler_stop = cudart = is_ipc_supported = ignore_call

    def is_available(self) -> bool:
        return True

    def current_device(self) -> str:
        return "cpu"  # An index would mean a GPU to Tensor.to.

    def device_count(self) -> int:
        return 1

    def get_device_capability(self, device_index: int = 0) -> tuple[None, None]:
        return None, None

    def manual_seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    manual_seed_all = manual_seed

    def nvtx_range(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()

    def visible_devices_envvar(self) -> str:
        return "FORESIGHT_VISIBLE_CPUS"

    def ray_resource_name(self) -> str:
        return CPU_RESOURCE_NAME

    def ray_noset_envvars(self) -> list[str]:
        return []

    def communication_backend_name(self) -> str:
        # A workaround: with no group yet, verl names the CPU backend twice, which torch refuses.
        if "RANK" in os.environ and not torch.distributed.is_initialized():
            torch.distributed.init_process_group("gloo")
        return "gloo"


set_platform(CpuPlatform())
