"""Keep a library from importing, at every start, those of its parts that we never use."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


class Deferred(ModuleType):
    """Stands in `sys.modules` for a module, and imports it when something is first taken from it.

    The `functions` can be taken without that. They import it when they are called.
    """

    def __init__(self, name: str, *functions: str) -> None:
        super().__init__(name)
        vars(self).update({each: self._forwarding(each) for each in functions})

    def _forwarding(self, name: str) -> Callable[..., Any]:
        return lambda *args, **keywords: self.__getattr__(name)(*args, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)
