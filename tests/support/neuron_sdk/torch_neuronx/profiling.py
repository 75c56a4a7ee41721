from enum import Enum

import torch

ProfileMode = Enum("ProfileMode", ["DEVICE", "RUNTIME", "CPU_UTIL", "HOST_MEMORY"])


class NeuronConfig(torch.profiler._ExperimentalConfig):
    def __init__(self, *, modes, profile_output_dir):
        super().__init__()
        assert modes
        assert all(isinstance(mode, ProfileMode) for mode in modes)
        assert isinstance(profile_output_dir, str)
