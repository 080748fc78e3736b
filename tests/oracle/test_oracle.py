"""Goal and critique labeling, by the script, a local model and an endpoint."""

import json
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from foresight_train.loop.parsing import format_points
from foresight_train.oracle.critique_examples import (
    OracleConfig,
    generate_scripted_critique_examples,
)
from foresight_train.oracle.labeling import InvalidResponseError
from foresight_train.oracle.model_critic import parse_and_validate_critique
from foresight_train.scenes.dataset import SceneSet
from foresight_train.utils.spreadsheet import read_table

API_KEY = "key-that-must-not-leak"


def build_valid_response(prompt, accepted_plans):
    if "instruction" in prompt:
        return '{"goal":"Go to the <b>door</b>"}'
    accept = tuple(re.findall(r"\[\[.*?\]\]", prompt)) in accepted_plans
    return json.dumps({"verdict": int(accept), "reason": "<fix>Aim for the door</fix>"})


class TeacherHandler(BaseHTTPRequestHandler):
    """Injects one of `server.faults` per request, and then `server.default_fault`."""

    def log_message(self, *_):
        pass

    def send_json(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body.encode())

    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        *images, text = request["messages"][0]["content"]
        with server.lock:
            fault = server.faults.pop(0) if server.faults else server.default_fault
            payload = json.dumps(request)
            server.calls.append((time.monotonic(), payload, fault, self.headers["Authorization"]))
        assert all(part["image_url"]["url"].startswith("data:image/jpeg") for part in images)
        content = build_valid_response(text["text"], server.accepted_plans)
        message = {"role": "assistant", "content": content}
        if fault == "refusal":
            message = {"role": "assistant", "content": None, "refusal": "No."}
        elif fault == "truncated completion":
            message["content"] = message["content"][:15]
        body = json.dumps({"choices": [{"index": 0, "message": message}]})
        if fault == "hang":
            server.release_event.wait(30)
        elif isinstance(fault, int):
            error = json.dumps({"error": {"message": f"Refused {self.headers['Authorization']}"}})
            self.send_json(fault, error, Retry_After="1" if fault == 429 else "0.01")
        else:
            self.send_json(200, body[:20] if fault == "truncated body" else body)


@pytest.fixture
def server(monkeypatch, world_dataset):
    experts = {scene.id: format_points(scene.trajectory, 2) for scene in world_dataset.scenes}
    scenes = world_dataset.split("train")
    examples = generate_scripted_critique_examples(scenes, OracleConfig(per_scene=2))
    monkeypatch.setenv("FORESIGHT_API_KEY", API_KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), TeacherHandler) as server:
        server.faults, server.default_fault, server.calls = [], None, []
        server.accepted_plans = {
            (format_points(np.array(e.trajectory), 2), experts[e.id]) for e in examples if e.verdict
        }
        server.lock, server.release_event = threading.Lock(), threading.Event()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        server.options = ["--endpoint", url, "--model", "judge"]
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.release_event.set()
        server.shutdown()


@pytest.fixture
def build_command(server, world_dataset, tmp_path):
    def build_arguments(filename="c.jsonl", rate=60000):
        options = "--per-scene", 2, "--requests-per-minute", rate, "--out", tmp_path / filename
        return ["data", "critique", world_dataset.directory, *server.options, *options]

    return build_arguments


def read_records(path):
    return list(map(json.loads, path.read_text().splitlines()))


def test_failed_requests_are_retried_and_responses_are_cached(
    server, build_command, run_cli, tmp_path
):
    server.faults = [429, "hang", 503, "truncated body", "refusal", "truncated completion"]
    output = run_cli(*build_command(), "--timeout", 2)
    assert "48 model-labelled critiques: 24 accept, 24 reject" in output.out
    assert len(server.calls) == 48 + 6
    assert {line["author"] for line in read_records(tmp_path / "c.jsonl")} == {"model"}
    limit_time, limited_payload = server.calls[0][:2]
    assert all(call[0] >= limit_time + 1 for call in server.calls[1:] if call[1] == limited_payload)

    assert {call[3] for call in server.calls} == {f"Bearer {API_KEY}"}
    assert not any(API_KEY.encode() in path.read_bytes() for path in tmp_path.iterdir())
    assert "Sent 0 new" in run_cli(*build_command("again.jsonl")).out
    assert len(server.calls) == 48 + 6
    assert read_records(tmp_path / "again.jsonl") == read_records(tmp_path / "c.jsonl")


def test_requests_respect_rate_limit(server, build_command, run_cli):
    start_time = time.monotonic()
    run_cli(*build_command(rate=1800))
    assert all(call[0] >= start_time + index / 30 for index, call in enumerate(server.calls))


def test_killed_run_resumes_from_cache(server, build_command, run_cli, tmp_path):
    server.faults, server.default_fault = [None] * 20, "hang"
    arguments = [*map(str, build_command()), "--concurrency", "3"]
    process = subprocess.Popen([sys.executable, "-m", "foresight_train", *arguments])
    try:
        while len(server.calls) < 20 + 3:  # Three calls hang at once, so they are concurrent.
            assert process.poll() is None
            time.sleep(0.05)
    finally:
        process.kill()
        process.wait()
    assert not (tmp_path / "c.jsonl").exists()
    server.default_fault = None
    assert "Sent 28 new" in run_cli(*build_command()).out
    response_counts = Counter(payload for _, payload, fault, _ in server.calls if fault is None)
    assert list(response_counts.values()) == [1] * 48


@pytest.mark.parametrize("status", [401, 500])
def test_failing_endpoint_aborts_run_and_error_redacts_api_key(
    server, build_command, run_cli_expecting_error, status
):
    server.default_fault = status
    message = run_cli_expecting_error(*build_command(rate=1200), "--retries", 0, "--concurrency", 1)
    assert "Refused Bearer [key]" in message
    assert API_KEY not in message
    assert len(server.calls) < 20


def test_openai_api_key_is_never_sent(server, build_command, run_cli, monkeypatch):
    monkeypatch.delenv("FORESIGHT_API_KEY")
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    run_cli(*build_command())
    assert not any(API_KEY in call[3] for call in server.calls)


def test_discards_are_counted_and_verdicts_are_balanced(server, build_command, run_cli):
    server.faults, server.default_fault = ["refusal", *[None] * 47], "refusal"
    summary = run_cli(*build_command(), "--concurrency", 1).out
    assert "23 accept, 23 reject" in summary
    assert "1 refused, 1 to balance the verdicts" in summary


@pytest.mark.parametrize(
    ("shift", "verdict", "reason", "error"),
    [
        (0.3, 1, "good", "against the geometry"),
        (0.01, 0, "<fix>Move left</fix>", "against the geometry"),
        (0.3, 0, "<fix>Follow the Expert</fix>", "expert's path"),
        (0.3, 0, "<fix>Keep to the cyan line</fix>", "expert's path"),
        (0.3, 0, "<fix>Steer slightly to the right</fix> [0.8, 0.5]", "wrong way"),
        (-0.3, 0, "Move left", "wrong way"),
        (0.3, 0, "<fix>Grass is on the right; move left</fix> [0.8,0.5]", None),
        (0.1, 1, "good", None),
    ],
)
def test_teacher_critique_is_validated_against_geometry(
    world_dataset, shift, verdict, reason, error
):
    scene = replace(world_dataset.scenes[0], trajectory=np.linspace((0.5, 1), (0.5, 0.5), 10))
    text = json.dumps({"verdict": verdict, "reason": reason})
    plan = scene.trajectory + np.array([shift, 0])
    if error:
        with pytest.raises(InvalidResponseError, match=error):
            parse_and_validate_critique(text, scene, plan, 0.08)
    else:
        assert parse_and_validate_critique(text, scene, plan, 0.08).reason == reason


def test_script_and_local_teacher_critique_policy_samples(
    world_dataset, tiny_model_directory, tmp_path, run_cli
):
    command = "data", "critique", world_dataset.directory, "--per-scene", 2
    run_cli(*command, "--policy", tiny_model_directory, "--out", tmp_path / "scripted.jsonl")
    records = read_records(tmp_path / "scripted.jsonl")
    assert (sum(record["kind"] == "policy" for record in records), len(records)) == (24, 48)
    models = "--policy", tiny_model_directory, "--model", tiny_model_directory
    run_cli(*command, *models, "--out", tmp_path / "model.jsonl")
    labels = {(r["author"], r["verdict"]) for r in read_records(tmp_path / "model.jsonl")}
    assert labels == {("model", 0), ("model", 1)}


def test_hindsight_relabeling_preserves_goals_from_file(server, world_dataset, tmp_path, run_cli):
    rows = "Meine Ziele\r\n\r\nEpisode;First frame;Goal\r\n"
    rows += "train-0;1;Zum Café\r\nplaza-0/test-0;;Left, then up\r\n"
    (tmp_path / "goals.csv").write_bytes(rows.encode("cp1252"))
    from_file, both = tmp_path / "from-file", tmp_path / "both"
    summary = run_cli(
        "data",
        "goals",
        world_dataset.directory,
        "--file",
        tmp_path / "goals.csv",
        "--out",
        from_file,
    )
    assert "5 scenes have new goals, and 37 keep theirs" in summary.out
    run_cli(
        "data", "goals", from_file, *server.options, "--requests-per-minute", 60000, "--out", both
    )
    scenes = SceneSet(both).scenes
    assert [(s.id, s.split) for s in scenes] == [(s.id, s.split) for s in world_dataset.scenes]
    assert Counter((scene.goal, scene.goal_author) for scene in scenes) == {
        ("Zum Café", "person"): 2,
        ("Left, then up", "person"): 3,
        ("Go to the <b>door</b>", "model"): 37,
    }

    run_cli("data", "critique", both, "--out", tmp_path / "c.jsonl")
    run_cli("data", "show", both, "--critiques", tmp_path / "c.jsonl")
    page = (tmp_path / "both.html").read_text()
    assert "Go to the &lt;b&gt;door" in page
    assert "Rejected: &lt;fix&gt;" in page


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("g.jsonl", '{"id": "nowhere/1", "goal": "Go"}', "line 1: the dataset has no scene"),
        ("g.csv", "episode,goal\ntrain-0,Go\ntrain-0,Stay", "different goals"),
        ("g.csv", "episode,goal\ntrain-0,", "line 2: goal: Field required"),
        ("g.csv", "episode,goal\ntrain-0,Left, then up", "line 2 has more cells"),
        ("g.csv", 'episode,goal\ntrain-0,"Go\ntrain-1,Stay', "unclosed quote"),
        ("g.csv", "name,text\ntrain-0,Go", "no header row with the columns goal, id"),
    ],
)
def test_invalid_goals_file_error_names_line(
    world_dataset, tmp_path, run_cli_expecting_error, name, text, message
):
    (tmp_path / name).write_text(text)
    options = "--file", tmp_path / name, "--out", tmp_path / "out"
    assert message in run_cli_expecting_error("data", "goals", world_dataset.directory, *options)


def test_preview_overwrites_only_another_preview(
    world_dataset, tmp_path, run_cli, run_cli_expecting_error
):
    for _ in range(2):
        run_cli("data", "show", world_dataset.directory, "--out", tmp_path / "page.html")
    (tmp_path / "page.html").write_text("mine")
    assert "not a preview" in run_cli_expecting_error(
        "data", "show", world_dataset.directory, "--out", tmp_path / "page.html"
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_goal_is_not_decoded_as_cp1252(tmp_path, encoding):
    text = 'episode,goal\ndrive,罕见的鳞渊\ndrive,"Turn left, then stop"\n'
    (tmp_path / "goals.csv").write_bytes(text.encode(encoding))
    (_, cells), _ = read_table(tmp_path / "goals.csv", [{"goal"}]).rows
    assert cells["goal"] == "罕见的鳞渊"
