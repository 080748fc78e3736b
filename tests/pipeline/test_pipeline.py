"""Recipes, resumable runs and the commands of each stage."""

import json
import shutil
import subprocess
import sys

import pytest

from foresight_train.experiments.recipe import (
    ExperimentRecipe,
    ExperimentRun,
    load_experiment_recipe,
)
from foresight_train.pipeline import stages
from foresight_train.pipeline.recipe import EXPERIMENT_KEYS, Recipe, load_recipe
from foresight_train.pipeline.run import RecipeRun, run_recipe
from foresight_train.preferences.records import Ranking
from foresight_train.preferences.store import RankingStore
from foresight_train.scenes.importing import import_logs
from foresight_train.utils.errors import InputError
from foresight_train.utils.files import list_bundled_files

FEW_STEPS = [
    *(f"{stage}.{key}=2" for stage in ("sft", "reward") for key in ("steps", "batch_size")),
    "grpo={steps: 2, batch_size: 1, plans: 2, validation_scenes: 2}",
    "proposals={train_scenes: 3, validation_scenes: 2}",
    "format.longest_reason=10",
]
SHORT_DEMO = [*FEW_STEPS, "warmup.steps=2", "world={train: 12, validation: 3, test: 6}"]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("demo") / "run"
    run_recipe(load_recipe("demo", SHORT_DEMO), str(output_directory))
    return output_directory


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.mark.parametrize("name", list_bundled_files("recipes"))
def test_bundled_recipe_round_trips_through_config_yaml(name, tmp_path):
    recipe, path = load_experiment_recipe(name), tmp_path / "config.yaml"
    path.write_text(ExperimentRun(recipe, tmp_path).format_config())
    assert load_experiment_recipe(path).model_dump() == recipe.model_dump()
    assert load_recipe(path).model_dump() == load_recipe(name).model_dump()


def test_experiment_keys_are_the_fields_that_experiment_recipes_add():
    assert list(ExperimentRecipe.model_fields) == [*Recipe.model_fields, *EXPERIMENT_KEYS]


def test_misspelled_experiment_key_error_suggests_the_key(run_cli_expecting_error):
    assert "did you mean 'ticket'" in run_cli_expecting_error("demo", "tickt.tasks=[gap]")


def list_imported_modules(*arguments):
    """Run a command in a new process, and return the modules that it imported."""
    script = "import sys; from foresight_train.cli import main; main(); print(*sys.modules)"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.check_output(command, text=True).splitlines()[-1].split()


def test_train_sft_imports_no_experiment_or_control_module(finished_run, tmp_path):
    inputs = "--data", finished_run / "data", "--critiques", finished_run / "critiques.jsonl"
    overrides = *SHORT_DEMO, "practice={steps: 1, batch_size: 2}"
    modules = list_imported_modules(
        "train", "sft", "--recipe", "world", *overrides, *inputs, "--out", tmp_path / "sft"
    )
    assert "foresight_train.sft.trainer" in modules
    packages = "foresight_train.experiments", "foresight_train.control"
    assert not [name for name in modules if name.startswith(packages)]


def test_run_of_config_yaml_with_null_sections_imports_no_experiment(run_copy):
    assert "world_study: null" in (run_copy / "config.yaml").read_text()
    modules = list_imported_modules("run", run_copy / "config.yaml", "--out", run_copy)
    assert "foresight_train.pipeline.run" in modules
    assert "foresight_train.experiments" not in modules


def test_help_imports_no_heavy_library():
    assert {"torch", "numpy", "pydantic"}.isdisjoint(list_imported_modules("--help"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sft.stesp=3", "sft: unknown key 'stesp'; did you mean 'steps'"),
        ("sft.steps=many", "sft.steps: Input should be a valid integer"),
        ("steps", "key=value"),
        ("grpo.sampling.temperature=0", "temperature must be over 0"),
        ("grpo.reward={learned: 0, learned: 1}", "repeats 'learned'"),
    ],
)
def test_invalid_override_error_names_the_key(override, message):
    with pytest.raises(InputError, match=message):
        load_recipe("demo", [override])


def test_config_yaml_redacts_the_database_password(tmp_path):
    recipe = load_recipe("demo", ["rankings=postgresql://a:secret@db/r"])
    assert "secret" not in RecipeRun(recipe, tmp_path).format_config()


def test_dry_run_validates_and_writes_nothing(tmp_path, run_cli, run_cli_expecting_error):
    assert "needs data=DATASET" in run_cli_expecting_error(
        "run", "smolvlm", "--dry-run", "--out", tmp_path / "out"
    )
    assert "model: tiny" in run_cli("demo", "--dry-run", "--out", tmp_path / "out").out
    assert not list(tmp_path.iterdir())


def test_nonempty_output_directory_of_no_run_is_rejected(tmp_path, run_cli_expecting_error):
    (tmp_path / "report.html").write_text("mine")
    assert "already exists" in run_cli_expecting_error("demo", "--out", tmp_path)


def test_run_writes_results_notes_metrics_and_config(finished_run):
    results = json.loads((finished_run / "results.json").read_text())
    names = [row["name"] for row in results["rows"]]
    assert names == ["straight", "goal-mean", "sft-k0", "sft", "grpo-k0", "grpo"]
    assert any("scripted, because no person has ranked" in note for note in results["notes"])
    lines = list(map(json.loads, (finished_run / "metrics.jsonl").read_text().splitlines()))
    assert {line["stage"] for line in lines} == {"warmup", "sft", "reward", "grpo"}
    assert {"kl", "learned_reward", "expert_reward", "validation_hausdorff"} < lines[-1].keys()
    assert load_recipe(finished_run / "config.yaml").sft.steps == 2


def test_second_run_skips_every_stage(run_copy, run_cli):
    output = run_cli("demo", *SHORT_DEMO, "--out", run_copy)
    assert output.err.count("already done") == 8
    report, annotate = output.out.splitlines()[-2:]
    assert report == f"Report: {run_copy / 'report.html'}"
    assert annotate.endswith(
        f"foresight-annotate --data {run_copy}/data --rankings {run_copy}/rankings.db"
    )


def test_interrupted_run_resumes_to_identical_results(finished_run, tmp_path, monkeypatch):
    recipe, output_directory = load_recipe("demo", SHORT_DEMO), tmp_path / "run"

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(stages.RewardModel, "save", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            run_recipe(recipe, output_directory)
    run_recipe(recipe, output_directory)
    runs = output_directory, finished_run
    tables = [(path / "results.csv").read_text().splitlines() for path in runs]
    resumed, expected = ([line for line in table if ",latency," not in line] for table in tables)
    assert resumed == expected
    lengths = {len((path / "metrics.jsonl").read_text().splitlines()) for path in runs}
    assert len(lengths) == 1


def test_changed_config_never_reuses_or_overwrites_a_checkpoint(
    run_copy, run_cli_expecting_error, run_cli
):
    changed = "demo", *SHORT_DEMO, "grpo.steps=1", "--out", run_copy
    assert "grpo was made from other settings" in run_cli_expecting_error(*changed)
    assert "data was made from other" in run_cli_expecting_error(
        "demo", *SHORT_DEMO, "--out", run_copy, "--seed", 1
    )
    shutil.rmtree(run_copy / "checkpoints" / "grpo")
    assert run_cli(*changed).err.count("started") == 2


def test_editing_the_critiques_file_invalidates_sft(
    finished_run, tmp_path, run_cli, run_cli_expecting_error
):
    critiques_path = shutil.copy(finished_run / "critiques.jsonl", tmp_path / "custom.jsonl")
    command = "demo", *SHORT_DEMO, f"critiques={critiques_path}", "--out", tmp_path / "run"
    assert "[critiques]" not in run_cli(*command).err
    critiques_path.write_text(critiques_path.read_text().replace("Move", "Shift"))
    assert "sft was made from other" in run_cli_expecting_error(*command)


def test_human_ranking_replaces_scripted_rankings(run_copy, run_cli_expecting_error, run_cli):
    store = RankingStore(run_copy / "rankings.db")
    pair = next(task for task in store.tasks() if "train" in task.scene_id).candidates[:2]
    store.add_rankings([Ranking(candidates=pair, places=(1, 2), ranker="test", author="person")])
    assert "reward was made from other" in run_cli_expecting_error(
        "demo", *SHORT_DEMO, "--out", run_copy
    )
    for stage in "reward", "grpo":
        shutil.rmtree(run_copy / "checkpoints" / stage)
    assert "1 of 6 rankings, by people" in run_cli("demo", *SHORT_DEMO, "--out", run_copy).err


def test_stages_run_as_separate_commands(tiny_model_directory, tmp_path, monkeypatch, run_cli):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_model_directory, "base")
    common = *FEW_STEPS[:-1], "--data", "data"
    run_cli("data", "simulate", "--out", "data", "--train", 6, "--validation", 0, "--test", 3)
    run_cli("data", "critique", "data", "--out", "critiques.jsonl")
    for command in (
        "train sft --model base --critiques critiques.jsonl --out sft",
        "prefs propose --model sft --rankings rankings.db --scripted",
        "train reward --model sft --rankings rankings.db --out reward",
        "prefs propose --model sft --rankings rankings.db --reward reward",
        "train grpo --model sft --reward reward --out grpo",
    ):
        run_cli(*command.split(), *common)
    assert list(RankingStore("rankings.db").count_tasks_by_scene().values()) == [1] * 6
    table = run_cli("eval", "--data", "data", "--model", "sft", "grpo", "--out", "table").out
    assert "grpo-k0" in table
    adapters = [(tmp_path / n / "adapter_model.safetensors").read_bytes() for n in ("sft", "grpo")]
    assert adapters[0] != adapters[1]


def test_reward_experiment_writes_its_rows_and_is_cached(tmp_path, run_cli):
    sizes = "reward_study={rankings: 10, pool: 12}"
    command = "run", "reward-study", *SHORT_DEMO, sizes, "--out", tmp_path / "run"
    run_cli(*command)
    rows = json.loads((tmp_path / "run" / "results.json").read_text())["rows"]
    assert [row["name"] for row in rows[:4]] == ["clean", "noisy", "random-full", "active-half"]
    assert {row["n"] for row in rows} == {6}
    assert "started" not in run_cli(*command).err


def test_world_experiment_checkpoints_serve_the_drive_experiment(
    tmp_path, run_cli, run_cli_expecting_error
):
    overrides = *SHORT_DEMO, "practice={steps: 2, batch_size: 2}", "eval.refinements=1"
    run_cli("run", "world", *overrides, "--out", tmp_path / "world")
    rows = json.loads((tmp_path / "world" / "results.json").read_text())["rows"]
    kinds = "outcome", "resample", "shuffled", "random-reward", "expert-only"
    assert {"sft-k0", "sft", "grpo", *(f"grpo-{kind}" for kind in kinds)} < {
        r["name"] for r in rows
    }
    assert all("violations" in row for row in rows)
    command = "run", "drive", "drive.missions=2", "--out", tmp_path / "drive"
    assert "not a finished run" in run_cli_expecting_error(*command, f"trained={tmp_path}")
    assert "[sft]" not in run_cli(*command, f"trained={tmp_path / 'world'}").err
    rows = json.loads((tmp_path / "drive" / "results.json").read_text())["rows"]
    assert [row["name"] for row in rows[:4]] == ["expert", "straight", "sft-k0", "grpo"]
    assert rows[0]["success"]["mean"] > rows[1]["success"]["mean"]


def test_extends_merges_recipes_and_rejects_cycles(tmp_path):
    (tmp_path / "custom.yaml").write_text("extends: demo\nsft: {steps: 3}")
    (tmp_path / "loop.yaml").write_text("extends: loop.yaml")
    assert load_recipe(tmp_path / "custom.yaml") == load_recipe("demo", ["sft.steps=3"])
    with pytest.raises(InputError, match="extends itself"):
        load_recipe(tmp_path / "loop.yaml")


def test_smolvlm_recipe_runs_on_real_logs(real_logs_directory, smolvlm_model_id, tmp_path):
    rigs = "scand", "recon", "sacson", "tartan_drive"
    import_logs([real_logs_directory / rig for rig in rigs], tmp_path / "data")
    overrides = *FEW_STEPS, "warmup.steps=2", "grpo.validation_scenes=3", "eval.max_scenes=3"
    recipe = load_recipe("smolvlm", [*overrides, f"data={tmp_path / 'data'}"])
    rows = {row.name: row for row in run_recipe(recipe, tmp_path / "run").rows}
    assert {"straight", "goal-mean", "base", "sft", "grpo"} < rows.keys()
    assert rows["grpo"].metrics["invalid"].mean == 0
    assert rows["sft"].metrics["hausdorff"] != rows["base"].metrics["hausdorff"]
