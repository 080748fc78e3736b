"""Benchmarks the annotation server: latency under load on a large store, and crash recovery."""

import json
import random
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any
from uuid import uuid4

import cyclopts
import httpx
import numpy as np
from annotator_process import AnnotatorProcess
from offline_browser import launch_offline_browser

from foresight_train.preferences.records import Candidate, Ranking, Task
from foresight_train.preferences.rows import iter_batches
from foresight_train.preferences.store import RankingStore
from foresight_train.preferences.tables import RANKINGS
from foresight_train.reporting.results import ConfidenceInterval, ResultRow, Results
from foresight_train.reporting.tables import print_results
from foresight_train.scenes.dataset import SceneSet
from foresight_train.scenes.scene import Scene
from foresight_train.utils.files import write_text
from foresight_train.world.simulate import WorldConfig, simulate_dataset


@dataclass
class LoadStats:
    """Submission latencies, acknowledged ranking ids and transport errors of all clients."""

    latencies_ms: list[float] = field(default_factory=list)
    acknowledged: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def populate_store(
    store: RankingStore,
    scenes: Sequence[Scene],
    ranked_count: int,
    names: Sequence[str],
    open_task_count: int,
) -> None:
    """Add `ranked_count` ranked tasks and `open_task_count` unranked ones to `store`.

    The rankings are divided among the annotators `names`, so that each has a long history.
    """
    rng = np.random.default_rng(0)

    def make_task(index: int) -> Task:
        scene, plans = scenes[index % len(scenes)], rng.random((4, 10, 2)).round(4).tolist()
        candidates = (Candidate(scene_id=scene.id, trajectory=p, source="random") for p in plans)
        return Task(candidates=tuple(candidates))

    def make_ranking(index: int, task: Task) -> Ranking:
        name, ranks = names[index % len(names)], (1, 2, 3, 4)
        return Ranking(candidates=task.candidates, places=ranks, ranker=name, author="person")

    for indices in iter_batches(range(ranked_count + open_task_count)):
        tasks = {index: make_task(index) for index in indices}
        store.add_tasks(tasks.values())
        store.add_rankings(make_ranking(n, task) for n, task in tasks.items() if n < ranked_count)


def run_client(
    client: httpx.Client, interval_seconds: float, stop: threading.Event, stats: LoadStats
) -> None:
    """Like the page, submit a ranking and fetch the next frames, every `interval_seconds`."""

    def send_with_retry(send: Callable[..., httpx.Response], path: str, **body: Any) -> Any:
        while True:
            try:
                return send(path, **body).raise_for_status()
            except httpx.TransportError as error:
                stats.errors.append(repr(error))
                time.sleep(0.3)

    task = send_with_retry(client.post, "/api/next").json()["task"]
    scheduled = time.monotonic() + random.random() * interval_seconds
    while task and not stop.wait(scheduled - time.monotonic()):
        id, body = uuid4().hex, {"task": task["id"], "places": random.sample((1, 2, 3, 4), 4)}
        task = send_with_retry(client.put, f"/api/rankings/{id}", json=body).json()["task"]
        # Measure from the scheduled time, so that a stall counts in every request that it delays.
        stats.latencies_ms.append(1000 * (time.monotonic() - scheduled))
        stats.acknowledged.append(id)
        for frame in task["frames"] if task else ():
            send_with_retry(client.get, f"/{frame}")
        scheduled += interval_seconds


@contextmanager
def run_clients(
    server: AnnotatorProcess, names: Sequence[str], interval_seconds: float
) -> Iterator[LoadStats]:
    """Run one client thread per annotator in `names` for the duration of the context."""
    clients = [server.create_client(server.invite_member(name)["key"]) for name in names]
    stop, stats = threading.Event(), LoadStats()
    with ThreadPoolExecutor(len(clients)) as pool:
        futures = [
            pool.submit(run_client, client, interval_seconds, stop, stats) for client in clients
        ]
        try:
            yield stats
        finally:
            stop.set()
    for client, future in zip(clients, futures, strict=True):
        client.close()
        future.result()


def run_crash_recovery_check(
    server: AnnotatorProcess, store: RankingStore, kill_count: int
) -> dict[str, int]:
    """Kill the server repeatedly under load; count acknowledged, lost and duplicated rankings."""
    names = [f"killed-{index}" for index in range(8)]
    with run_clients(server, names, interval_seconds=0) as stats:
        for _ in range(kill_count):
            target_count = len(stats.acknowledged) + random.randint(20, 100)
            deadline = time.monotonic() + 60
            while len(stats.acknowledged) < target_count and time.monotonic() < deadline:
                time.sleep(0.01)
            server.kill()
            server.start()
    stored = list(store.iter_all_rankings(RANKINGS.c.ranker.in_(names)))
    tasks = Counter((ranking.ranker, ranking.task_id) for ranking in stored)
    return {
        "acknowledged": len(stats.acknowledged),
        "lost": len(set(stats.acknowledged) - {r.id for r in stored if not r.withdrawn}),
        "doubled": tasks.total() - len(tasks),
    }


def measure_scene_changes(login_url: str, count: int) -> list[float]:
    """Return `count` latencies in ms, from the Enter key until the next scene is painted."""
    timer_script = """() => {
      const image = document.getElementById("frame"), previousUrl = image.getAttribute("href");
      window.changed = new Promise((resolve) => addEventListener("keydown", ({ timeStamp }) => {
        const pollImage = () => image.getAttribute("href") === previousUrl
          ? requestAnimationFrame(pollImage)
          : requestAnimationFrame(() => resolve(performance.now() - timeStamp));
        pollImage();
      }, { once: true }));
    }"""
    times = []
    with launch_offline_browser() as browser:
        page = browser.new_page()
        page.goto(login_url)
        page.wait_for_selector(".card")
        for _ in range(count):
            page.keyboard.type("cab")
            page.evaluate(timer_script)
            page.keyboard.press("Enter")
            times.append(page.evaluate("window.changed"))
    return times


def _bootstrap_percentile(values: Sequence[float], percentile: int) -> ConfidenceInterval:
    resamples = np.random.default_rng(0).choice(values, (1000, len(values)))
    low, high = np.percentile(np.percentile(resamples, percentile, 1), [2.5, 97.5])
    return ConfidenceInterval(float(np.percentile(values, percentile)), low, high)


def main(
    *,
    output_directory: Annotated[Path, cyclopts.Parameter(name="--out")],
    stored: int = 100_000,
    clients: int = 50,
    seconds: int = 60,
    kills: int = 20,
    rankings: str | None = None,
    data: Path | None = None,
) -> None:
    """Write results.json to --out. --rankings is the URL of an empty PostgreSQL database."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        location = rankings or Path(temporary_directory, "rankings.db")
        store, names = RankingStore(location), [f"client-{index}" for index in range(clients)]
        if store.count_tasks_by_scene() or store.rankings():
            raise SystemExit(f"{store.display_name} is not empty.")
        if data is None:
            data = Path(temporary_directory, "data")
            simulate_dataset(WorldConfig(train=600, validation=0, test=0), data)
        populate_store(store, SceneSet(data).scenes, stored, names, max(10_000, stored // 4))
        with AnnotatorProcess(data, location) as server:
            with run_clients(server, names, interval_seconds=1) as load:
                time.sleep(seconds)
            changes = measure_scene_changes(server.login_url, 100)
            with server.create_client() as admin:
                stats_seconds = admin.get("/api/admin/stats").elapsed.total_seconds()
            recovery = run_crash_recovery_check(server, store, kills)
    rows = [
        ResultRow(name, len(times), {f"p{p}_ms": _bootstrap_percentile(times, p) for p in (50, 95)})
        for name, times in (("annotator", load.latencies_ms), ("next-scene", changes))
    ]
    notes = [
        f"{store.engine.dialect.name}, {stored} rankings stored, {clients} clients that each save "
        f"once a second for {seconds} s: {len(load.errors)} errors.",
        f"The admin page's statistics took {stats_seconds:.1f} s.",
        f"Across {kills} kills: {json.dumps(recovery)}.",
    ]
    results = Results(rows, notes)
    write_text(output_directory / "results.json", results.to_json())
    print_results(results)


if __name__ == "__main__":
    cyclopts.run(main)
