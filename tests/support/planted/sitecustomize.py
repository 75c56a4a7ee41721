"""With this folder on its path, a process starts with the fault that PLANTED_FAULT names."""

import os

import faults

getattr(faults, os.environ["PLANTED_FAULT"])(setattr)
