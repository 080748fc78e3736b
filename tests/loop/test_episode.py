"""The episode state machine, its prompts, and the parsing of completions."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pydantic import ValidationError

from foresight_train.loop import parsing
from foresight_train.loop.episode import Episode
from foresight_train.loop.format import EpisodeFormat, Prompts

FIRST_PLAN, SECOND_PLAN = '{"trajectory":[[0.5,1],[0.5,0.5]]}', '{"trajectory":[[0.5,1],[0.1,0.5]]}'
ACCEPT, REJECT = '{"verdict":1,"reason":"good"}', '{"verdict":"0","reason":"left"}'


@pytest.mark.parametrize(
    ("completions", "refinements", "roles", "end_x"),
    [
        ([FIRST_PLAN, ACCEPT], 1, "plan critique", 0.5),
        ([FIRST_PLAN, REJECT], 0, "plan critique", 0.5),
        ([FIRST_PLAN, REJECT, SECOND_PLAN, REJECT], 1, "plan critique refine critique", 0.1),
        ([FIRST_PLAN, "what?", SECOND_PLAN, ACCEPT], 2, "plan critique refine critique", 0.1),
        (["no"], 1, "plan", None),
        ([FIRST_PLAN, REJECT, "no"], 2, "plan critique refine", None),
    ],
)
def test_episode_ends_on_accept_invalid_plan_or_refinement_limit(
    world_dataset, completions, refinements, roles, end_x
):
    episode = Episode.from_scene(world_dataset.scenes[0], EpisodeFormat(), refinements)
    for completion in completions:
        episode = episode.with_completion(completion)
    assert [turn.role for turn in episode.turns] == roles.split()
    assert episode.next_role is None
    final_plan = episode.get_plan_after_round(refinements)
    assert (None if final_plan is None else final_plan[-1, 0]) == end_x


def test_messages_use_custom_prompts_and_critique_image_has_plan_overlay(world_dataset):
    scene = world_dataset.scenes[2]
    prompts = Prompts(system="", plan="To $goal for $$1", critique="See $plan", refine="Again")
    episode = Episode.from_scene(scene, EpisodeFormat(prompts=prompts, frames=3))
    (plan_message,) = episode.build_next_messages()
    assert plan_message.text == f"To {scene.goal} for $1"
    assert [image.frame for image in plan_message.images] == list(scene.history[1:])
    (critique_message,) = episode.with_completion(FIRST_PLAN).build_next_messages()
    assert critique_message.text.startswith("See [[0.50,1.00],[0.50,0.94]")
    assert critique_message.images[0].render_pixels()[200, 192].tolist() == [255, 255, 51]
    (refine_message,) = (
        episode.with_completion(FIRST_PLAN).with_completion(REJECT).build_next_messages()
    )
    assert (refine_message.text, refine_message.images) == ("Again", ())


@pytest.mark.parametrize("prompt", ["no goal here", "$goal $plan", "$goal costs 5$"])
def test_invalid_prompt_template_is_rejected(prompt):
    with pytest.raises(ValidationError):
        Prompts(plan=prompt)


@given(arrays(float, (10, 2), elements=st.floats(0, 1)), st.integers(1, 4))
def test_formatted_plan_matches_regex_and_round_trips(plan, decimals):
    text = parsing.format_plan(plan, decimals)
    assert re.fullmatch(parsing.build_plan_regex(decimals), text)
    assert parsing.parse_plan(text) == pytest.approx(plan, abs=0.501 * 10**-decimals)


@given(st.from_regex(parsing.build_critique_regex(30), fullmatch=True))
def test_every_match_of_critique_regex_round_trips(text):
    assert parsing.format_critique(parsing.parse_critique(text)) == text


@pytest.mark.parametrize(
    "text", ["[[0,1],[0.9,1]]", '{"points":[[0,1],[0.9,1]]}', "```json\n[[0,1],[0.9,1]]\n```"]
)
def test_parse_plan_accepts_alternative_formats(text):
    assert parsing.parse_plan(text)[:, 0] == pytest.approx(np.arange(10) / 10)


@pytest.mark.parametrize(
    "text", ["", "[]", "[[0,1.2]]", "[[0,NaN]]", "[[0,1,0]]", '{"a":1}', "[[0,1],", "[" * 10**5]
)
def test_parse_plan_returns_none_for_invalid_text(text):
    assert parsing.parse_plan(text) is None


@pytest.mark.parametrize(
    "text", ['{"verdict":2,"reason":"x"}', '{"verdict":1}', '{"verdict":0,"reason":""}', "[1]"]
)
def test_parse_critique_returns_none_for_invalid_text(text):
    assert parsing.parse_critique(text) is None
