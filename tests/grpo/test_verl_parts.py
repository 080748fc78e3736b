"""The verl runner's parts, none of which starts Ray."""

import ast
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from foresight_train.grpo.config import GrpoConfig, RewardWeights
from foresight_train.grpo.trainer import compute_advantages, score_trees
from foresight_train.grpo.verl.network_namespace import run_child_process
from foresight_train.grpo.verl.prefix_tree import merge_sequences, partition_micro_batches
from foresight_train.grpo.verl.rows import (
    deserialize_tree,
    iter_training_sequences,
    serialize_tree,
)
from foresight_train.grpo.verl.worker_config import build_sampling_params
from foresight_train.models.backends import vllm
from foresight_train.models.families.qwen3_vl import Qwen3VL
from foresight_train.models.options import Sampling
from foresight_train.models.rollout import RolloutNode
from foresight_train.models.tree.tokens import collect_nodes_with_ancestors
from foresight_train.pipeline.recipe import load_recipe
from foresight_train.utils.errors import InputError
from foresight_train.utils.files import list_bundled_files

needs_verl = pytest.mark.skipif(not find_spec("verl"), reason="needs the verl extra")
ACCEPT, REJECT = '{"verdict":1,"reason":"good"}', '{"verdict":0,"reason":"no"}'


@pytest.mark.parametrize("credit", ["outcome", "roles"])
def test_rows_hold_each_completion_once_with_its_ids_and_advantage(
    credit, tiny_model, world_dataset
):
    scene, plans = world_dataset.scenes[0], (other.trajectory for other in world_dataset.scenes)
    root = RolloutNode.from_scene(tiny_model.vlm, scene, refinements=2)
    plan, _ = root.add_plan(next(plans)), root.add_text("?")
    _, reject = plan.add_text(ACCEPT), plan.add_text(REJECT)
    reject.add_plan(next(plans)).add_text(REJECT).add_plan(next(plans))
    reject.add_plan(next(plans)).add_text(ACCEPT)
    rng = np.random.default_rng(0)
    for node in root.iter_descendants():
        node.tokens.log_probs += (-rng.random(len(node.tokens.loss_token_indices))).tolist()
    config = GrpoConfig(credit=credit, reward=RewardWeights(learned=0))

    def get_advantages(root):
        rewards, reward_metrics = score_trees([scene], [root], None, config)
        (advantages,), metrics = compute_advantages([scene], [root], rewards, config)
        return advantages, metrics | reward_metrics

    local, local_metrics = get_advantages(root)

    received = RolloutNode.from_scene(tiny_model.vlm, scene, refinements=2)
    deserialize_tree(received, json.loads(json.dumps(serialize_tree(root))))
    advantages, metrics = get_advantages(received)
    assert metrics == local_metrics
    sequences = [row.prompt_ids + row.response_ids for row in iter_training_sequences(received)]
    assert sequences == [leaf.tokens.node.get_full_token_ids() for leaf in root.get_leaves()]
    trained = [
        token
        for row in iter_training_sequences(received)
        for mask, *token in zip(
            row.response_mask,
            row.response_ids,
            row.scatter_values(lambda tokens: tokens.log_probs),
            row.scatter_values(advantages.get),
            strict=True,
        )
        if mask
    ]
    assert trained == [
        list(token)
        for node in root.iter_descendants()
        for token in zip(
            node.tokens.node.token_ids, node.tokens.log_probs, local[node.tokens], strict=True
        )
    ]


def build_config(name, *overrides):
    from foresight_train.grpo.verl.trainer_config import build_verl_config

    recipe = load_recipe(name, ["runner=verl", "verl.device=cuda", *overrides])
    vlm = SimpleNamespace(format=recipe.format, dtype=torch.bfloat16, family=Qwen3VL)
    return build_verl_config(vlm, recipe.grpo, recipe.verl, recipe.tuning, Path("scratch"), 2000)


@needs_verl
@pytest.mark.parametrize(
    "name", [name for name in list_bundled_files("recipes") if "qwen3-vl" in name]
)
def test_a_gpu_recipe_passes_verls_checks(name):
    from verl.utils.config import omega_conf_to_dataclass

    config = build_config(name).actor_rollout_ref
    rollout, actor = map(omega_conf_to_dataclass, (config.rollout, config.actor))
    assert (rollout.name, rollout.limit_images, actor.strategy) == ("vllm", 5, "fsdp2")


@needs_verl
def test_prefix_tree_engine_matches_stock_engine_and_encodes_each_image_once(
    tiny_model_directory, world_dataset, tmp_path
):
    script, output_path = (
        Path(__file__).with_name("both_verl_engines.py"),
        tmp_path / "results.json",
    )
    variables = os.environ | {"PYTHONPATH": str(script.parents[2] / "scripts")}
    subprocess.run(
        [sys.executable, script, tiny_model_directory, world_dataset.directory, output_path],
        env=variables,
        check=True,
    )
    ours, stock, image_counts = json.loads(output_path.read_text())
    assert ours[0] == pytest.approx(stock[0], abs=1e-3)
    assert ours[1] == pytest.approx(stock[1], rel=1e-3)
    # Two passes, each over two scenes of two frames.
    assert image_counts == [4, 4]


@needs_verl
def test_verls_own_settings_apply_last_and_are_checked():
    eager = "verl.overrides={actor_rollout_ref: {rollout: {enforce_eager: true}}}"
    assert build_config("qwen3-vl", eager).actor_rollout_ref.rollout.enforce_eager
    with pytest.raises(InputError, match="enforce_eagre"):
        build_config("qwen3-vl", eager.replace("eager", "eagre"))


def parse_class_body(file, name):
    """Read from the source, since vLLM's modules load only beside its compiled libraries."""
    classes = (node for node in ast.parse(file.read_text()).body if isinstance(node, ast.ClassDef))
    return next(node for node in classes if node.name == name).body


@pytest.fixture
def vllm_directory():
    if not (directory := os.environ.get("FORESIGHT_TEST_VLLM")):
        pytest.skip(
            "no vLLM source: set FORESIGHT_TEST_VLLM to the directory that it is installed in"
        )
    return directory


def test_backend_calls_fit_the_pinned_vllm(vllm_directory):
    def get_fields(file, name):
        body = parse_class_body(Path(vllm_directory, "vllm", file), name)
        return {node.target.id for node in body if isinstance(node, ast.AnnAssign)}

    methods = {
        node.name: {item.arg for item in (*node.args.args, *node.args.kwonlyargs)}
        for node in parse_class_body(Path(vllm_directory, "vllm/entrypoints/llm.py"), "LLM")
        if isinstance(node, ast.FunctionDef)
    }
    parameters = {
        n: get_fields("sampling_params.py", n)
        for n in ("SamplingParams", "StructuredOutputsParams")
    }
    parameters["LLM"] = methods["__init__"] | get_fields("engine/arg_utils.py", "EngineArgs")
    parameters["self._engine.chat"] = methods["chat"]
    for call in ast.walk(ast.parse(Path(vllm.__file__).read_text())):
        if isinstance(call, ast.Call) and (name := ast.unparse(call.func)) in parameters:
            assert {keyword.arg for keyword in call.keywords} <= parameters.pop(name)
    assert not parameters


def test_sequences_merge_only_where_tokens_and_images_agree():
    sequences = [[1, 9, 9, 2, 3], [1, 9, 9, 2, 4, 9, 9], [1, 9, 9, 2, 3], [1, 9, 9, 2], [7, 7]]
    images = ["a", "ab", "b", "a", ""]
    last_nodes = merge_sequences(
        list(map(np.array, sequences)), images, image_token_id=9, tokens_per_image=2
    )
    assert [end.get_full_token_ids() for end in last_nodes] == sequences
    assert [
        "".join(i for node in end.get_path_from_root() for i in node.images) for end in last_nodes
    ] == images
    assert (
        sum(len(node.token_ids) for node in collect_nodes_with_ancestors(last_nodes))
        == 1 + 3 + 1 + 3 + 4 + 2
    )
    assert partition_micro_batches(last_nodes, max_tokens=8) == [[3, 0, 1], [2, 4]]


def test_requests_fit_the_pinned_vllm(vllm_directory):
    fields = {
        node.target.id: ast.unparse(node.annotation)
        for node in parse_class_body(
            Path(vllm_directory, "vllm/sampling_params.py"), "SamplingParams"
        )
        if isinstance(node, ast.AnnAssign)
    }
    request = build_sampling_params(Sampling(), 7, np.random.SeedSequence(0), on_cpu=False)
    # verl's server turns this flag into vLLM's count.
    request["logprobs"] = int(request["logprobs"])
    assert [key for key, value in request.items() if type(value).__name__ not in fields[key]] == []


@needs_verl
def test_verl_still_needs_its_positions_repaired():
    """When the stock repair gives the right rows, delete grpo/verl/positions.py."""
    from verl.utils.tensordict_utils import TensorDict

    from foresight_train.grpo.verl import positions

    sequences = list(torch.arange(48).view(2, 4, 6))

    def is_correct(repair):
        columns = {"position_ids": sequences, "input_ids": [item[0] for item in sequences]}
        nested = {
            k: torch.nested.as_nested_tensor(v, layout=torch.jagged) for k, v in columns.items()
        }
        repair(batch := TensorDict(nested, batch_size=2))
        try:
            return all(map(torch.equal, batch["position_ids"].unbind(), sequences, strict=True))
        except RuntimeError:
            return False

    assert (
        is_correct(positions.original_fix_3d_position_ids),
        is_correct(positions.fix_3d_position_ids),
    ) == (False, True)


@needs_verl
def test_verl_still_names_the_cpu_backend_twice(monkeypatch):
    """When torch takes what verl asks for, CpuPlatform need not start the group itself."""
    from verl.utils import distributed

    arguments = {}
    monkeypatch.setattr(distributed, "get_device_name", lambda: "cpu")
    monkeypatch.setattr(distributed, "get_nccl_backend", lambda: "gloo")
    monkeypatch.setattr(
        torch.distributed, "init_process_group", lambda **kwargs: arguments.update(kwargs)
    )
    distributed.initialize_global_process_group_ray()
    with pytest.raises(ValueError, match="Duplicate device"):
        torch.distributed.BackendConfig(arguments["backend"])


@needs_verl
def test_the_drivers_network_has_only_loopback(tmp_path, user_namespaces):
    script = "import socket; print([name for _, name in socket.if_nameindex()]); exit(3)"
    status = run_child_process(
        [sys.executable, "-c", script], {}, tmp_path / "log", tmp_path, isolate_network=True
    )
    names = ast.literal_eval((tmp_path / "log").read_text())
    # Some kernels put unconfigured tunnel devices in every namespace.
    assert (status, [name for name in names if name.startswith(("lo", "e", "w"))]) == (3, ["lo"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("grpo.sampling.constrained=true", "unconstrained decoding"),
        ("grpo.optimiser=muon", "adamw"),
        ("verl.nodes=2", "need verl.cluster"),
        ("wandb=project", "needs the network"),
    ],
)
def test_settings_that_verl_does_not_support_are_rejected(override, message):
    with pytest.raises(InputError, match=message):
        load_recipe("demo", ["runner=verl", override])
