"""The annotation server: authentication, the REST API, startup and crash recovery."""

import json
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import httpx
import pytest
from annotator_process import AnnotatorProcess
from bench_annotator import populate_store, run_crash_recovery_check
from foresight_annotator.cli import main
from sample_rankings import make_task

from foresight_train.preferences.store import RankingStore


@pytest.fixture(scope="module")
def server_and_store(world_dataset, tmp_path_factory):
    store = RankingStore(tmp_path_factory.mktemp("annotator") / "rankings.db")
    store.add_tasks(make_task(scene.id) for scene in world_dataset.scenes)
    with AnnotatorProcess(world_dataset.directory, store.display_name) as server:
        yield server, store


@pytest.fixture
def client(server_and_store):
    server, _ = server_and_store
    with server.create_client(server.invite_member(uuid4().hex)["key"]) as client:
        yield client


def test_requests_without_valid_key_return_401(server_and_store, client):
    server, _ = server_and_store
    frame = client.post("/api/next").json()["task"]["frames"][-1]
    paths = "/", "/config", "/admin/", "/ui/rank.js", "/api/me", f"/{frame}", "/join?key=guess"
    with server.create_client("guess") as anonymous:
        assert {anonymous.get(path).status_code for path in paths} == {401}
        assert anonymous.post("/admin/gradio_api/run/predict", json={}).status_code == 401
    assert client.get(frame).headers["content-type"] == "image/png"


def test_server_listens_on_loopback_and_does_not_load_torch(server_and_store):
    server, _ = server_and_store
    assert server.login_url.startswith("http://127.0.0.1:")
    with server.create_client() as admin:
        assert admin.get("/admin/").status_code == admin.get("/api/admin/stats").status_code == 200
    if not (maps := Path(f"/proc/{server.process.pid}/maps")).exists():
        pytest.skip("listing a process's libraries needs Linux")
    assert ("libarrow" in maps.read_text(), "libtorch" in maps.read_text()) == (True, False)


def test_app_construction_opens_no_network_connection(world_dataset, server_and_store):
    script = """
import sys
def exit_on_connection(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        sys.exit(print(arguments))
sys.addaudithook(exit_on_connection)
from foresight_annotator.address import ServerAddress
from foresight_annotator.job import AnnotationJob
from foresight_annotator.server import create_app
from foresight_train.preferences.queue import QueueConfig
create_app(AnnotationJob(sys.argv[1], sys.argv[2], QueueConfig()), ServerAddress("127.0.0.1", 1))
print("built")
"""
    command = [
        sys.executable,
        "-c",
        script,
        world_dataset.directory,
        server_and_store[1].display_name,
    ]
    assert subprocess.check_output(command, text=True) == "built\n"


def test_admin_operations_return_403_for_annotator_role(client):
    paths = "/admin", "/admin/config", "/api/admin/stats", "/api/admin/rankings.jsonl"
    assert {client.get(path).status_code for path in paths} == {403}
    assert client.post("/api/admin/members", json={"name": "x", "role": "admin"}).status_code == 403
    body = {"task": client.post("/api/next").json()["task"]["id"], "places": [1, 2, 3]}
    assert client.put("/api/rankings/gold", json=body | {"gold": True}).status_code == 403


def test_file_download_and_upload_routes_return_404(server_and_store):
    server, store = server_and_store
    paths = [f"{page}/gradio_api/file={store.display_name}" for page in ("", "/admin")]
    paths += ["/api/frames/rankings.db", "/ui/%2e%2e/auth.py", "/docs"]
    with server.create_client() as admin:
        assert {admin.get(path).status_code for path in paths} == {404}
        assert admin.post("/gradio_api/upload", files={"files": b"x"}).status_code == 404


def test_login_link_creates_session_that_revocation_invalidates(server_and_store):
    server, store = server_and_store
    invitation = server.invite_member("a/b <c>")
    with (
        httpx.Client(base_url=server.url, trust_env=False) as browser,
        server.create_client() as admin,
    ):
        assert "HttpOnly" in browser.get(invitation["link"]).headers["set-cookie"]
        assert browser.get("/api/me").json() == {"name": "a/b <c>", "role": "annotator"}
        assert browser.post("/api/next", headers={"Sec-Fetch-Site": "same-site"}).status_code == 403
        admin.delete("/api/admin/members/a/b <c>").raise_for_status()
        assert browser.get("/api/me").status_code == 401
    stored = b"".join(path.read_bytes() for path in Path(store.display_name).parent.iterdir())
    assert invitation["key"].encode() not in stored


def test_ranks_follow_display_order_and_plan_sources_are_hidden(server_and_store, client):
    server, store = server_and_store
    response = client.post("/api/next")
    assert "secret" not in response.text
    task = response.json()["task"]
    body = {"task": task["id"], "places": [3, 4, 2, 1], "drawn": [[0.5, 1], [0.5, 0.1]]}
    assert client.put("/api/rankings/mine", json=body).json()["done"] == 1
    (stored,) = (ranking for ranking in store.rankings() if ranking.id == "mine")
    plans = json.loads(stored.model_dump_json())["candidates"]
    assert [plan["trajectory"] for plan in plans[:3]] == task["plans"]
    assert (stored.places, len(plans[3]["trajectory"])) == ((3, 4, 2, 1), 10)
    assert stored.ranker == client.get("/api/me").json()["name"]
    assert client.get("/api/history").json()["answer"]["places"] == [3, 4, 2, 1]
    with server.create_client() as admin:
        assert stored.model_dump_json() in admin.get("/api/admin/rankings.jsonl").text


@pytest.mark.parametrize(
    ("overrides", "status_code", "message"),
    [
        ({"places": [1, 2]}, 422, "one place for each"),
        ({"places": [0, 1, 2]}, 422, "places.0"),
        ({"ranker": "lead"}, 422, "unknown key 'ranker'"),
        ({"seconds": float("nan")}, 422, "finite"),
        ({"critiques": {"3": "no such plan"}}, 422, "index"),
        ({"critiques": {"0": "x" * 1025}}, 422, "at most 1024"),
        ({"critiques": {"0": "\0"}}, 422, "critiques.0"),
        ({"drawn": [[0.5, 0.5]] * 2}, 422, "two different points"),
        ({"skipped": "dark"}, 422, "a skip has no places"),
        ({"task": "0" * 32}, 404, "no such task"),
        ({"skipped": "x" * 300_000}, 413, "Too Large"),
    ],
)
def test_invalid_submission_is_rejected_with_reason(client, overrides, status_code, message):
    body = {"task": client.post("/api/next").json()["task"]["id"], "places": [1, 2, 3]} | overrides
    headers = {"Content-Type": "application/json"}
    response = client.put("/api/rankings/bad", content=json.dumps(body), headers=headers)
    assert (response.status_code, message in response.text) == (status_code, True), response.text
    assert client.post("/api/next").json()["done"] == 0


def test_every_route_is_documented(client):
    documentation = (Path(__file__).parents[2] / "docs" / "annotator-api.md").read_text()
    paths = client.get("/api/openapi.json").json()["paths"]
    routes = [f"`{method.upper()} {path}" for path in paths for method in paths[path]]
    assert len(routes) > 5
    assert [route for route in routes if route not in documentation] == []


def test_startup_errors_state_the_cause(world_dataset, server_and_store, tmp_path, capsys):
    server, store = server_and_store
    RankingStore(tmp_path / "other.db").add_tasks([make_task("elsewhere/0")])
    for options, message in (
        ([tmp_path / "missing.db"], "no rankings store"),
        ([tmp_path / "other.db"], "'elsewhere/0' is queued"),
        ([store.display_name, "--port", server.port], "already in use"),
        ([store.display_name, "--public-url", "lab/rank"], "--public-url must"),
    ):
        with pytest.raises(SystemExit):
            main(list(map(str, ["--data", world_dataset.directory, "--rankings", *options])))
        assert message in capsys.readouterr().err


def test_sigkill_neither_loses_nor_duplicates_acknowledged_rankings(
    world_dataset, store, store_location
):
    populate_store(store, world_dataset.scenes, 0, [], open_task_count=1000)
    with AnnotatorProcess(world_dataset.directory, store_location) as server:
        counts = run_crash_recovery_check(server, store, kill_count=2)
    assert (counts["acknowledged"] >= 40, counts["lost"], counts["doubled"]) == (True, 0, 0)
