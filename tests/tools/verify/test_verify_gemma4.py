"""`verify` passes Gemma 4's three shapes, and names the faults that its ports are known for."""

import pytest

import faults
from gemma4_models import SHAPES, write_gemma4

pytestmark = pytest.mark.slow


def failures(report):
    return [f"{name}: {report['checks'][name]['note']}" for name in report["failed"]]


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_passes(verify, probe_here, tmp_path, shape):
    report = verify(write_gemma4(tmp_path, shape))
    assert failures(report) == []
    assert {"window mask", "global rotary angles", "decoder layer 3 MLP"} < report["checks"].keys()
    assert ("decoder layer 4 per-layer input" in report["checks"]) == (shape == "e")


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_passes_on_two_ranks_from_its_configs_alone(verify, tmp_path, shape):
    for file in write_gemma4(tmp_path, shape).iterdir():
        if file.name not in ("config.json", "processor_config.json"):
            file.unlink()
    sizes = "-tp", 2, "--vision-tensor-parallel-size", 2
    report = verify(tmp_path, "--random-weights", "--dtype", "float32", *sizes)
    assert failures(report) == []
    assert report["setup"]["degree"] == 2


def test_causal_images_are_named(verify, probe_here, tmp_path, monkeypatch):
    faults.plant("causal_images", monkeypatch)
    report = verify(write_gemma4(tmp_path))
    assert report["first_divergence"] == "window mask"
    assert {"decoder layer 0 attention", "top 5"} < {*report["failed"]}


def test_a_window_of_the_published_size_that_is_off_by_one_is_named(
    verify, probe_here, tmp_path, monkeypatch
):
    faults.plant("window_off_by_one", monkeypatch)
    report = verify(write_gemma4(tmp_path, text={"sliding_window": 1024}, text_only=True))
    assert report["first_divergence"] == "window mask"
    assert report["checks"]["window mask"]["note"].startswith("from row 1024,")


def test_the_wrong_rotary_pairs_are_named(verify, probe_here, tmp_path, monkeypatch):
    faults.plant("rotary_pairs_within_the_turned_part", monkeypatch)
    report = verify(write_gemma4(tmp_path, text_only=True))
    assert report["first_divergence"] == "global rotary angles"
    assert {"decoder layer 1 attention", "top 5"} < {*report["failed"]}
    assert "decoder layer 0 attention" not in report["failed"]
