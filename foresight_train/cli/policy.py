"""`foresight policy`."""

from typing import Annotated

from cyclopts import App, Parameter

from foresight_train.cli import expo, improve, steer
from foresight_train.cli.parameters import Dataset, Output, Seed
from foresight_train.cli.shared import parse_config, print_report

app = App(name="policy", help="The waypoint policy, which maps plans to waypoints in meters.")


@app.command(name="train")
def run_train_command(
    *overrides: Annotated[str, Parameter(help="Such as steps=1000 or 'heads=[flow]'.")],
    data: Dataset,
    output_directory: Output,
    seed: Seed = 0,
) -> None:
    """Train a policy with each head, and compare them with back-projection on held-out scenes.

    Parameters
    ----------
    output_directory
        A new directory for the policies, OUT/regression and OUT/flow, and the results table.
    """
    from foresight_train.control.policy_training import PolicyTrainingConfig, train_policies
    from foresight_train.scenes.dataset import SceneSet

    config = parse_config(PolicyTrainingConfig, overrides)
    print_report(train_policies(SceneSet(data), config, output_directory, seed), output_directory)


app.command(improve.run_clone_command, name="clone")
app.command(improve.run_teleop_command, name="teleop")
app.command(improve.run_ticket_command, name="ticket")
app.command(improve.run_dart_command, name="dart")
app.command(steer.run_steer_command, name="steer")
app.command(expo.run_expo_command, name="expo")
