"""The three ways out, and what each does when something is down."""

import base64
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer
from urllib.error import HTTPError

import pytest

from clusterctl.export import publish as publishing
from clusterctl.export.publish import parse_gateway, parse_listen, publish
from clusterctl.model.errors import InputError
from clusterctl.model.paths import short_hostname
from clusterctl.store import Store
from tests.export.servers import BUS, Exposition, exporter, fetch, pushgateway, reserved_address
from tests.records import result, step, stored
from tests.support import clusterctl

GROUP = f"/metrics/job/clusterctl/instance/{short_hostname()}"


def published(push=None, textfile=None):
    with Store() as store:
        return publish(store, push=push, textfile=textfile)


@contextmanager
def mock_gateway(answer):
    class Handler(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            answer(self)

    with TCPServer(("127.0.0.1", 0), Handler) as server, ThreadPoolExecutor() as pool:
        server.timeout = 30
        pool.submit(server.handle_request)
        yield f"127.0.0.1:{server.server_address[1]}"


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("localhost:9091", f"http://localhost:9091{GROUP}"),
        (" https://u:p@localhost/gateway/ ", f"https://localhost/gateway{GROUP}"),
        ("http://[::1]:9091/metrics", f"http://[::1]:9091{GROUP}"),
        ("localhost:9091/metrics/job/lab/instance/a", "http://localhost:9091/metrics/job/lab/instance/a"),
    ],
)
def test_gateway_addresses(text, url):
    assert parse_gateway(text).url == url


@pytest.mark.parametrize(
    "text",
    [
        "",
        "ftp://localhost",
        "localhost:99999",
        "http://[",
        "u:1/hunter2@localhost",
        "http://u:1/hunter2@localhost",
        "u:hunter2@localhost",
        "http://u:a@hunter2@localhost",
    ],
)
def test_a_bad_gateway_address_is_refused_without_being_shown(text):
    with pytest.raises(InputError) as caught:
        parse_gateway(text)
    assert "hunter2" not in str(caught.value)
    assert published(push=text) == [f"metrics were not pushed: {caught.value}"]


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("9", ("127.0.0.1", 9)),
        (":9", ("127.0.0.1", 9)),
        ("0.0.0.0:9", ("0.0.0.0", 9)),
        ("[::1]:9", ("::1", 9)),
    ],
)
def test_listening_is_on_loopback_unless_a_host_is_named(text, address):
    assert parse_listen(text) == address


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--listen", "localhost"], "not an address to listen on"),
        (["--listen", "70000"], "not an address to listen on"),
        (["--listen", "--json"], "goes with none of"),
        (["--push", "ftp://localhost"], "not a Pushgateway's address"),
    ],
)
def test_bad_flags(args, message):
    assert message in clusterctl("metrics", *args, expect=2).stderr


@pytest.mark.slow
def test_a_push_replaces_the_last_one():
    stored(step(), started_at=100)
    with pushgateway() as gateway:
        clusterctl("metrics", "--push", gateway)
        page = Exposition(fetch(f"http://{gateway}/metrics"))
        assert page.value(BUS, size_bytes="1024", job="clusterctl", instance=short_hostname()) == 1e9
        stored(step(result=result(verdict="invalid")), started_at=200)
        assert published(push=gateway) == []
        page = Exposition(fetch(f"http://{gateway}/metrics"))
        assert not page.find(BUS) and page.value("collective_verdict", verdict="invalid") == 1


def test_a_password_is_sent_and_never_shown():
    sent = []

    def refuse(request):
        sent.append(request.headers["Authorization"])
        request.send_error(401)

    with mock_gateway(refuse) as gateway:
        warnings = published(push=f"http://me:hunter%2F2@{gateway}")
    assert sent == ["Basic " + base64.b64encode(b"me:hunter/2").decode()]
    assert warnings == [f"metrics were not pushed to http://{gateway}{GROUP}: it answered 401 Unauthorized"]


def test_a_gateway_that_is_down_fails_the_command_and_spares_the_textfile(tmp_path):
    with reserved_address() as down:
        done = clusterctl("metrics", "--push", down, "--textfile", tmp_path / "a.prom", expect=1)
    assert "Connection refused" in done.stderr
    assert Exposition((tmp_path / "a.prom").read_text()).find("version_info")


def test_a_gateway_that_trickles_is_given_up_on(monkeypatch):
    monkeypatch.setattr(publishing, "DEADLINE_S", 0.3)
    over = threading.Event()

    def trickle(request):
        while not over.wait(0.05):
            request.wfile.write(b"H")

    with mock_gateway(trickle) as gateway:
        warnings = published(push=gateway)
        over.set()
    assert warnings == [f"metrics were not pushed to http://{gateway}{GROUP}: no answer in 0.3 s"]


def test_a_textfile_is_replaced_and_never_rewritten(tmp_path):
    (folder := tmp_path / "collector").mkdir()
    (link := tmp_path / "link.prom").symlink_to(path := folder / "clusterctl.prom")
    assert published(textfile=link) == []
    before = path.read_text()
    with path.open() as reader:
        stored(step())
        assert published(textfile=link) == []
        assert reader.read() == before
    assert Exposition(path.read_text()).find(BUS)
    assert link.is_symlink() and list(folder.iterdir()) == [path]


def test_a_textfile_that_cannot_be_written_is_a_warning(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.prom")
    assert published(textfile=pipe) == [f"metrics were not written to {pipe}: it is not a regular file"]
    assert pipe.is_fifo()
    (warning,) = published(textfile=tmp_path / "absent/a.prom")
    assert warning.endswith("No such file or directory")


def test_a_damaged_store_is_a_warning_that_leaves_the_textfile(home, tmp_path):
    stored(step())
    published(textfile=(path := tmp_path / "a.prom"))
    (home / "runs.db").write_bytes(b"not a database" * 100)
    (warning,) = published(textfile=path)
    assert "damaged" in warning and Exposition(path.read_text()).find(BUS)


@pytest.mark.slow
def test_the_server_follows_the_store_and_says_when_it_cannot(home):
    with exporter() as address, socket.create_connection(parse_listen(address)):  # a client that says nothing
        url = f"http://{address}/metrics"
        assert not Exposition(fetch(url)).find(BUS)
        stored(step())
        assert Exposition(fetch(url)).find(BUS)
        assert "Address already in use" in clusterctl("metrics", "--listen", address, expect=1).stderr
        with pytest.raises(HTTPError, match="404"):
            fetch(f"http://{address}/runs.db")
        (home / "runs.db").write_bytes(b"not a database" * 100)
        with pytest.raises(HTTPError, match="503"):
            fetch(url)


def test_a_textfile_can_be_read_by_node_exporter_whatever_the_umask(tmp_path):
    before = os.umask(0o077)
    try:
        assert published(textfile=tmp_path / "a.prom") == []
    finally:
        os.umask(before)
    assert (tmp_path / "a.prom").stat().st_mode & 0o777 == 0o644
