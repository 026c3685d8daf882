"""Debian's Prometheus and Pushgateway on loopback, and reading what they and we expose."""

import json
import re
import subprocess
from contextlib import contextmanager, suppress
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

from tests.support import CLUSTERCTL, need_program, reserved_port, wait_until

BUS = "collective_bus_bandwidth_bytes_per_second"


class Exposition:
    def __init__(self, text):
        self.text = text
        self.samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
        series = {(each.name, *sorted(each.labels.items())) for each in self.samples}
        assert len(series) == len(self.samples), "a series appears twice"

    def find(self, name, **labels):
        wanted = f"clusterctl_{name}"
        return [
            each for each in self.samples if each.name == wanted and labels.items() <= each.labels.items()
        ]

    def value(self, name, **labels):
        (sample,) = self.find(name, **labels)
        return sample.value

    def by(self, label, name, **labels):
        found = self.find(name, **labels)
        values = {each.labels[label]: each.value for each in found}
        assert len(values) == len(found)
        return values


def fetch(url):
    with build_opener(ProxyHandler({})).open(url, timeout=30) as reply:
        return reply.read().decode()


@contextmanager
def reserved_address():
    with reserved_port() as port:
        yield f"127.0.0.1:{port}"


def promtool(*args, **options):
    need_program("promtool")
    done = subprocess.run(
        ["promtool", *map(str, args)], capture_output=True, text=True, timeout=120, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@contextmanager
def _running(argv, **options):
    with subprocess.Popen(argv, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def _server(program, *flags):
    need_program(program)
    with (
        reserved_address() as address,
        _running([program, f"--web.listen-address={address}", *flags], stderr=subprocess.DEVNULL) as process,
    ):

        def ready():
            assert process.poll() is None, f"{program} has exited"
            with suppress(OSError):
                return fetch(f"http://{address}/-/ready")

        wait_until(ready, what=program)
        yield address


def pushgateway():
    return _server("prometheus-pushgateway", "--persistence.file=")


def prometheus(config):
    return _server("prometheus", f"--config.file={config}", f"--storage.tsdb.path={config.parent / 'data'}")


@contextmanager
def exporter(env=None):
    """`clusterctl metrics --listen`, as HOST:PORT."""
    argv = [*CLUSTERCTL, "metrics", "--listen", "0"]
    with _running(argv, stderr=subprocess.PIPE, text=True, env=env) as process:
        line = process.stderr.readline()
        match = re.fullmatch(r"serving http://(127\.0\.0\.1:\d+)/metrics\n", line)
        assert match, line
        yield match[1]


def ask(address, path, **parameters):
    """The `data` of an answer from Prometheus' API."""
    try:
        return json.loads(fetch(f"http://{address}/api/v1/{path}?{urlencode(parameters)}"))["data"]
    except HTTPError as error:
        raise AssertionError(f"{error.read().decode()}\n{parameters}") from None
