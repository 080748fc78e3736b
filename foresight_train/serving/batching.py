"""Dynamic batching: one worker thread runs all queued requests together."""

import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from foresight_train.models.rollout import RolloutState
from foresight_train.serving.planner import Planner

MAX_QUEUE_SIZE = 256


@dataclass(frozen=True, eq=False)
class PendingRequest:
    """A queued request, with futures for its first plan and for its last turn."""

    rollout_state: RolloutState
    first_plan_future: Future[None] = field(default_factory=Future)
    finished_future: Future[None] = field(default_factory=Future)


class RequestBatcher:
    """Runs up to `batch_size` queued requests at a time on `planner`."""

    def __init__(self, planner: Planner, batch_size: int) -> None:
        self._planner, self._batch_size = planner, batch_size
        self._queue: queue.Queue[PendingRequest] = queue.Queue(MAX_QUEUE_SIZE)
        self.batch_count = self.request_count = 0
        threading.Thread(target=self._process_queue, daemon=True).start()

    def submit_request(self, state: RolloutState) -> PendingRequest:
        """Queue `state`, or raise `queue.Full`."""
        request = PendingRequest(state)
        for future in request.first_plan_future, request.finished_future:
            future.set_running_or_notify_cancel()  # A client that disconnects cannot cancel it.
        self._queue.put_nowait(request)
        return request

    def _process_queue(self) -> None:
        while batch := [self._queue.get()]:
            while len(batch) < self._batch_size and not self._queue.empty():
                batch.append(self._queue.get())
            self.batch_count += 1
            self.request_count += len(batch)
            self._run_batch(batch)

    def _run_batch(self, batch: Sequence[PendingRequest]) -> None:
        try:
            for _ in self._planner.iter_turns([request.rollout_state for request in batch]):
                for request in batch:
                    _resolve_future(request.first_plan_future)
                    if not request.rollout_state.is_open:
                        _resolve_future(request.finished_future)
        except Exception as error:
            for request in (request for request in batch if not request.finished_future.done()):
                if len(batch) > 1:
                    self._run_batch([request])  # Retried alone, only the faulty request fails.
                else:
                    _resolve_future(request.first_plan_future, error)
                    _resolve_future(request.finished_future, error)
        for request in batch:
            _resolve_future(request.finished_future)


def _resolve_future(future: Future[None], error: Exception | None = None) -> None:
    if future.done():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(None)
