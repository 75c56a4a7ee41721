"""Time positions and pixel limits, where transformers is no reference."""

from dataclasses import replace

import pytest

from chats import picture
from videos import encoded, numbered
from vlm_server.encoders.qwen2_5_vl_geometry import Qwen25VLGeometry
from vlm_server.encoders.qwen3_vl_geometry import Qwen3VLGeometry
from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.messages import Attachment
from vlm_server.prompt.videos import video_item


def time_positions(source, **options):
    geometry = replace(Qwen25VLGeometry.parse({}, {}, 14, 2), tokens_per_second=2)
    geometry = geometry.with_server_options({}, 16_384).with_request_options(options)
    attachment = Attachment(kind="video", source=source, param="video")
    item = video_item(attachment, geometry, 16_000, RequestBudget.unlimited(), None)
    return list(item.layout.time_positions)


@pytest.mark.parametrize(
    ("options", "right"),
    [
        ({"fps": 1}, [0, 4, 8, 12]),
        ({"sample_fps": 1, "raw_fps": 30}, [0, 4, 8, 12]),
        ({"fps": 1, "frames_indices": list(range(600, 608))}, [0, 4, 8, 12]),
        ({"fps": 30, "frames_indices": list(range(0, 240, 30))}, [0, 4, 8, 12]),
        ({"fps": 1, "frames_indices": [0, 1, 2, 3, 100, 101, 102, 103]}, [0, 4, 200, 204]),
        ({"fps": 30, "frames_indices": list(range(8)), "total_num_frames": 240}, [0, 4, 8, 12]),
        ({"fps": 1, "video_start": 2, "video_end": 6}, [0, 4, 8]),
    ],
    ids=str,
)
def test_listed_frames_are_placed_at_their_times(options, right):
    assert time_positions(tuple(picture(56, 56, n) for n in range(8)), **options) == right


def test_a_recording_with_a_long_pause_keeps_its_times():
    times = [n / 10 for n in range(18)] + [59.8, 59.9]
    assert time_positions(encoded(numbered(20), times=times)) == [0, 0, 0, 1, 1, 2, 2, 2, 3, 119]


@pytest.mark.parametrize(
    ("geometry", "patch_size", "size", "patches"),
    [
        (Qwen25VLGeometry, 14, {"shortest_edge": 3136, "longest_edge": 6_000_000}, 30_612),
        (Qwen25VLGeometry, 14, {"min_pixels": 3136, "max_pixels": 6_000_000}, 30_612),
        (Qwen25VLGeometry, 14, {"shortest_edge": 3136, "longest_edge": 12_845_056}, 0),
        (Qwen3VLGeometry, 16, {"shortest_edge": 4096, "longest_edge": 6_000_000}, 23_436),
        (Qwen3VLGeometry, 16, {"shortest_edge": 4096, "longest_edge": 16_777_216}, 0),
    ],
)
def test_a_fine_tunes_size_raises_the_largest_bucket(geometry, patch_size, size, patches):
    assert geometry.parse({"size": size}, {}, patch_size, 2).requested_patches({}) == patches
