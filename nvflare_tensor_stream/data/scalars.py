"""Reads TensorBoard scalars into pandas DataFrames."""

from __future__ import annotations

import os
from array import array
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .validation import ValidationError, local_path

if TYPE_CHECKING:
    import pandas as pd

# An error lists the tags among this many points of each file, so that a typo is not paid for by decoding a whole log.
_POINTS_SEARCHED_FOR_TAGS = 200_000
_TAGS_LISTED = 50


def parse_tensorboard_as_dict(path: str | os.PathLike[str], scalars: Iterable[str]) -> dict[str, pd.DataFrame]:
    """Returns a DataFrame for each tag, with all its points in an event file, or in all the files under a folder.

    The columns are `wall_time`, `step`, `value` and `run`: the file's folder relative to `path`, which under NVFlare's
    `tb_events` is the site's name. Memory grows with the points returned, not with the log.
    """
    import numpy as np
    import pandas as pd

    from .event_log import read_scalars, withdrawn_from

    columns: dict[str, list[array[Any]]] = {tag: [array(code) for code in "dqdi"] for tag in _tags(scalars)}
    files = _event_files(local_path(path))
    runs = list(dict.fromkeys(files.values()))
    for file, run in files.items() if columns else ():
        run_code = runs.index(run)
        if (first := withdrawn_from(file)) is not None:
            for tag, old in columns.items():
                kept = (np.asarray(old[3]) != run_code) | (np.asarray(old[1]) < first)
                columns[tag] = [array(column.typecode, np.asarray(column)[kept].tobytes()) for column in old]
        for tag, wall_time, step, value in read_scalars(file, columns):
            wall_times, steps, values, run_codes = columns[tag]
            wall_times.append(wall_time)
            steps.append(step)
            values.append(value)
            run_codes.append(run_code)
    if missing := [tag for tag, (wall_times, *_) in columns.items() if not wall_times]:
        raise ValidationError(f"{path} has no scalar {', '.join(map(repr, missing))}; {_tags_present(files)}")
    return {
        tag: pd.DataFrame(
            {
                "wall_time": np.asarray(wall_times),
                "step": np.asarray(steps),
                "value": np.asarray(values),
                "run": pd.Categorical.from_codes(np.asarray(run_codes), runs).remove_unused_categories(),
            },
            copy=False,
        )
        for tag, (wall_times, steps, values, run_codes) in columns.items()
    }


def parse_tensorboard_as_list(path: str | os.PathLike[str], scalars: Iterable[str]) -> list[pd.DataFrame]:
    """Returns the frames of `parse_tensorboard_as_dict`, in the order of `scalars`."""
    tags = _tags(scalars)
    frames = parse_tensorboard_as_dict(path, tags)
    return [frames[tag] for tag in tags]


def _tags(scalars: Iterable[str]) -> list[str]:
    tags = list(scalars) if isinstance(scalars, Iterable) and not isinstance(scalars, str) else [scalars]
    if not all(isinstance(tag, str) for tag in tags):
        raise ValidationError(f"scalars must be a tag or an iterable of tags, not {scalars!r}")
    return [str(tag) for tag in tags]


def _event_files(path: Path) -> dict[Path, str]:
    """Returns the event files at or under `path`, each mapped to the name of its run."""
    from .event_log import find_event_files, is_event_file

    if not path.exists():
        raise ValidationError(f"{path} does not exist")
    if not path.is_dir():
        if not is_event_file(path):
            raise ValidationError(f"{path} is not a TensorBoard event file")
        return {path: "."}
    if files := find_event_files(path):
        return {file: file.parent.relative_to(path).as_posix() for file in files}
    raise ValidationError(f"{path} has no TensorBoard event files (events.out.tfevents.*) in it or below it")


def _tags_present(files: Iterable[Path]) -> str:
    from .event_log import read_scalars

    found: set[str] = set()
    complete = True
    for file in files:
        points = read_scalars(file)
        found.update(tag for tag, *_ in islice(points, _POINTS_SEARCHED_FOR_TAGS))
        complete &= next(points, None) is None
    if not found:
        return "it has no scalars so far"
    verb = "are" if complete and len(found) <= _TAGS_LISTED else "include"
    return f"its scalars {verb} {', '.join(map(repr, sorted(found)[:_TAGS_LISTED]))}"
