from enum import Enum
from pathlib import Path

import torch

ProfileMode = Enum("ProfileMode", ["DEVICE", "RUNTIME", "CPU_UTIL", "HOST_MEMORY"])


class NeuronConfig(torch.profiler._ExperimentalConfig):
    def __init__(self, *, modes, profile_output_dir):
        super().__init__()
        assert modes
        assert all(isinstance(mode, ProfileMode) for mode in modes)
        self._folder = profile_output_dir

    def get_session_dir(self):
        Path(self._folder).mkdir(parents=True, exist_ok=True)
        return self._folder
