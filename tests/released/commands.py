"""The commands that wrote the fixtures and that the tests repeat.

Paths are relative to the working directory: a release's fixture directory, or a copy of it.
"""

import json
import os
import re
import shlex
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from fake_endpoint import serve_fake_endpoint
from filelock import FileLock

from foresight_train.cli import main

# Cache keys hash the endpoint's URL, so the port is fixed.
ENDPOINT_PORT = 28030
ENDPOINT_URL = f"http://127.0.0.1:{ENDPOINT_PORT}/v1"
MODEL_MTIME_NS = 1_700_000_000 * 10**9
INTERRUPTED_STEP = 2

DATA_DIRECTORY = "run/data"
DATA = f"--data {DATA_DIRECTORY}"
SFT_MODEL = "run/checkpoints/sft"
ENV = "--env released.environment:Target-v0"
EXPERT = "--expert released.environment:compute_expert_chunk"

RECIPE_OVERRIDES = """
    precision=fp32 'world={train: 10, validation: 2, test: 3}'
    'tiny={heads: 1, layers: 1, vision_heads: 1}'
    'format={frames: 2, image_size: [96, 64], longest_reason: 10}'
    'warmup={steps: 3, batch_size: 4}' 'sft={steps: 4, batch_size: 4}'
    'practice={steps: 4, batch_size: 2}' 'proposals={train_scenes: 4, validation_scenes: 2}'
    'reward={steps: 4, batch_size: 2}'
    'grpo={steps: 4, batch_size: 2, plans: 2, validate_every: 2, validation_scenes: 2}'
    grpo.norm_rate_factor=10
"""
RUN = f"run demo {RECIPE_OVERRIDES} --out run"

# LoRA keeps the training checkpoints small.
_LORA_OPTIONS = f"""
    --recipe demo {RECIPE_OVERRIDES} model={SFT_MODEL} tuning.lora_rank=2 {DATA} --model {SFT_MODEL}
"""
TRAIN_LORA = f"train sft {_LORA_OPTIONS} --critiques run/critiques.jsonl"
# By the stage that is interrupted. Before `practice`, the stages `warmup` and `sft` have finished.
RESUMABLE_COMMANDS = {
    "practice": TRAIN_LORA,
    "reward": f"train reward {_LORA_OPTIONS} --rankings run/rankings.db",
    "grpo": f"train grpo {_LORA_OPTIONS} --reward run/checkpoints/reward grpo.learning_rate=1e-3",
}

# By the name of the cache file. Each takes --cache and --out.
CACHED_COMMANDS = {
    "critique-endpoint": f"data critique imported --per-scene 2 --model mock "
    f"--endpoint {ENDPOINT_URL} --requests-per-minute 60000",
    "goals-endpoint": f"data goals imported --model mock --endpoint {ENDPOINT_URL}",
    "critique-local": f"data critique {DATA_DIRECTORY} --per-scene 2 --model {SFT_MODEL}",
    "eval-endpoint": f"eval {DATA} --model {ENDPOINT_URL}#mock",
    "eval-local": f"eval {DATA} --model {SFT_MODEL} --temperature 1",
}

EXPO = f"""
    policy expo --variant real-time execute=2 delay=2 noises=2 candidates=2 critics=2 width=8
    batch_size=8 round=2 steps_per_update=8 --policy flow-policy {ENV} --test 0
"""
# By the output directory.
POLICY_COMMANDS = {
    "waypoint-policies": f"policy train steps=4 batch_size=4 width=4 pitched_copies=1 {DATA}",
    "cloned-policy": "policy clone demos=1 steps=4 batch_size=8 width=4 longest_prefix=2 "
    "--task gap",
    "flow-policy": "policy clone steps=8 batch_size=16 width=8 longest_prefix=2 "
    "successes_only=false --recordings dart/episodes",
    "image-policy": "policy clone demos=2 steps=4 batch_size=8 width=4 "
    f"--env released.environment:TargetWithImage-v0 {EXPERT}",
    "steering": "policy steer steps=4 encoder_steps=4 batch_size=8 modes=2 successes_only=false "
    "--recordings dart/episodes",
    "expo": f"{EXPO} episodes=4",
}


def run_cli(command):
    main(shlex.split(command))


@contextmanager
def use_float32_cpu(working_directory):
    """Make `precision=auto` resolve to float32 on the CPU; `eval` has no precision option."""
    capabilities = {**torch.cpu.get_capabilities(), "avx512_bf16": False}
    with (
        chdir(working_directory),
        patch("torch.cpu.get_capabilities", return_value=capabilities),
        patch("torch.cuda.is_available", return_value=False),
    ):
        yield


def _create_mock_completion(request):
    if response_format := request.get("response_format"):
        if response_format["json_schema"]["name"] == "plan":
            return json.dumps({"trajectory": [[0.5, (20 - index) / 20] for index in range(10)]})
    elif "verdict" not in (prompt := json.dumps(request["messages"])):
        return json.dumps({"goal": "Go to the end of the corridor"})
    else:
        plan, expert_plan = map(json.loads, re.findall(r"\[\[[\d.,\[\]]+\]\]", prompt))
        if np.allclose(plan, expert_plan, atol=0.08):
            return json.dumps({"verdict": 1, "reason": "good"})
    return json.dumps({"verdict": 0, "reason": "<fix>Avoid the wall</fix> [0.50,0.70]"})


def run_cached_command(name, output_path):
    """Run `CACHED_COMMANDS[name]`, and return the requests that reached the mock endpoint."""
    # The oracle's cache keys hash the modification times of a local model's files.
    for path in Path(SFT_MODEL).iterdir():
        os.utime(path, ns=(MODEL_MTIME_NS, MODEL_MTIME_NS))
    with (
        FileLock(Path(tempfile.gettempdir(), f"foresight-port-{ENDPOINT_PORT}.lock")),
        serve_fake_endpoint(_create_mock_completion, ENDPOINT_PORT) as (_, requests),
    ):
        run_cli(f"{CACHED_COMMANDS[name]} --cache caches/{name}.db --out {output_path}")
    return requests
