"""The HTTP server of a learner, and the actor that is its client."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any
from uuid import uuid7

import fastapi
import httpx
from safetensors.torch import load, save
from starlette.concurrency import run_in_threadpool

from foresight_train.control.expo.acting import AgentActor
from foresight_train.control.expo.agent import Agent
from foresight_train.control.expo.folder import LearnerManifest, LearnerStorage
from foresight_train.control.protocol import ChunkPolicy, compute_policy_fingerprint
from foresight_train.control.recordings import Recording, list_recording_files
from foresight_train.control.rollouts import Arena, get_episode_seeds
from foresight_train.utils.config import Config, parse_json
from foresight_train.utils.errors import InputError
from foresight_train.utils.http import create_authenticated_app, read_api_key_from_env, serve_app

logger = logging.getLogger(__name__)

MAX_EPISODE_BYTES = 1 << 30
_RETRY_SECONDS = 1.0


class LearnerStatus(Config):
    """The response to `GET /status`."""

    origin: LearnerManifest
    """The base policy's fingerprint and the config that actors must use."""
    episodes: int
    """The number of episodes that the learner has stored."""
    updates: int
    """The number of updates that the learner has run."""


def serve_learner(
    storage: LearnerStorage,
    host: str,
    port: int,
    on_listen: Callable[[str], None],
    train: Callable[[Callable[[], None]], None],
) -> None:
    """Serve the learner's status and weights, and accept episodes, until `train` returns.

    Args:
        on_listen: Called with the server's URL once the socket is listening.
        train: Called with a function that publishes the agent's current weights to actors.
    """
    learner, published = storage.learner, {}

    def publish_weights() -> None:
        published["weights"] = save(learner.agent.clone_state_dict())

    def create_app(api_key: str) -> fastapi.FastAPI:
        app = create_authenticated_app("foresight policy expo", api_key, MAX_EPISODE_BYTES)

        @app.get("/status")
        def get_status() -> LearnerStatus:
            episodes, updates = storage.stored_episode_count, learner.update_count
            return LearnerStatus(origin=storage.manifest, episodes=episodes, updates=updates)

        @app.get("/weights")
        def get_weights() -> fastapi.Response:
            return fastapi.Response(published["weights"], media_type="application/octet-stream")

        @app.put("/episodes/{name}", status_code=204)
        async def put_episode(
            name: Annotated[str, fastapi.Path(pattern="^[0-9a-f]{32}$")], request: fastapi.Request
        ) -> None:
            body = await request.body()
            episode = await run_in_threadpool(Recording.from_bytes, body, "The body")
            await run_in_threadpool(storage.store_episode, name, episode)

        return app

    publish_weights()
    serve_app(create_app, host, port, on_listen, lambda: train(publish_weights))


class _LearnerClient:
    def __init__(self, url: str) -> None:
        api_key = read_api_key_from_env()
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        if not url.startswith(("http://", "https://")):
            raise InputError(f"The learner's URL '{url}' must start with http:// or https://.")
        self._client = httpx.Client(base_url=url, headers=headers, timeout=30, trust_env=False)
        self._was_reachable = True

    def send_request(self, method: str, path: str, **kwargs: Any) -> bytes | None:
        """Return the response body, or None after a transport error or a 5xx status."""
        try:
            response = self._client.request(method, path, **kwargs)
            if response.is_server_error:
                response.raise_for_status()
        except httpx.HTTPError as error:
            if self._was_reachable:
                logger.info(f"The learner is unreachable ({error}). Episodes are queued on disk.")
            self._was_reachable = False
            return None
        if not response.is_success:
            raise InputError(f"The learner rejected {method} /{path}: {response.text[:500]}")
        self._was_reachable = True
        return response.content

    def get_status(self) -> LearnerStatus | None:
        """Return the learner's status, or None if it is unreachable."""
        body = self.send_request("GET", "status")
        return None if body is None else parse_json(LearnerStatus, body, "The learner's status")

    def upload_episodes(self, outbox: Path) -> bool:
        """Upload each episode and delete it once it is stored. Return whether all succeeded."""
        for path in list_recording_files(outbox):
            if self.send_request("PUT", f"episodes/{path.stem}", content=path.read_bytes()) is None:
                return False
            path.unlink()
        return True


def run_remote_actor(
    url: str, base: ChunkPolicy, arena: Arena, outbox: str | Path, seed: int = 0
) -> int:
    """Collect episodes for the learner at `url`, with its config, until it has all it needs.

    Args:
        base: The policy that the learner started from.
        outbox: The directory that holds episodes until the learner has stored them.

    Returns:
        The number of episodes that this call collected.
    """
    client, outbox, collected_count = _LearnerClient(url), Path(outbox), 0
    while (status := client.get_status()) is None:
        time.sleep(_RETRY_SECONDS)
    config = status.origin.settings
    manifest = LearnerManifest(base=compute_policy_fingerprint(base), settings=config)
    status.origin.check_compatibility(manifest, "The learner")
    agent = Agent(base, arena.get_env(), config, seed)
    actor, all_seeds = AgentActor(agent, seed), get_episode_seeds(seed, "collect", config.episodes)
    total_count = status.episodes + len(list_recording_files(outbox))
    while total_count < config.episodes:
        if client.upload_episodes(outbox) and (status := client.get_status()):
            total_count = status.episodes
            if weights := client.send_request("GET", "weights"):
                agent.load_state_dict(load(weights))
        seeds = all_seeds[total_count : total_count + config.round]
        for run in arena.play(actor, seeds):
            run.recording().save(outbox, uuid7().hex)
        total_count, collected_count = total_count + len(seeds), collected_count + len(seeds)
    while not client.upload_episodes(outbox):
        time.sleep(_RETRY_SECONDS)
    return collected_count
