"""A torchrun script: interrupt each command with SIGTERM after a step, and then resume it."""

import json
import signal
import sys
from contextlib import nullcontext
from unittest.mock import patch

import pytest

from foresight_train.cli import main
from foresight_train.training import distributed
from foresight_train.training.metrics import MetricsLogger

commands, stop_step = json.loads(sys.argv[1]), int(sys.argv[2])
log_metrics = MetricsLogger.log_metrics


def log_and_raise_sigterm(logger, step, metrics):
    log_metrics(logger, step, metrics)
    if step == stop_step and not distributed.is_main_process():
        signal.raise_signal(signal.SIGTERM)


with distributed.join_process_group(), patch.object(distributed, "join_process_group", nullcontext):
    for command in commands:
        with (
            patch.object(MetricsLogger, "log_metrics", log_and_raise_sigterm),
            pytest.raises(SystemExit, match="143"),
        ):
            main(command)
        distributed.wait_for_all_ranks()
        main(command)
        distributed.wait_for_all_ranks()
