"""Write the fixtures of the checked-out release to tests/released/VERSION. See README.md."""

import json
import pickle
import shutil
import signal
import sqlite3
import tempfile
import tomllib
from contextlib import chdir, closing, contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
from annotator_process import AnnotatorProcess
from PIL import Image
from released import commands, outputs
from released.commands import ENV, EXPERT, run_cli
from torch.utils.tensorboard import SummaryWriter

REPOSITORY = Path(__file__).resolve().parents[2]
RIG = """\
scene_spacing: 1.5
camera:
  {width: 64, height: 48, fx: 40.0, fy: 40.0, cx: 32.0, cy: 24.0, lens: plumb_bob,
   distortion: [-0.1, 0.02, 0, 0, 0], mount: {height: 0.6, pitch: 5}}
"""
# Event files contain the host name. No command reads the other files back.
EXCLUDED_PATTERNS = "*.tensorboard", "*.html", "*.svg", "*.db-wal", "*.db-shm"


def write_imported_dataset():
    log_directory = Path("logs/synthetic/aisle")
    log_directory.mkdir(parents=True)
    position = np.column_stack([np.arange(16) * 0.5, np.zeros(16)])
    arrays = {"position": position, "yaw": np.zeros(16)}
    (log_directory / "traj_data.pkl").write_bytes(pickle.dumps(arrays, protocol=4))
    for index in range(16):
        Image.new("RGB", (64, 48), (index * 9, 90, 40)).save(log_directory / f"{index}.jpg")
    Path("logs/rig.yaml").write_text(RIG)
    run_cli("data import logs/synthetic --rig logs/rig.yaml --out imported")
    shutil.rmtree("logs")


def write_lora_checkpoint():
    run_cli(f"{commands.TRAIN_LORA} --out lora")
    # A LoRA checkpoint records the absolute path of its base model.
    for name in "foresight-model.json", "adapter_config.json", "README.md":
        path = Path("lora", name)
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))


def write_annotations():
    """Submit scripted answers through the REST API, and return the key of `annotator-1`."""
    store = "annotations/rankings.db"
    run_cli("prefs export --rankings run/rankings.db --format queue --out annotations/queue.jsonl")
    run_cli(f"prefs import annotations/queue.jsonl --rankings {store}")
    answers = {
        "withdrawn": {"places": [4, 3, 2, 1]},
        "tied": {"places": [1, 2, 2, 3], "seconds": 2.5},
        "skipped": {"skipped": "The frame is too dark"},
        "drawn": {
            "places": [2, 3, 4, 5, 1],
            "drawn": [[0.5, 1], [0.4, 0.8], [0.3, 0.6]],
            "none_acceptable": True,
            "critiques": {"1": "Too near the wall"},
        },
    }

    def submit_answer(client, ranking_id, answer):
        task_id = client.post("/api/next").json()["task"]["id"]
        url = f"/api/rankings/{ranking_id}"
        client.put(url, json=answer | {"task": task_id}).raise_for_status()

    with AnnotatorProcess(Path("run/data"), store, "--overlap", 2) as server:
        member_key = server.invite_member("annotator-1")["key"]
        with server.create_client(member_key) as client:
            for ranking_id, answer in answers.items():
                submit_answer(client, ranking_id, answer)
            client.delete("/api/rankings/withdrawn").raise_for_status()
        with server.create_client(server.invite_member("annotator-2")["key"]) as client:
            submit_answer(client, "overlap", {"places": [2, 1, 3, 4]})
        with server.create_client() as admin:
            submit_answer(admin, "gold", {"places": [1, 2, 3, 4], "gold": True})
    for name in "rankings", "critiques":
        run_cli(f"prefs export --rankings {store} --format {name} --out annotations/{name}.jsonl")
    return member_key


def write_interrupted_training(stage):
    """Raise SIGTERM when `stage` logs `INTERRUPTED_STEP`."""

    def raise_sigterm(writer, tag, value, step):
        if Path(writer.log_dir).name == stage and step == commands.INTERRUPTED_STEP:
            signal.raise_signal(signal.SIGTERM)

    try:
        with patch.object(SummaryWriter, "add_scalar", raise_sigterm):
            run_cli(f"{commands.RESUMABLE_COMMANDS[stage]} --out interrupted/{stage}")
    except SystemExit as error:
        if error.code != 128 + signal.SIGTERM:
            raise
    else:
        raise RuntimeError(f"stage {stage!r} finished without being interrupted")


def write_policies():
    """Return the metrics of each training in `POLICY_COMMANDS`."""
    run_cli(
        "policy dart demos=4 held_out=2 noisy_demos=4 steps=8 width=8 scale=0.1 episodes=2 "
        f"successes_only=false {ENV} {EXPERT} --out dart"
    )
    shutil.rmtree("dart/policy")  # Same format as flow-policy.
    outputs.record_perturbed_episode().save(Path("episodes"), "perturbed")
    metrics = {name: outputs.train_policy(name, name) for name in commands.POLICY_COMMANDS}
    run_cli(f"policy ticket episodes=200 confirm=100 --policy flow-policy {ENV} --out ticket")
    run_cli(
        "policy ticket episodes=32 confirm=10 --policy cloned-policy --task gap "
        "--out waypoint-ticket"
    )
    return metrics


def copy_fixtures(destination):
    for path in Path().rglob("*.db"):
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("pragma wal_checkpoint(truncate)")
    shutil.copytree(".", destination, ignore=shutil.ignore_patterns(*EXCLUDED_PATTERNS))


@contextmanager
def use_copy(directory):
    with (
        tempfile.TemporaryDirectory() as parent,
        chdir(shutil.copytree(directory, Path(parent, "copy"))),
    ):
        yield


def compute_expected_outputs(directory, member_key):
    with use_copy(directory):
        expected = {"readers": {name: read() for name, read in outputs.READERS.items()}}
        expected |= {"member_key": member_key, "annotator": outputs.query_annotator(member_key)}
        stages = commands.RESUMABLE_COMMANDS
        expected["resumed"] = {stage: outputs.resume_training(stage) for stage in stages}
        expected["resumed"]["expo"] = outputs.resume_expo()
    return expected


def write_json(path, values):
    """Write one line for each top-level key."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def main():
    version = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"]
    destination = REPOSITORY / "tests" / "released" / version
    if destination.exists():
        raise SystemExit(f"{destination} exists; the fixtures of a release are written once")
    with tempfile.TemporaryDirectory() as directory, commands.use_float32_cpu(directory):
        losses = {"run": outputs.run_pipeline()}
        write_imported_dataset()
        write_lora_checkpoint()
        member_key = write_annotations()
        for stage in commands.RESUMABLE_COMMANDS:
            write_interrupted_training(stage)
        cached = {}
        for name in commands.CACHED_COMMANDS:
            commands.run_cached_command(name, f"cached/{name}")
            cached[name] = outputs.read_cached_command_output(name, f"cached/{name}")
        shutil.rmtree("cached")
        losses["policies"] = write_policies()
        copy_fixtures(destination)
        expected = compute_expected_outputs(destination, member_key) | {"cached": cached}
    recipes = sorted(path.stem for path in (REPOSITORY / "recipes").glob("*.yaml"))
    write_json(destination / "expected.json", expected)
    write_json(destination / "losses.json", losses)
    write_json(destination / "settings.json", {n: outputs.resolve_recipe(n) for n in recipes})


if __name__ == "__main__":
    main()
