"""The Minari datasets that `write_dataset` writes. Their fixed layout is read many episodes at a time."""

import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np

from t2da.data import limits
from t2da.data.columns import FEATURE_ROLES
from t2da.data.formats.image_arrays import ImageView, load_view_frames
from t2da.data.frame_loader import FrameLoader
from t2da.data.frames import Frames
from t2da.data.options import ReadOptions
from t2da.data.runs import concatenate_ranges
from t2da.data.table import CHUNK_VALUE_COUNT, Columns, RowChunk, Table, TextColumn, convert_to_text
from t2da.errors import UserError

METADATA_KEY = "t2da"  # the entry that `write_dataset` adds to Minari's metadata
FORMAT_VERSION = 2  # adds frames. A dataset without them is written as format 1.
FIELD_TYPES = dict.fromkeys((*FEATURE_ROLES, "rewards"), np.float32) | dict.fromkeys(
    ("terminations", "truncations"), np.bool_
)
LABELS = ("instruction", "task", "split")
EPISODES_NAME = "main_data.hdf5"
INDEX_NAME = "t2da_index.npz"  # each episode's length, and the byte offsets of its fields in EPISODES_NAME
FRAMES_NAME = "t2da_frames.hdf5"  # dataset `i` has camera i's frame for each observation of each episode
DAMAGED = "The episodes were altered or damaged after they were written."


def build_written_table(
    directory: Path, metadata: dict[str, Any], options: ReadOptions, stack: ExitStack
) -> Table:
    stored = metadata[METADATA_KEY]
    if stored["format"] > FORMAT_VERSION:
        raise UserError(f"A newer t2da wrote this, in format {stored['format']}. Upgrade t2da to read it.")
    reader = _WrittenReader(directory, stored, stack)
    if len(reader.label_runs) != metadata["total_episodes"]:
        raise UserError(DAMAGED)
    shapes: dict[str, tuple[int, ...]] = reader.shapes | dict.fromkeys((*LABELS, "episode"), ())
    if not (options.reward and stored["has_rewards"]):
        del shapes["rewards"]
    cameras = {f"observations/{key}": (*size, 3) for key, size in stored.get("images", ())}
    categories = dict(stored.get("categories", ()))
    return Table(
        shapes | cameras,
        reader.read_chunks,
        metadata.get("total_steps", 0),
        LABELS,
        reader.load_frames,
        uint8_columns=cameras,
        names={role: tuple(stored[role]) for role in FEATURE_ROLES},
        categories={
            role: [tuple(categories.get(name, ())) for name in stored[role]] for role in FEATURE_ROLES
        },
        period=stored["period"],
        stored_metadata=stored,
    )


class _WrittenReader:
    def __init__(self, directory: Path, stored: dict[str, Any], stack: ExitStack) -> None:
        self.directory, self.stored, self.stack = directory, stored, stack
        self.shapes = {name: (len(stored[name]),) if name in FEATURE_ROLES else () for name in FIELD_TYPES}
        # (E,) indices into stored["labels"], which is faster to read than the episodes' attributes.
        self.label_runs = np.repeat(np.arange(len(stored["labels"])), [n for _, n in stored["labels"]])
        self.final_observed = ~np.isin(np.arange(len(self.label_runs)), stored["unobserved_finals"])
        self.lengths: list[int] = []  # of the episodes that have been read

    def read_chunks(self, columns: Columns) -> Iterator[RowChunk]:
        episodes: list[list[bytes]] = []
        checksum = byte_count = 0
        for fields in self._read_by_index() if self._has_valid_index() else self._read_by_name():
            content = b"".join(fields)
            checksum, byte_count = zlib.crc32(content, checksum), byte_count + len(content)
            episodes.append(fields)
            if byte_count >= 4 * CHUNK_VALUE_COUNT:
                yield self._build_chunk(episodes)
                episodes, byte_count = [], 0
        if checksum != self.stored["checksum"]:
            raise UserError(DAMAGED)
        if episodes:
            yield self._build_chunk(episodes)

    def load_frames(self, name: str, rows: np.ndarray | None, loader: FrameLoader) -> Frames:
        index = [f"observations/{key}" for key, _ in self.stored["images"]].index(name)
        view = ImageView.from_array(
            self.stack.enter_context(h5py.File(self.directory / FRAMES_NAME))[str(index)]
        )
        finals = np.cumsum(np.add(self.lengths, 1)) - 1
        if len(view.indices) != finals[-1] + 1:
            raise UserError(DAMAGED)
        views = [view[np.delete(view.indices, finals)], view[finals[self.final_observed]]]
        return load_view_frames(name, views, rows, loader, ())

    def _build_chunk(self, episodes: list[list[bytes]]) -> RowChunk:
        lengths = np.array([len(fields[-1]) for fields in episodes])  # a flag has one byte
        indices = len(self.lengths) + np.arange(len(episodes))
        self.lengths += lengths.tolist()
        numbers = {}
        for (name, dtype), parts in zip(FIELD_TYPES.items(), zip(*episodes, strict=True), strict=True):
            row_count = lengths.sum() + len(episodes) * (name == "observations")
            numbers[name] = np.frombuffer(b"".join(parts), dtype).reshape(row_count, *self.shapes[name])
        stops, is_observed = np.cumsum(lengths), self.final_observed[indices]
        final_rows = stops + np.arange(len(stops))
        finals = {"observations": numbers["observations"][final_rows[is_observed]]}
        numbers["observations"] = np.delete(numbers["observations"], final_rows, axis=0)
        runs, codes = np.unique(self.label_runs[indices], return_inverse=True)
        labels, codes = [self.stored["labels"][run][0] for run in runs], np.repeat(codes, lengths)
        texts = {
            role: TextColumn(codes, [convert_to_text(label[role]) for label in labels]) for role in LABELS
        }
        texts["episode"] = TextColumn(np.repeat(indices - indices[0], lengths), [*map(str, indices.tolist())])
        rows = concatenate_ranges(np.zeros_like(lengths), lengths)
        return RowChunk(rows, numbers, texts, stops[is_observed] - 1 if is_observed.any() else None, finals)

    def _has_valid_index(self) -> bool:
        if not (self.directory / INDEX_NAME).is_file():
            return False
        with np.load(self.directory / INDEX_NAME) as index:
            return bool(index["file_size"] == (self.directory / EPISODES_NAME).stat().st_size)

    def _read_by_index(self) -> Iterator[list[bytes]]:
        """Each episode's fields. Opening an HDF5 object takes longer than reading a short episode."""
        with np.load(self.directory / INDEX_NAME) as index:
            lengths, offsets = np.hsplit(index["episodes"], [1])
        widths = [len(self.stored[role]) for role in FEATURE_ROLES]
        limits.check_size(int(lengths.sum()), sum(widths))
        sizes = (lengths + np.array([1, 0, 0, 0, 0])) * [4 * widths[0], 4 * widths[1], 4, 1, 1]
        for episode_offsets, episode_sizes in zip(offsets.tolist(), sizes.tolist(), strict=True):
            yield list(map(self._read_bytes, episode_offsets, episode_sizes))

    def _read_by_name(self) -> Iterator[list[bytes]]:
        """The same for a file without an index. HDF5 locates an array faster than it reads one."""
        file = self.stack.enter_context(h5py.File(self.directory / EPISODES_NAME))
        file_id, names = file.id, [name.encode() for name in FIELD_TYPES][:-1]
        for index in range(len(self.label_runs)):
            group, fields = h5py.h5g.open(file_id, b"episode_%d" % index), []
            for name in names:
                array = h5py.h5d.open(group, name)
                if (offset := array.get_offset()) is None:  # empty, or compressed by another program
                    fields.append(h5py.Dataset(array)[...].tobytes())
                else:
                    fields.append(self._read_bytes(offset, array.get_storage_size()))
            terminations = fields[-1]
            yield [
                *fields,
                terminations[:-1] + bytes([not any(terminations[-1:])]),
            ]  # implies the truncations

    @cached_property
    def _file(self) -> BinaryIO:
        return self.stack.enter_context((self.directory / EPISODES_NAME).open("rb"))

    def _read_bytes(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(size)
