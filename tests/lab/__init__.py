"""The lab: an emulated machine with real KVM and ublk, for hosts that have neither. See docs/lab.md."""

from .channel import Command, LabError, Result
from .machine import OUTSIDE, SCRATCH, Lab
from .prepare import KERNELS, cache_dir, missing, prepare

__all__ = ["KERNELS", "OUTSIDE", "SCRATCH", "Command", "Lab", "LabError", "Result", "cache_dir", "missing", "prepare"]
