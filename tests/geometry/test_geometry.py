import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial.distance import directed_hausdorff

from foresight_train.geometry.camera import Camera, Mount
from foresight_train.geometry.distances import compute_hausdorff_distance, compute_plan_error
from foresight_train.geometry.overlay import OverlayStyle, draw_plan
from foresight_train.geometry.paths import resample_polyline
from foresight_train.scenes.rig import list_rig_names, load_rig

plans = arrays(float, st.tuples(st.integers(1, 12), st.just(2)), elements=st.floats(0, 1))
INTRINSICS = {"width": 201, "height": 101, "fx": 100, "fy": 100, "cx": 100, "cy": 50}


def compute_scipy_hausdorff(first, second):
    return max(directed_hausdorff(first, second)[0], directed_hausdorff(second, first)[0])


@given(plans, plans)
def test_hausdorff_distance_matches_scipy(first, second):
    assert compute_hausdorff_distance(first, second) == pytest.approx(
        compute_scipy_hausdorff(first, second), abs=1e-12
    )


def test_batched_hausdorff_distance_matches_scipy():
    first, second = np.random.default_rng(0).random((2, 50, 10, 2))
    assert compute_hausdorff_distance(first, second) == pytest.approx(
        list(map(compute_scipy_hausdorff, first, second, strict=True))
    )


def test_missing_plan_error_is_image_diagonal():
    assert compute_plan_error(None, np.zeros((10, 2))) == math.sqrt(2)


def test_resampling_is_uniform_in_arc_length_and_preserves_endpoints():
    corner = np.array([[0, 0], [0, 0], [3, 0], [3, 1.0]])
    assert resample_polyline(corner, 5).tolist() == [[0, 0], [1, 0], [2, 0], [3, 0], [3, 1]]
    assert resample_polyline(corner, 2, max_length=2).tolist() == [[0, 0], [2, 0]]


def test_pinhole_projection_matches_closed_form():
    camera = Camera(**INTRINSICS, mount=Mount(height=1))
    image, in_view = camera.project_points(np.array([[4, 1, 0], [-4, 0, 0], [1, 0, 0.0]]))
    assert image[0] == pytest.approx([75 / 200, 75 / 100])
    assert in_view.tolist() == [True, False, False]


def test_positive_pitch_points_optical_axis_at_ground():
    camera = Camera(**INTRINSICS, mount=Mount(height=1, pitch=45))
    assert camera.project_points(np.array([[1, 0, 0.0]]))[0][0] == pytest.approx([0.5, 0.5])


def test_fisheye_projection_is_equidistant():
    camera = Camera(**INTRINSICS, lens="fisheye", mount=Mount(height=1))
    image, _ = camera.project_points(np.array([[1, -1, 1.0]]))
    assert image[0, 0] * 200 == pytest.approx(100 + 100 * math.pi / 4)


def test_off_axis_points_distorted_into_image_are_out_of_view():
    camera = load_rig("recon").camera
    off_axis_points = np.column_stack([np.ones(200), np.linspace(2, 5, 200), np.full(200, 0.5)])
    image, in_view = camera.project_points(off_axis_points)
    assert ((image >= 0) & (image <= 1)).all(1).any()
    assert not in_view.any()


@pytest.mark.parametrize("rig", [name for name in list_rig_names() if load_rig(name).camera])
def test_back_projection_inverts_projection(rig):
    camera = load_rig(rig).camera
    ground = np.array([[4, 0.5, 0], [6, -1, 0.0]])
    assert camera.back_project_points(camera.project_points(ground)[0]) == pytest.approx(
        ground, abs=1e-3
    )


def test_plan_covers_first_visible_path_segment():
    camera = Camera(**INTRINSICS, mount=Mount(height=1))
    plan = camera.project_path_to_plan(np.array([[0, 0, 0], [4, 0, 0], [4, 6, 0], [9, 0, 0.0]]))
    assert plan[0] == pytest.approx([0.5, 1], abs=0.01)
    assert plan[-1] == pytest.approx([0, 0.75], abs=0.01)
    assert camera.project_path_to_plan(np.array([[0, 0, 0], [1, 0, 0.0]])) is None


def test_draw_plan_draws_at_plan_coordinates_without_mutating_input():
    frame = np.zeros((51, 101, 3), np.uint8)
    overlay = draw_plan(frame, np.array([[0.2, 1], [0.2, 0.5]]), OverlayStyle())
    assert overlay[40, 20].tolist() == [255, 255, 51]
    assert not overlay[:, 30:].any()
    assert not frame.any()
