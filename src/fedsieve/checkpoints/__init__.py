"""Reading state dicts from files that clients wrote. Nothing in them runs, and their size is bounded first."""

from fedsieve.checkpoints.files import CheckpointFiles, read
from fedsieve.checkpoints.formats import SUFFIXES, check_writable, read_npy, write
from fedsieve.checkpoints.limits import Limits

__all__ = ["SUFFIXES", "CheckpointFiles", "Limits", "check_writable", "read", "read_npy", "write"]
