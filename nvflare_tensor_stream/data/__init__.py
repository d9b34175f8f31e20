"""Helpers for training scripts: loaders, splits, tensor files, JSON and TensorBoard logs. None needs NVFlare.

The helpers are independent of each other. Start at `validation.py`, which has the error and checks that they share.
"""

from .json_io import load_from_json, print_json, save_to_json
from .loader import InfiniteDataLoader
from .scalars import parse_tensorboard_as_dict, parse_tensorboard_as_list
from .splits import train_validation_split, train_validation_test_split
from .tensor_files import load_tensor_from_file
from .validation import ValidationError

__all__ = [
    "InfiniteDataLoader",
    "ValidationError",
    "load_from_json",
    "load_tensor_from_file",
    "parse_tensorboard_as_dict",
    "parse_tensorboard_as_list",
    "print_json",
    "save_to_json",
    "train_validation_split",
    "train_validation_test_split",
]
