"""The `foresight` command. Commands import the library when called, so that --help is fast."""

import sys
from collections.abc import Sequence
from itertools import dropwhile

from cyclopts import App, Parameter

from foresight_train.cli import data, drive, evaluate, planning, policy, prefs, run, train
from foresight_train.utils.logging import run_command

app = App(
    name="foresight",
    help="Train and evaluate navigation models that plan, critique and refine.",
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)
app.command(run.run_demo_command, name="demo")
app.command(run.run_recipe_command, name="run")
app.command(data.app)
app.command(train.app)
app.command(prefs.app)
app.command(evaluate.run_eval_command, name="eval")
app.command(policy.app)
app.command(drive.run_drive_command, name="drive")
app.command(planning.run_plan_command, name="plan")
app.command(planning.run_serve_command, name="serve")
app.command(planning.run_export_command, name="export")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command that `arguments` names; by default, they come from `sys.argv`."""
    tokens = sys.argv[1:] if arguments is None else arguments
    # DeepSpeed's launcher prepends --local_rank, which it also sets in the environment.
    run_command(app, list(dropwhile(lambda token: token.startswith("--local_rank="), tokens)))
