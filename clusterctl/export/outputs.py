"""Where a command sends its results when a run ends: --push, --textfile, --junit and --csv."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from clusterctl import __version__
from clusterctl.model.errors import ClusterctlError, InputError, WorkError
from clusterctl.model.paths import write_file
from clusterctl.model.records import RunRecord
from clusterctl.model.secrets import Secrets
from clusterctl.store import Store


@dataclass(slots=True)
class Exports:
    """Each format is imported only if it is asked for."""

    push: str | None = None
    textfile: Path | None = None
    junit: Path | None = None
    csv: Path | None = None
    _runs: list[RunRecord] = field(default_factory=list)

    def check(self) -> None:
        """Refuse now what would fail after the work is done."""
        if self.push:
            from clusterctl.export.publish import parse_gateway

            parse_gateway(self.push)
        for path in filter(None, (self.junit, self.csv)):
            if not path.parent.is_dir():
                raise InputError("its folder does not exist", where=str(path))

    def write(self, run: RunRecord) -> list[str]:
        """The files hold this run and those written before it. Returns warnings."""
        warnings = self.publish()
        self._write_junit(run)
        if self.csv:
            from clusterctl.export.csv import to_csv

            write_file(self.csv, to_csv(*(each for each in self._runs if each.id)))
        return warnings

    @contextmanager
    def reporting_failure(self, name: str, warn: Callable[[str], None] | None = None) -> Iterator[None]:
        """Report what the block raises, and raise it on. With `warn`, metrics are sent too."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            self.write_failure(name, str(error) or "interrupted")
            if warn and isinstance(error, ClusterctlError):
                for warning in self.publish():
                    warn(warning)
            raise

    def write_failure(self, name: str, error: str) -> None:
        """For a failure that left no run, so that CI never reads an older report."""
        now = time.time()
        with suppress(WorkError):  # the first failure is the one to show
            error = Secrets(os.environ).text(error)
            self._write_junit(
                RunRecord("", name, "apply", "failed", now, now, version=__version__, error=error)
            )

    def write_unfinished(self, name: str) -> None:
        """Replace an older report now, or it would pass for that of a run whose process dies."""
        if self.junit and self.junit.is_file():
            Exports(junit=self.junit).write_failure(
                name, "the run has not finished; see `clusterctl runs show`"
            )

    def publish(self) -> list[str]:
        if not (self.push or self.textfile):
            return []
        from clusterctl.export.publish import publish

        with Store() as store:
            return publish(store, push=self.push, textfile=self.textfile)

    def _write_junit(self, run: RunRecord) -> None:
        if self.junit or self.csv:
            self._runs.append(run)
        if self.junit:
            from clusterctl.export.junit import to_junit

            write_file(self.junit, to_junit(*self._runs))
