"""Encrypted clusters: the cluster's own keys, a site's keys, and hosts that lack them."""

import contextlib
import json
import signal
import stat
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clusterctl.fleet.cluster import credentials
from clusterctl.model.errors import InputError
from tests.bed import Bed
from tests.fleet.on_bed import playbook
from tests.support import need_program, wait_until

SECRET = "what-the-step-printed"
TOKEN = credentials.head_token("10.0.0.1:6379", credentials.Token("abc"), new=False, own_keys=True)


@contextlib.contextmanager
def capture(bed, path):
    """All that crosses n2's cable. A last datagram shows that the capture has caught up."""
    need_program("tcpdump")
    argv = ["tcpdump", "-n", "-i", "eth0", "-U", "--immediate-mode", "-B", "65536", "-Z", "root", "-w", path]
    tcpdump = bed.popen("n2", argv, stderr=subprocess.PIPE, text=True)
    assert "listening" in tcpdump.stderr.readline()
    yield
    bed.run("n2", ["bash", "-c", f"echo end-of-capture >/dev/udp/{bed.ips['n1']}/9"])
    wait_until(lambda: b"end-of-capture" in path.read_bytes())
    tcpdump.send_signal(signal.SIGINT)
    assert "\n0 packets dropped by kernel" in tcpdump.communicate()[1]


def site_keys(folder, *ips):
    """An RSA authority and one certificate, as a site would make them."""
    need_program("openssl")
    folder.mkdir()
    new = "openssl req -x509 -newkey rsa:2048 -nodes -days 2"
    names = ",".join(f"IP:{ip}" for ip in ips)
    script = (
        f"{new} -subj /CN=site -keyout ca.key -out ca.crt; {new} -subj /CN=host -keyout tls.key -out tls.crt"
        f" -CA ca.crt -CAkey ca.key -addext subjectAltName={names} -addext basicConstraints=CA:false"
    )
    subprocess.run(["sh", "-ec", script], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.slow
def test_a_capture_finds_the_token_and_the_output_only_without_tls(tmp_path):
    with Bed(2) as bed:
        step = playbook(bed, {"shell": f"echo {SECRET} | rev"}, hosts="n2")
        token_file = bed.home / "tokens" / bed.address.replace(":", "_")
        found, words = {}, set()
        for name, flags in (("plain", []), ("tls", ["--tls"])):
            with capture(bed, tmp_path / name):
                assert SECRET[::-1] in bed.up(flags=flags).clusterctl("apply", step).stdout
            words.add(word := token_file.read_text().split()[0])
            found[name] = [each.encode() in (tmp_path / name).read_bytes() for each in (word, SECRET[::-1])]
            bed.clusterctl("down", host="n2")
            if not flags:
                assert "clusterctl down" in bed.clusterctl("up", "--tls", expect=1).stderr
                bed.clusterctl("down")
        assert found == {"plain": [True, True], "tls": [False, False]}
        assert len(words) == 2  # the one that was sent in clear text is not used again

        assert "1 host ready" in bed.clusterctl("nodes", "--address", bed.address, host="n2").stdout
        away = {"host": "n2", "env": {"CLUSTERCTL_HOME": bed.private}, "timeout": 60}
        join = "join", bed.address, "--token-file", "-"
        assert (
            "uses TLS, and this host has no keys"
            in bed.clusterctl(*join, input=word, expect=3, **away).stderr
        )
        strangers = f"{word}\n{TOKEN.authority}"
        assert "keys do not fit" in bed.clusterctl(*join, input=strangers, expect=3, **away).stderr
        assert json.loads(bed.clusterctl(*join, "--json", input=token_file.read_text(), **away).stdout)["tls"]

        bed.kill("n1", "gcs_server")
        wait_until(lambda: not bed.processes("n1"))
        assert bed.clusterctl_json("up", env={"CLUSTERCTL_TOKEN": word})["tls"]
        assert SECRET[::-1] in bed.clusterctl("apply", step, **away).stdout
        files = [path for path in bed.folder.rglob("*") if path.is_file()]
        holders = [path for path in files if b"BEGIN PRIVATE KEY" in path.read_bytes()]
        assert {stat.S_IMODE(path.stat().st_mode) for path in holders} == {0o600}


@pytest.mark.slow
def test_a_site_brings_its_own_keys(tmp_path):
    with Bed(2) as bed:
        keys = site_keys(tmp_path / "site", *bed.ips.values())
        bed.clusterctl("up", "--tls-dir", keys)
        assert "--tls-dir" in bed.clusterctl("join", bed.address, host="n2", expect=3).stderr
        bed.clusterctl("join", bed.address, "--tls-dir", keys, host="n2")
        assert SECRET in bed.clusterctl("apply", playbook(bed, {"run": ["echo", SECRET]}, hosts="n2")).stdout
        bed.clusterctl("down")
        assert "used TLS, and this one does not" in bed.clusterctl("up").stderr


def test_site_keys_that_cannot_work_are_refused(tmp_path):
    keys = site_keys(tmp_path / "site", "10.0.0.1")

    def refusal(ip):
        with pytest.raises(InputError) as caught, credentials.host_keys(None, str(keys), ip):
            pass
        return caught.value.message

    assert "not valid for '10.0.0.2'" in refusal("10.0.0.2")
    (keys / "ca.key").replace(keys / "tls.key")
    assert "mismatch" in refusal("10.0.0.1").lower()
    (keys / "tls.key").unlink()
    assert "No such file" in refusal("10.0.0.1")


@pytest.mark.parametrize("line_end", ["\n", "\r\n", " ", "\n\n  "])
def test_a_token_with_keys_as_people_paste_it(line_end):
    assert credentials.parse_token(TOKEN.text.replace("\n", line_end) + line_end, "stdin") == TOKEN


@given(st.integers(0, len(TOKEN.text)), st.integers(0, 80), st.text(max_size=8))
def test_a_damaged_token_is_refused_or_gives_keys(start, length, noise):
    text = TOKEN.text[:start] + noise + TOKEN.text[start + length :]
    try:
        token = credentials.parse_token(text, "stdin")
        with credentials.host_keys(token, "", "10.0.0.1") as keys:
            assert keys.context() if token.authority else keys is None
    except InputError as error:
        assert TOKEN.authority.split()[3] not in str(error)
