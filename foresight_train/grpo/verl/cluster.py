"""Starting or joining Ray, with its network probes and telemetry disabled."""

import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from foresight_train.grpo.verl.config import VerlConfig
from foresight_train.grpo.verl.worker_config import CPU_RESOURCE_NAME, ENGINE_VENDOR
from foresight_train.models.families import FAMILIES_VARIABLE

_CPU_OBJECT_STORE_BYTES = 1 << 29


def build_environment_variables(config: VerlConfig) -> dict[str, str]:
    """Return the variables that the driver and every worker need before they import Ray or verl."""
    on_cpu = config.device == "cpu"
    plugins = ["positions", "engine", "agent"]
    plugins = ["cpu_platform", *plugins, "cpu_rollout"] if on_cpu else plugins
    variables = {
        "VERL_USE_EXTERNAL_MODULES": ",".join(f"{__package__}.{name}" for name in plugins),
        "VERL_ENGINE_VENDOR": ENGINE_VENDOR,
        "TRANSFER_QUEUE_ENABLE": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    if families := os.environ.get(FAMILIES_VARIABLE):
        variables[FAMILIES_VARIABLE] = families  # A remote cluster does not inherit it.
    if on_cpu:
        variables |= {
            "CUDA_VISIBLE_DEVICES": "",
            "TORCH_COMPILE_DISABLE": "1",
            "OMP_NUM_THREADS": "1",
            "TQ_NUM_THREADS": "1",
        }
    if not config.cluster:
        variables |= {
            # Despite its name it applies on Linux, where it stops Ray's probe of a public address.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            # Spare workers lack our environment, so none would ever be used.
            "RAY_prestart_worker_first_driver": "0",
            "RAY_enable_worker_prestart": "0",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
        }
    return variables


def _get_local_cluster_options(config: VerlConfig, directory: Path) -> dict[str, Any]:
    options = {
        "address": "local",
        "include_dashboard": False,
        "_node_ip_address": "127.0.0.1",
        "_temp_dir": str(directory),
        # verl reserves far more CPUs than its actors keep busy.
        "num_cpus": max(os.cpu_count() or 1, 16 * config.ranks_per_node),
        # Counting TPUs would ask Google's metadata server.
        "resources": {"TPU": 0, CPU_RESOURCE_NAME: config.ranks_per_node},
    }
    return options | (
        {"object_store_memory": _CPU_OBJECT_STORE_BYTES} if config.device == "cpu" else {}
    )


@contextmanager
def open_ray_session(config: VerlConfig, trainer_config: Any) -> Iterator[None]:
    """Connect to the Ray cluster of `config`, or start one, and start verl's transfer queue."""
    import ray
    import transfer_queue
    from verl.trainer.constants_ppo import get_ppo_ray_runtime_env

    home = str(Path.home())
    variables = get_ppo_ray_runtime_env(trainer_config)["env_vars"] | build_environment_variables(
        config
    )
    workers = {"env_vars": variables | {"HOME": home}}
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as directory:
        if config.cluster:
            ray.init(config.cluster, runtime_env=workers)
        else:
            # Without this file in its home, Ray asks three clouds' metadata servers where it is.
            # Only its daemons get that home: workers keep the user's, with its model cache.
            Path(directory, "ray_bootstrap_config.yaml").write_text("{}")
            os.environ.update(HOME=directory, PYTHONUSERBASE=site.getuserbase())
            os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()  # Ray would keep it in that home.
            ray.init(runtime_env=workers, **_get_local_cluster_options(config, Path(directory)))
            os.environ["HOME"] = home
        try:
            transfer_queue.init(trainer_config.transfer_queue)
            yield
            transfer_queue.close()
        finally:
            ray.shutdown()
