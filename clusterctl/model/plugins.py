"""Things that are found by name: our own, and those that other packages add through an entry point."""

import pkgutil
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from typing import Any, TypeVar

from clusterctl.model.errors import InputError

T = TypeVar("T")

_imported = cache(pkgutil.resolve_name)


class PluginTable(Mapping[str, T]):
    """`builtin` gives each name its object, or "module:attribute" to import it when it is first used.

    Another package cannot replace one of our names. Installed packages are searched only for a name that is
    not ours, or to list all names, since the search costs tens of milliseconds.
    """

    def __init__(self, group: str, builtin: Mapping[str, T | str]) -> None:
        self.group = group
        self.builtin = builtin

    @cached_property
    def _added(self) -> dict[str, Any]:
        from importlib.metadata import entry_points

        return {each.name: each for each in entry_points(group=self.group) if each.name not in self.builtin}

    def __getitem__(self, name: str) -> T:
        found: T
        if name in self.builtin:
            ours = self.builtin[name]
            found = _imported(ours) if isinstance(ours, str) else ours
            return found
        entry = self._added[name]
        try:
            found = entry.load()
        except Exception as error:  # another package's import can raise anything
            raise InputError(
                f"cannot load '{name}' from {entry.value}: {type(error).__name__}: {error}",
                hint=f"repair or uninstall the package {entry.dist.name}",
            ) from None
        return found

    def __contains__(self, name: object) -> bool:
        return name in self.builtin or name in self._added

    def __iter__(self) -> Iterator[str]:
        yield from self.builtin
        yield from self._added

    def __len__(self) -> int:
        return len(self.builtin) + len(self._added)
