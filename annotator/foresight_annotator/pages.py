"""The Gradio ranking page and admin page."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, get_args

import gradio as gr
import jinja2
from fastapi import FastAPI

from foresight_annotator.address import ServerAddress
from foresight_annotator.job import AnnotationJob
from foresight_train.preferences import summary_text
from foresight_train.preferences.member_store import Member, MemberRole
from foresight_train.preferences.records import DRAWN_SOURCE, Ranking
from foresight_train.preferences.rows import IS_HUMAN_LABELED, NOT_SKIPPED, NOT_WITHDRAWN
from foresight_train.preferences.summary import CANDIDATE_LABELS, summarize_rankings
from foresight_train.preferences.tables import RANKINGS
from foresight_train.utils.config import validate_record
from foresight_train.utils.errors import InputError

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined
)


def _build_ranking_page() -> gr.Blocks:
    """Input is handled in the browser by ui/rank.js, which submits only complete rankings."""
    with gr.Blocks(title="Rank plans", analytics_enabled=False) as page:
        gr.HTML(
            html_template=_TEMPLATES.get_template("rank.html").render(),
            js_on_load="import(new URL('ui/rank.js', location.href)).then(app => app.startApp());",
            apply_default_css=False,
        )
    return page


def _describe_dispute(rankings: Sequence[Ranking]) -> dict[str, Any]:
    """Return one task's labeled plans and each annotator's order, formatted as `B > A = C`."""
    candidates = (c for c in rankings[0].candidates if c.source != DRAWN_SOURCE)
    plans = list(zip(CANDIDATE_LABELS, candidates, strict=False))
    labels = {candidate.id: label for label, candidate in plans}

    def format_order(ranking: Ranking) -> str:
        names = (labels.get(candidate.id, candidate.source) for candidate in ranking.candidates)
        groups = groupby(sorted(zip(ranking.places, names, strict=True)), key=lambda pair: pair[0])
        return " > ".join(" = ".join(name for _, name in tied) for _, tied in groups)

    return {"plans": plans, "orders": [(r.ranker, format_order(r)) for r in rankings]}


def _iter_disputes(job: AnnotationJob, disputed: dict[str, float]) -> Iterator[dict[str, Any]]:
    conditions = RANKINGS.c.scene_id.in_(disputed), NOT_SKIPPED, NOT_WITHDRAWN, IS_HUMAN_LABELED
    by_task = defaultdict(list)
    for ranking in job.store.iter_all_rankings(*conditions):
        by_task[disputed[ranking.scene_id], ranking.scene_id, ranking.task_id].append(ranking)
    for (agreement, scene_id, _), rankings in sorted(by_task.items()):
        if scene := job.scenes.get(scene_id):
            yield {"scene": scene, "agreement": agreement} | _describe_dispute(rankings)


def _build_admin_page(job: AnnotationJob, address: ServerAddress) -> gr.Blocks:
    def render_overview() -> str:
        summary = summarize_rankings(job.store, job.queue.config)
        disputes = list(_iter_disputes(job, summary.disputed))
        template = _TEMPLATES.get_template("overview.html")
        return template.render(summary=summary, summary_text=summary_text, disputes=disputes)

    def format_members() -> str:
        return "\n".join(f"{member.name} ({member.role})" for member in job.members.list_members())

    def invite_member(name: str, role: str) -> tuple[str, str]:
        values = {"name": (name or "").strip(), "role": role}
        try:
            member = validate_record(Member, values, "Not invited")
        except InputError as error:
            return str(error), format_members()
        return address.build_login_url(job.members.invite_member(member)), format_members()

    def revoke_member(name: str) -> tuple[str, str]:
        try:
            job.members.revoke_member((name or "").strip())
        except InputError as error:
            return str(error), format_members()
        return "Revoked. Their rankings are kept.", format_members()

    with gr.Blocks(title="Ranking job", analytics_enabled=False) as page:
        gr.HTML(_TEMPLATES.get_template("admin.html").render())
        with gr.Row():
            with gr.Column():
                name = gr.Textbox(label="Name", max_lines=1)
                role = gr.Radio(get_args(MemberRole), value="annotator", label="Role")
                with gr.Row():
                    invite_button = gr.Button("Invite", variant="primary")
                    revoke_button = gr.Button("Revoke")
            with gr.Column():
                link = gr.Textbox(label="Personal link", interactive=False, buttons=["copy"])
                members = gr.Textbox(label="Team", interactive=False, lines=3, max_lines=8)
        overview = gr.HTML()
        invite_button.click(invite_member, [name, role], [link, members], queue=False)
        revoke_button.click(revoke_member, name, [link, members], queue=False)
        page.load(format_members, None, members, queue=False)
        page.load(render_overview, None, overview, queue=False)
    return page


def mount_pages(app: FastAPI, job: AnnotationJob, address: ServerAddress) -> None:
    """Mount the admin page at /admin and the ranking page at the root of `app`."""
    # Use system fonts, because Gradio's default fonts are loaded from Google.
    theme = gr.themes.Base(font=["system-ui", "sans-serif"], font_mono=["monospace"])
    pages = ("/admin", _build_admin_page(job, address), "../"), ("/", _build_ranking_page(), "")
    for path, page, root in pages:
        gr.mount_gradio_app(
            app,
            page,
            path,
            theme=theme,
            head=f'<link rel="stylesheet" href="{root}ui/style.css">',
            footer_links=[],
            run_history=False,
            ssr_mode=False,
            enable_monitoring=False,
            mcp_server=False,
        )
