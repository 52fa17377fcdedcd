"""Assignment of episodes to tasks, by their labels or by a task table."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from t2da.data import limits
from t2da.data.diagnostics import Diagnostics
from t2da.data.episode_parser import ParsedFile
from t2da.data.runs import compute_run_positions, mark_run_ends
from t2da.data.segments import Segments
from t2da.data.strings import SPLIT_NAMES, normalize_id
from t2da.data.task_table import DataEntry
from t2da.data.tasks import Split, Task
from t2da.errors import UserError


def build_tasks(files: Sequence[ParsedFile], diagnostics: Diagnostics) -> tuple[list[Task], np.ndarray]:
    """The tasks that the labels describe, and (E,) each episode's task, or -1 without an instruction."""
    instructions: dict[tuple[Split, str, str, str], dict[str, None]] = defaultdict(dict)
    keys = []
    for file in files:
        task_ids = defaultdict(set)
        for label in file.labels:
            task_ids[label.instruction].add(label.task_id)
        for label in file.labels:
            task_id = label.task_id if len(task_ids[label.instruction]) > 1 else ""
            identity = (label.task, "", "") if label.task else ("", label.instruction, task_id)
            keys.append((SPLIT_NAMES[label.split or "train"], *identity))
        for index in file.episode_order:
            if instruction := file.labels[index].instruction:
                instructions[keys[index - len(file.labels)]][instruction] = None
        limits.check_task_count(len(instructions))
    indices = {key: index for index, key in enumerate(instructions)}
    task_indices = np.array([indices.get(key, -1) for key in keys])
    stops = np.cumsum([len(file.labels) for file in files])
    for file, file_indices in zip(files, np.split(task_indices, stops[:-1]), strict=True):
        with diagnostics.collect_errors(file.file):
            if (file_indices < 0).all():
                raise UserError(
                    "There is no instruction. Add one, name its column with --set data.instruction=NAME, or "
                    "list the file in a task table."
                )
            if step_count := file.segments.lengths[file_indices < 0].sum():
                diagnostics.add_warning(
                    f"{step_count} steps are left out, because their instruction is missing."
                )
    # A name that occurs in several splits is one task in each.
    splits = defaultdict(list)
    for split, name, _, _ in instructions:
        splits[name].append(split)
    tasks = [
        Task(
            f"{name}_{split}" if name and split != "train" and splits[name][1:] else name, split, tuple(texts)
        )
        for (split, name, _, _), texts in instructions.items()
    ]
    return tasks, task_indices


def match_episodes(files: list[ParsedFile], tasks: dict[str, Task], diagnostics: Diagnostics) -> list[str]:
    """For each episode, the name of its task among the `tasks` that list these files, or ""."""
    labels = [label for file in files for label in file.labels]
    names_by_instruction = defaultdict(list)
    for task in tasks.values():
        for instruction in task.captions:
            names_by_instruction[instruction].append(task.name)
    if len(tasks) == 1 and len({label.task for label in labels}) == 1:
        logged = {label.instruction for label in labels} - {""}
        if len(logged) > 1 and not labels[0].task and not logged <= names_by_instruction.keys():
            raise UserError(
                f"The data has {len(logged)} instructions, but the table gives it to the one task "
                f"{next(iter(tasks))!r}. List {min(logged - names_by_instruction.keys())!r} and the others "
                "in the table, or ignore the logged ones with --set data.instruction="
            )
        return list(tasks) * len(labels)
    names_by_id = {normalize_id(name): name for name in tasks}
    names = []
    for label in labels:
        if label.task:
            names.append(label.task if label.task in tasks else names_by_id.get(normalize_id(label.task), ""))
        elif len(matches := names_by_instruction.get(label.instruction, [""])) > 1:
            raise UserError(
                f"Tasks {matches[0]!r} and {matches[1]!r} share an instruction. Add a task column."
            )
        else:
            names.append(matches[0])
    if missing := tasks.keys() - set(names):
        raise UserError(
            f"No episode has the name or instruction of task {min(missing)!r}. Shared data needs a task or "
            "instruction column that agrees with the table, or the table needs start and end columns."
        )
    if count := names.count(""):
        diagnostics.add_warning(f"{count} episodes belong to no task that lists this data, and are left out.")
    return names


def enforce_splits(
    files: list[ParsedFile], names: list[str], tasks: dict[str, Task], diagnostics: Diagnostics
) -> list[str]:
    """`names`, without the held-out episodes of training tasks. A split column must agree with the table."""
    result = list(names)
    episodes = ((file, label) for file in files for label in file.labels)
    for index, ((file, label), name) in enumerate(zip(episodes, names, strict=True)):
        if not name or file.stored_metadata or label.split in ("", tasks[name].split):
            continue
        if file.has_split_column:
            raise UserError(
                f"It has {label.split} episodes, but the table puts task {name!r} in {tasks[name].split}."
            )
        result[index] = "" if tasks[name].split == "train" else name
    if count := result.count("") - names.count(""):
        diagnostics.add_warning(f"{count} held-out episodes of training tasks are left out.")
    return result


def select_ranges(
    file: ParsedFile, entries: list[DataEntry], observations: np.ndarray
) -> tuple[ParsedFile, list[str]]:
    """The annotated ranges of a file as its episodes, and each one's task name. Ranges may overlap."""
    segments, rows = file.segments, file.segments.steps - file.first_row
    ids = np.repeat([normalize_id(label.episode) for label in file.labels], segments.lengths)
    unit = entries[0].unit
    if unit == "time" and unit not in file.clocks:
        raise UserError("The task table has start_time, but this data has no time column.")
    values = file.clocks[unit][rows] if unit in file.clocks else rows
    if unit not in file.clocks and any(entry.episode for entry in entries):
        values = compute_run_positions(mark_run_ends(ids))
    order = np.argsort(values, kind="stable")
    sorted_values = values[order].astype(np.float64)
    parts, labels, names = [], [], []
    for entry in dict.fromkeys(replace(entry, row=0) for entry in entries):
        assert entry.range
        if unit not in file.clocks and entry.range[1] > sorted_values[-1] + 2:
            raise UserError(
                f"The range of task {entry.task!r} ends at {entry.range[1]:g}, after the last row."
            )
        positions = np.sort(order[slice(*np.searchsorted(sorted_values, entry.range))])
        positions = positions[ids[positions] == normalize_id(entry.episode)] if entry.episode else positions
        if not len(positions):
            raise UserError(f"Task {entry.task!r} has no step from {entry.range[0]:g} to {entry.range[1]:g}.")
        part, parents = segments.select_steps(positions, observations)
        parts.append(part)
        labels += [file.labels[parent] for parent in parents]
        names += [entry.task] * len(parents)
    return replace(file, labels=labels, segments=Segments.concatenate_segments(parts)), names
