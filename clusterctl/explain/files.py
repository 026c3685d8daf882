"""Logs, RAS reports and flight recorder dumps from anywhere: files, folders or tar archives."""

import io
import re
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import IO

from clusterctl.bench.logs.reading import COMPRESSED, lines_of
from clusterctl.explain import ras, recorder, verdict
from clusterctl.model.errors import InputError
from clusterctl.model.explanation import Explanation
from clusterctl.model.text import decode, reading
from clusterctl.model.units import plural

MAX_FILES = 100_000
_HEAD_BYTES = 1 << 16
_REPORT_CHATTER = 40  # the titles, rules and empty lines of a few reports
_DUMP_NAME = re.compile(r"(\d{1,7})(\.(pkl|pickle|json|bin|dump))?$")
_LOG_RANK = re.compile(r"(?i)rank[-_.]?(\d{1,7})(?!\d)[^/]*$")
_STORED_LINE = re.compile(r"(\S+) (\d{1,7}|-) std(?:out|err)[|+] ")


def explain_paths(paths: Sequence[Path]) -> Explanation:
    inquiry, logs = verdict.Inquiry(), 0
    for number, (name, raw) in enumerate(each for path in paths for each in _files(path, inquiry.missing)):
        if number >= MAX_FILES:
            raise InputError(f"there are over {MAX_FILES} files", hint="give only one job's logs and dumps")
        try:
            logs += _read(inquiry, name, io.BufferedReader(raw, _HEAD_BYTES))  # type: ignore[arg-type]
        except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
            inquiry.missing.append(f"{name}: it cannot be read: {error}")
    if not (logs or inquiry.dumps or inquiry.reports):
        why = f" ({inquiry.missing[0]})" if inquiry.missing else ""
        raise InputError(
            f"found nothing to read{why}", hint="give logs, RAS reports or flight recorder dumps"
        )
    found = verdict.from_files(inquiry)
    sources = (*[plural(logs, "log")] * bool(logs), *found.sources)
    return Explanation(found.state, found.culprits, found.causes, sources=sources, missing=found.missing)


def _files(path: Path, missing: list[str]) -> Iterator[tuple[str, IO[bytes]]]:
    """Only a path that the user named must be readable."""
    if not path.is_dir():
        with reading(path, "file"), path.open("rb") as raw:
            yield from _members(path, raw, missing)
        return
    for each in sorted(islice((each for each in path.rglob("*") if each.is_file()), MAX_FILES + 1)):
        try:
            yield from _files(each, missing)
        except InputError as error:
            missing.append(f"{each}: {error.message}")


def _members(path: Path, raw: IO[bytes], missing: list[str]) -> Iterator[tuple[str, IO[bytes]]]:
    if not re.search(r"\.(tar(\.\w+)?|tgz)$", path.name):
        yield str(path), raw
        return
    try:
        with tarfile.open(fileobj=raw) as archive:
            for member in archive:
                if member.isfile() and (content := archive.extractfile(member)):
                    yield f"{path}/{member.name}", content
    except (tarfile.TarError, EOFError, zlib.error):
        missing.append(f"{path}: the archive is cut or damaged")


def _read(inquiry: verdict.Inquiry, name: str, raw: io.BufferedReader) -> bool:
    """True for a log."""
    head = raw.peek(_HEAD_BYTES)
    numbered = _DUMP_NAME.search(name)
    if re.match(rb'\x80[\x02-\x05]|\s*\{.*"(pg_config|entries)"', head, re.DOTALL):
        if not numbered:
            inquiry.missing.append(f"{name}: a dump's name must end with its rank")
        elif (rank := int(numbered[1])) in inquiry.dumps:
            raise InputError(f"there are two dumps of rank {rank}", where=name, hint="give one job's dumps")
        else:
            inquiry.add_dump(rank, raw.read(recorder.LIMIT_BYTES + 1), name)
    elif not head:
        inquiry.missing.append(f"{name}: it is empty")
        if numbered and re.search("dump|trace|rank", name):
            inquiry.damaged.add(int(numbered[1]))
    elif '"communicators' in (text := decode(head)) and ras.LOOKS_LIKE.search(text):
        inquiry.add_reports(decode(raw.read(ras.LIMIT_BYTES + 1)), name)
    elif head.startswith(COMPRESSED) or {"\0", "\ufffd"} <= set(text[:1024]):
        inquiry.missing.append(f"{name}: it is compressed, or is neither text nor a dump")
    else:
        return _scan(inquiry, name, lines_of(raw, name))
    return False


def _scan(inquiry: verdict.Inquiry, name: str, lines: Iterator[str]) -> bool:
    """A log, a RAS report in text, or a log with reports anywhere in it. True unless it is only reports."""
    named = _LOG_RANK.search(name[-80:])
    rank, report, others = int(named[1]) if named else None, io.StringIO(), 0
    for number, line in enumerate(lines, 1):
        opens = any(mark in line for mark in ras.MARKS) and ras.LOOKS_LIKE.search(line)
        if opens or (report.tell() and ras.OWN_LINE.search(line)):
            if report.tell() <= ras.LIMIT_BYTES:
                report.write(line)
            continue
        others += 1
        if stored := _STORED_LINE.match(line):
            inquiry.scan.feed(
                line[stored.end() :], number, stored[1], None if stored[2] == "-" else int(stored[2])
            )
        else:
            inquiry.scan.feed(line, number, None, rank)
    if report.tell():
        inquiry.add_reports(report.getvalue(), name)
    return others > _REPORT_CHATTER or not report.tell()
