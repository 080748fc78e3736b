"""End-to-end tests of the ranking and admin pages in Chromium."""

import dataclasses
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np
import pytest
from annotator_process import AnnotatorProcess
from playwright.sync_api import expect
from sample_rankings import make_task

from foresight_train.preferences.store import RankingStore
from foresight_train.scenes.dataset import write_dataset

MARKUP = '<img src=x onerror="window.ran=1"> ${window.ran=1} {{#if 1}} & <b>go</b>'
VIEWPORT = {"width": 1280, "height": 620}

expect.set_options(timeout=30_000)


@pytest.fixture
def job(world_dataset, tmp_path):
    """Scenes with 4, 4, 6 and 2 plans. The first scene's goal contains HTML markup."""
    goals = MARKUP, "Scene 1", "Scene 2 " + "with a long goal " * 40, "Scene 3"
    scenes = [
        dataclasses.replace(s, goal=goal)
        for s, goal in zip(world_dataset.scenes, goals, strict=False)
    ]
    write_dataset(scenes, tmp_path / "data")
    store = RankingStore(tmp_path / "rankings.db")
    store.add_tasks(make_task(s.id, count) for s, count in zip(scenes, (4, 4, 6, 2), strict=True))
    return tmp_path / "data", store


@pytest.fixture
def open_page(browser):
    """Open a URL in a new context. Fail on page errors, script injection or external requests."""
    pages, errors = [], []

    def open_url(url):
        page, base_url = browser.new_context(viewport=VIEWPORT).new_page(), url.partition("join")[0]
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda r: r.url.startswith((base_url, "data:")) or errors.append(r.url))
        page.goto(url)
        pages.append(page)
        return page

    yield open_url
    injected = [page.evaluate("window.ran") for page in pages]
    for page in pages:
        page.context.close()
    assert (errors, any(injected)) == ([], False)


def press_keys(page, keys):
    for key in keys.split():
        page.keyboard.press(key)


def click_buttons(page, *names):
    for name in names:
        label = f":text-is('{name}')"
        page.locator(f".card:has(.badge{label})" if len(name) == 1 else f"#actions {label}").click()


def expect_goal(page, goal):
    expect(page.locator("#goal")).to_contain_text(goal)


def expect_ranks(page):
    return expect(page.locator(".card b"))


def get_plan_endpoint(page, index):
    """Return the rendered endpoint of the plan at `index`, in normalized image coordinates."""
    dot = page.locator(f"#plans [data-plan='{index}'] circle").first.bounding_box()
    image = page.locator("#frame").bounding_box()
    axes = ("x", "width"), ("y", "height")
    return [(dot[axis] + dot[size] / 2 - image[axis]) / image[size] for axis, size in axes]


def get_rankings(store, name):
    rankings = (ranking for ranking in store.iter_all_rankings() if ranking.ranker == name)
    return sorted(rankings, key=lambda ranking: ranking.created_at)


def rank_by_keyboard(page, store):
    expect(page.locator("#goal")).to_have_text(MARKUP)
    end = get_plan_endpoint(page, 2)
    press_keys(page, "Enter")
    expect(page.locator("#status")).to_contain_text("best to worst first")
    press_keys(page, "c a d Enter Enter")
    expect_goal(page, "Scene 1")
    (first,) = get_rankings(store, "lead")
    assert first.places == (2, 4, 1, 3)
    assert np.allclose(first.candidates[2].trajectory[-1], end, atol=0.01)

    press_keys(page, "b t a")
    page.reload()
    expect_ranks(page).to_have_text(["1st, tied", "1st, tied", "", ""])
    press_keys(page, "p Space ArrowUp ArrowUp ArrowLeft Space Enter ArrowRight w")
    page.keyboard.type(MARKUP)
    press_keys(page, "Enter")
    expect(page.locator(".card small").first).to_have_text(MARKUP)
    press_keys(page, "d Backspace c Enter")
    expect_goal(page, "Scene 2")
    second = get_rankings(store, "lead")[-1]
    assert (second.places, second.critiques) == ((2, 2, 3, 4, 1), {0: MARKUP})
    assert second.candidates[4].trajectory[::9] == [(0.5, 1), (0.45, 0.9)]

    elements = page.locator("#ranking-page :is(button, svg):visible").all()
    boxes = [element.bounding_box() for element in elements]
    assert all(b["y"] + b["height"] <= 620 and b["x"] + b["width"] <= 1280 for b in boxes)
    assert page.evaluate("document.documentElement.scrollHeight") <= 620
    press_keys(page, "n Enter")
    expect_goal(page, "Scene 3")
    press_keys(page, "u")
    expect_goal(page, "Scene 2")
    press_keys(page, "n 1 2 3 4 5 Enter")
    expect_goal(page, "Scene 3")
    press_keys(page, "s 1")
    expect(page.locator("#empty")).to_contain_text("Nothing is left")
    undone, redone, skip = get_rankings(store, "lead")[2:]
    assert (undone.withdrawn, undone.none_acceptable, redone.none_acceptable) == (True, True, False)
    assert skip.skipped == "The goal is unclear"


def rank_by_mouse(page, store):
    for count in range(4):
        expect(page.locator("#progress")).to_contain_text(f"{count} done")
        goal = page.locator("#goal").text_content()
        if goal == "Scene 3":
            page.locator("#plans text:text-is('B')").hover()
            expect(page.locator("#cards .highlighted .badge")).to_have_text("B")
            page.locator("#plans text:text-is('B')").click()
        elif goal.startswith("Scene 2"):
            click_buttons(page, "Skip")
            page.get_by_text("The image is unusable").click()
            continue
        elif goal == "Scene 1":
            click_buttons(page, "None is acceptable", "Draw a path")
            box = page.locator("#frame").bounding_box()
            page.mouse.move(box["x"] + 0.2 * box["width"], box["y"] + 0.3 * box["height"])
            page.mouse.down()
            page.mouse.move(box["x"] + 0.5 * box["width"], box["y"] + 0.9 * box["height"], steps=9)
            page.mouse.up()
            click_buttons(page, "Finish the path")
        else:
            click_buttons(page, "D", "Tie next", "B", "A")
        page.locator("[data-action=submit]").dblclick()
    expect(page.locator("#empty")).to_contain_text("Nothing is left")
    by_ranks = {ranking.places: ranking for ranking in get_rankings(store, MARKUP)}
    assert by_ranks.keys() == {(2, 1, 3, 1), (2, 2, 2, 2, 1), (), (2, 1)}
    path = by_ranks[2, 2, 2, 2, 1].candidates[4].trajectory
    assert np.allclose(path[::9], [(0.5, 0.9), (0.2, 0.3)], atol=0.01)

    click_buttons(page, "Revisit")
    expect_ranks(page).to_have_text(["2nd", "1st"])
    click_buttons(page, "A", "Save")
    expect(page.locator("#empty")).to_be_visible()
    latest = get_rankings(store, MARKUP)[3:]
    assert [(r.places, r.withdrawn) for r in latest] == [((2, 1), True), ((1, 2), False)]


def invite_member(page, name):
    page.get_by_role("link", name="Admin").click()
    page.get_by_label("Name").fill(name)
    page.get_by_role("button", name="Invite").click()
    link = page.locator("label", has_text="Personal link").get_by_role("textbox")
    expect(link).not_to_be_empty()
    return link.input_value()


def test_two_annotators_complete_job_by_keyboard_and_mouse(job, open_page):
    data, store = job
    with AnnotatorProcess(data, store.display_name, "--overlap", 2) as server:
        admin = open_page(server.login_url)
        rank_by_keyboard(admin, store)
        annotator = open_page(invite_member(admin, MARKUP))
        rank_by_mouse(annotator, store)
        expect(annotator.get_by_role("link", name="Admin")).to_be_hidden()

        # The reversed ranking makes the first scene disputed for any shuffle.
        first = get_rankings(store, "lead")[0]
        update = {"places": tuple(5 - rank for rank in first.places), "ranker": "z", "id": "z"}
        store.add_rankings([first.model_copy(update=update)])
        admin.reload()
        expect(admin.locator(".overview")).to_contain_text("2 of 4 tasks finished")
        expect(admin.locator(".overview td", has_text="onerror")).to_have_text(MARKUP)
        expect(admin.locator(".disputes b", has_text="onerror")).to_have_text(MARKUP)


def test_failed_submission_stays_displayed_and_retry_is_idempotent(job, open_page):
    data, store = job
    with AnnotatorProcess(data, store.display_name) as server:
        page = open_page(server.login_url)
        expect_goal(page, "onerror")
        server.kill()
        press_keys(page, "a b c g Enter")
        expect(page.locator("#status")).to_contain_text("Not saved")
        expect_ranks(page).to_have_text(["1st", "2nd", "3rd", "4th"])
        server.start()

        def drop_response(route):
            route.fetch()
            route.abort()

        page.route("**/api/rankings/*", drop_response, times=1)
        with page.expect_event("requestfailed"):
            press_keys(page, "Enter")
        expect(page.locator("#status")).to_contain_text("Not saved")
        press_keys(page, "Enter")
        expect_goal(page, "Scene 1")
    assert [(r.places, r.gold) for r in store.iter_all_rankings()] == [((1, 2, 3, 4), True)]


@pytest.mark.parametrize("strips_prefix", [True, False])
def test_pages_work_behind_reverse_proxy_with_path_prefix(job, open_page, strips_prefix):
    data, store = job
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    transport = httpx.HTTPTransport()

    class Proxy(BaseHTTPRequestHandler):
        def forward_request(self):
            if not self.path.startswith("/lab/rank/"):
                return self.send_error(404)
            path = self.path.removeprefix("/lab/rank") if strips_prefix else self.path
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {k: v for k, v in self.headers.items() if k.lower() != "host"}
            url = f"http://127.0.0.1:{port}{path}"
            response = transport.handle_request(
                httpx.Request(self.command, url, headers=headers, content=body)
            )
            self.send_response(response.status_code)
            for name, value in response.headers.multi_items():
                if name != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.writelines(response.iter_raw())

        def log_message(self, *_):
            pass

        do_GET = do_POST = do_PUT = forward_request

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        public_url = f"http://127.0.0.1:{proxy.server_port}/lab/rank"
        with AnnotatorProcess(
            data, store.display_name, "--public-url", public_url, port=port
        ) as server:
            page = open_page(server.login_url)
            expect_goal(page, "onerror")
            press_keys(page, "a b c Enter")
            expect_goal(page, "Scene 1")
            assert invite_member(page, "two").startswith(f"{public_url}/join?key=")
        proxy.shutdown()
