"""A table of names that other packages can add to, through entry points."""

from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from t2da.errors import UserError, make_unknown_name_error


class Registry[Entry](Mapping[str, Entry]):
    """An entry is imported on first use, so a broken package affects only its built_in names."""

    def __init__(
        self, label: str, group: str, built_in: Mapping[str, str], validate: Callable[[str, Any], Entry]
    ) -> None:
        """`built_in` gives "module:object" for each built-in name. No package can replace those.

        `validate` turns a name and its imported object into the entry, or raises TypeError.
        """
        self._label, self._group, self._validate = label, group, validate
        self._built_in = {name: EntryPoint(name, target, group) for name, target in built_in.items()}
        self._loaded: dict[EntryPoint, Entry] = {}

    def find_entry(self, name: str) -> Entry:
        if name not in self:
            raise make_unknown_name_error(self._label, name, self)
        return self[name]

    def __getitem__(self, name: str) -> Entry:
        entry_point = self._built_in.get(name) or self._get_installed()[name]
        if entry_point not in self._loaded:
            try:
                self._loaded[entry_point] = self._validate(name, entry_point.load())
            except (ImportError, AttributeError, TypeError) as error:
                raise UserError(
                    f"Cannot use {entry_point.value} as the {self._label} {name!r}: {error}."
                ) from error
        return self._loaded[entry_point]

    def __contains__(self, name: object) -> bool:
        return name in self._built_in or name in self._get_installed()

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self._built_in, *sorted(self._get_installed())]))

    def __len__(self) -> int:
        return len(self._built_in | self._get_installed())

    def _get_installed(self) -> dict[str, EntryPoint]:
        return {entry_point.name: entry_point for entry_point in entry_points(group=self._group)}
