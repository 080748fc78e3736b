"""The REST API, which the ranking page also uses."""

import io
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import StreamingResponse
from PIL import Image

from foresight_annotator.address import ServerAddress
from foresight_annotator.job import AnnotationJob
from foresight_annotator.schemas import HistoryResponse, RankingSubmission, TaskResponse, TaskView
from foresight_train.preferences.jsonl_io import to_json_lines
from foresight_train.preferences.member_store import Member
from foresight_train.preferences.queue import Assignment
from foresight_train.preferences.records import BoundedName, RankingId
from foresight_train.preferences.rows import iter_batches
from foresight_train.preferences.summary import Summary, summarize_rankings


async def _get_member(request: Request) -> Member:
    return request.state.member


CurrentMember = Annotated[Member, Depends(_get_member)]


def create_ranking_router(job: AnnotationJob) -> APIRouter:
    """Return the routes that every member may call."""
    router = APIRouter(prefix="/api")

    def to_response(assignment: Assignment) -> TaskResponse:
        task, completed_count = assignment.task, assignment.completed_count
        view = task and TaskView.from_task(task, job.get_scene(task.scene_id))
        return TaskResponse(task=view, done=completed_count, left=assignment.remaining_count)

    @router.get("/me")
    async def get_current_member(member: CurrentMember) -> Member:
        """Return your name and role."""
        return member

    @router.post("/next")
    def lease_next_task(member: CurrentMember) -> TaskResponse:
        """Lease a task. The same task is returned until it is ranked or its lease expires."""
        return to_response(job.queue.lease_next_task(member.name))

    @router.put("/rankings/{id}")
    def submit_ranking(
        id: RankingId, body: RankingSubmission, member: CurrentMember
    ) -> TaskResponse:
        """Store a ranking durably and return the next task. Idempotent for the same `id`."""
        if body.gold and member.role != "admin":
            raise HTTPException(403, "Setting 'gold' requires the admin role.")
        if not (task := job.queue.get_task(member.name, body.task)):
            raise HTTPException(404, f"There is no such task: {body.task}.")
        return to_response(job.queue.submit_ranking(body.to_ranking(id, member.name, task)))

    @router.delete("/rankings/{id}")
    def withdraw_ranking(id: RankingId, member: CurrentMember) -> TaskResponse:
        """Withdraw one of your rankings and lease its task again."""
        if not (assignment := job.queue.undo_ranking(member.name, id)):
            raise HTTPException(404, f"You have no ranking with the id {id}.")
        return to_response(assignment)

    @router.get("/history")
    def get_previous_ranking(
        member: CurrentMember, back: Annotated[int, Query(ge=0, lt=2**31)] = 0
    ) -> HistoryResponse:
        """Return your ranking at offset `back` (0 is the newest), excluding withdrawn ones."""
        ranking = job.queue.get_previous_ranking(member.name, back)
        if not (ranking and (task := job.queue.get_task(member.name, ranking.task_id))):
            raise HTTPException(404, "You have no earlier ranking.")
        view = TaskView.from_task(task, job.get_scene(task.scene_id))
        submission = RankingSubmission.from_ranking(ranking, task)
        return HistoryResponse(id=ranking.id, task=view, answer=submission)

    @router.get("/frames/{id}", response_class=Response)
    def get_frame(id: str) -> Response:
        """Return a dataset image in its original encoding."""
        if id not in job.frames:
            raise HTTPException(404, "The dataset has no frame with this id.")
        encoded = job.frames[id].read_bytes()
        media_type = Image.open(io.BytesIO(encoded)).get_format_mimetype()
        return Response(encoded, 200, {"Cache-Control": "private, max-age=86400"}, media_type)

    return router


def create_admin_router(job: AnnotationJob, address: ServerAddress) -> APIRouter:
    """Return the routes that `AuthMiddleware` restricts to admins."""
    router = APIRouter(prefix="/api/admin")

    @router.get("/stats")
    def get_stats() -> Summary:
        """Return progress and agreement statistics."""
        return summarize_rankings(job.store, job.queue.config)

    @router.get("/members")
    def list_members() -> list[Member]:
        """Return all members, sorted by name."""
        return job.members.list_members()

    @router.post("/members")
    def invite_member(member: Member) -> dict[str, str]:
        """Return a new personal `key` and `link`. The member's previous keys are invalidated."""
        key = job.members.invite_member(member)
        return {"key": key, "link": address.build_login_url(key)}

    @router.delete("/members/{name:path}", status_code=204)
    def revoke_member(name: BoundedName) -> None:
        """Delete a member and their keys. Their rankings are retained."""
        job.members.revoke_member(name)

    @router.get("/rankings.jsonl", response_class=StreamingResponse)
    def export_rankings() -> StreamingResponse:
        """Stream all rankings as JSON Lines, including skipped and withdrawn ones."""
        blocks = map("".join, iter_batches(to_json_lines(job.store.iter_all_rankings())))
        return StreamingResponse(blocks, media_type="application/jsonl")

    return router
