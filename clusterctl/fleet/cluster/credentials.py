"""What lets a host into a cluster: the token, and with TLS a certificate.

A token file holds the token. After `up --tls` it also holds the key and certificate of the cluster's own
certificate authority, with which each host signs a certificate for its address.
"""

import contextlib
import os
import re
import secrets
import ssl
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from clusterctl.fleet.cluster import membership
from clusterctl.fleet.network import Keys
from clusterctl.model import paths
from clusterctl.model.errors import InputError
from clusterctl.model.text import read_text

FILE_LIMIT_BYTES = 16 << 10
_TOKEN_LIMIT = 4096
_PEM = re.compile(r"-----BEGIN (PRIVATE KEY|CERTIFICATE)-----([A-Za-z0-9+/=\s]+)-----END \1-----")
_VALID = timedelta(days=3650)
_SITE_HINT = (
    "the folder needs ca.crt, tls.crt and tls.key (PEM, no password); "
    "tls.crt must name this host's IP address, for use as both server and client"
)


@dataclass(frozen=True, slots=True, repr=False)
class Token:
    word: str
    authority: str = ""  # PEM

    @property
    def text(self) -> str:
        return f"{self.word}\n{self.authority}".strip()


def parse_token(text: str, where: str) -> Token:
    word, mark, rest = text.partition("-----BEGIN")
    word = word.strip()
    if not 0 < len(word) <= _TOKEN_LIMIT or not all("!" <= char <= "~" for char in word):
        raise InputError(
            f"a token is one word of 1 to {_TOKEN_LIMIT} printable ASCII characters", where=where
        )
    blocks = _PEM.findall(mark + rest[:FILE_LIMIT_BYTES])
    if mark and [kind for kind, _ in blocks] != ["PRIVATE KEY", "CERTIFICATE"]:
        raise InputError(
            "the TLS keys after the token are incomplete", where=where, hint="copy the whole file"
        )
    return Token(word, "".join(_tidy(kind, body) for kind, body in blocks))


def _tidy(kind: str, body: str) -> str:
    """A shell or an editor may have changed the line ends."""
    return "\n".join([f"-----BEGIN {kind}-----", *body.split(), f"-----END {kind}-----", ""])


def read_token(path: Path) -> Token:
    return parse_token(read_text(path, "token file", FILE_LIMIT_BYTES), str(path))


def token_path(address: str) -> Path:
    """The home may be shared, and then every host finds the token here."""
    return paths.home() / "tokens" / address.replace(":", "_")


def given_token() -> Token | None:
    text = os.environ.get("CLUSTERCTL_TOKEN", "")
    return parse_token(text, "CLUSTERCTL_TOKEN") if text.strip() else None


def find_token(address: str) -> Token | None:
    """CLUSTERCTL_TOKEN, else the one stored for this address, which may also add its keys."""
    given, path = given_token(), token_path(address)
    if given and not (path.is_file() and path.read_bytes().startswith(f"{given.word}\n".encode())):
        return given
    return read_token(path) if path.exists() else None


def find_ray_token() -> Token | None:
    """The token that Ray's own tools would use, for a cluster that they started."""
    if text := os.environ.get("RAY_AUTH_TOKEN"):
        return parse_token(text, "RAY_AUTH_TOKEN")
    if os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        return None
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray/auth_token")
    return read_token(path) if path.exists() else None


def save_token(address: str, token: Token) -> None:
    token_path(address).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    membership.write_private(token_path(address), token.text)


def head_token(address: str, given: Token | None, *, new: bool, own_keys: bool) -> Token:
    """The one given, else the last one at this address. Switching TLS on or off makes a new one."""
    stored = None if new else find_token(address)
    kept = stored if stored and bool(stored.authority) == own_keys else None
    same = given and kept and given == Token(kept.word)
    token = (kept if same else given or kept) or Token(secrets.token_hex(32))
    return Token(token.word, "".join(_issue(None, ""))) if own_keys and not token.authority else token


@contextlib.contextmanager
def client_keys(address: str, token: Token | None) -> Iterator[Keys | None]:
    """For a command: those of this host's node, else new ones, else those that Ray's own tools would use."""
    record = None
    with contextlib.suppress(membership.DamagedRecord):
        record = membership.load()
    if record and record.address == address and record.running:
        yield Keys.inside(Path(record.folder)) if record.tls else None
    else:
        with host_keys(token, "", "127.0.0.1") as keys:
            yield keys or Keys.from_ray_variables()


@contextlib.contextmanager
def host_keys(token: Token | None, site_dir: str, ip: str) -> Iterator[Keys | None]:
    """The site's keys, else new ones from the token's authority, which last for the block. None: no TLS."""
    if site_dir:
        yield _shake_hands(Keys.inside(Path(site_dir)), ip)
    elif token and token.authority:
        with tempfile.TemporaryDirectory(prefix="keys-", dir=paths.runtime_dir()) as folder:
            keys = Keys.inside(Path(folder))
            try:
                key, cert = _issue(token.authority, ip)
                keys.key.write_text(key)
                keys.cert.write_text(cert)
                keys.ca.write_text(token.authority[token.authority.index("-----BEGIN CERTIFICATE") :])
                _shake_hands(keys, ip)
            except Exception:  # cryptography's errors have no common root
                raise InputError(
                    "the TLS keys in the token are damaged", hint="copy the file again"
                ) from None
            yield keys
    else:
        yield None


def _shake_hands(keys: Keys, ip: str) -> Keys:
    """Try them on ourselves. Given keys that do not work, Ray would only fall silent."""
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    try:
        client = keys.context().wrap_bio(to_client, to_server, server_hostname=ip)
        server = keys.context(server=True).wrap_bio(to_server, to_client, server_side=True)
        for end in (client, server) * 3:
            with contextlib.suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except OSError as error:
        why = getattr(error, "verify_message", None) or error.strerror
        raise InputError(
            f"cannot use the TLS keys: {why}", where=str(keys.key.parent), hint=_SITE_HINT
        ) from None
    return keys


def _issue(authority: str | None, ip: str) -> tuple[str, str]:
    """A key and its certificate: a host's, or without `authority` a new authority's."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string(f"CN=clusterctl {ip or secrets.token_hex(4)}")
    now = datetime.now(UTC) - timedelta(days=1)  # clocks differ
    draft = x509.CertificateBuilder(
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now,
        not_valid_after=now + _VALID,
    ).add_extension(x509.BasicConstraints(ca=not authority, path_length=None), critical=True)
    signer: Any = key
    if authority:
        signer = serialization.load_pem_private_key(authority.encode(), None)
        name = x509.load_pem_x509_certificate(authority.encode()).subject
        draft = draft.add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ip_address(ip))]), critical=False
        )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private.decode(), draft.issuer_name(name).sign(signer, hashes.SHA256()).public_bytes(pem).decode()
