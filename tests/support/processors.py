"""Copies of the small checkpoints, with other configs for their processors."""

import json
import shutil


def with_processors(source, folder, image=None, video=None):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    nested = folder / "processor_config.json"
    saved = json.loads(nested.read_text()) if nested.exists() else {}
    file = folder / "preprocessor_config.json"
    images = saved.pop("image_processor", None) or json.loads(file.read_text())
    file.write_text(json.dumps(images | (image or {})))
    nested.write_text(json.dumps(saved))
    if video:
        (folder / "video_preprocessor_config.json").write_text(json.dumps(images | video))
    return folder


def as_smolvlm2(smolvlm, folder, fps=1, max_frames=64):
    """Copies a model as SmolVLM2 is published: with one processor config, and no video marker."""
    sampling = {"fps": fps, "max_frames": max_frames, "video_size": {"longest_edge": 64}}
    return with_processors(smolvlm, folder, {"video_sampling": sampling})
