"""Asks a Prometheus server, and no other address. No secret leaves this module but to it."""

import base64
import http.client
import ipaddress
import json
import os
import re
import socket
import ssl
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote, unquote, urlencode, urlsplit

from uplift_nb._core.errors import UpliftError
from uplift_nb._monitoring import promql

TOKEN_VARIABLE = "UPLIFT_NB_PROMETHEUS_TOKEN"
DEADLINE_S = 10.0
MOST_BYTES = 32 * 2**20
# Proxies refuse long addresses, and some refuse POST.
LONGEST_GET = 6000
_LONGEST_QUOTE = 160


class Sample(NamedTuple):
    labels: Mapping[str, str]
    value: float


class Prometheus:
    def __init__(self, address: str) -> None:
        url = None
        with suppress(ValueError):
            split = urlsplit(address if "://" in address else f"http://{address}")
            port, host = split.port, (split.hostname or "").encode("idna").decode()
            url = split
        # An @ after the host means that a password was cut in two, and half taken for the host.
        if not (
            url
            and url.scheme in ("http", "https")
            and re.fullmatch(r"[\w.:%-]+", host)
            and port != 0
            and not (url.query or url.fragment or "@" in url.path)
        ):
            raise UpliftError(
                "The Prometheus address must be like http://[USER:PASSWORD@]HOST:9090[/PREFIX], "
                "with any of / ? # @ in the password percent-encoded."
            )
        self._is_secure = url.scheme == "https"
        self._host, self._port = host, port or (443 if self._is_secure else 80)
        prefix = quote(url.path, "/%:", errors="replace").rstrip("/")
        self._path = f"{prefix}/api/v1/query"
        self.address = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{prefix}"
        self._authorization, self._secrets = _credentials(url.username, url.password)
        if self._authorization and not (self._is_secure or _is_loopback(host)):
            raise UpliftError(
                f"{self.address} is plain HTTP to another machine, so no token or password is "
                f"sent there. Use https://, or a tunnel to localhost, or unset {TOKEN_VARIABLE}."
            )

    def __repr__(self) -> str:
        return f"<Prometheus at {self.address}>"

    def ask(self, queries: Mapping[str, str]) -> dict[str, list[Sample]]:
        """The present value of each query. Any failure is an `UpliftError` of one line."""
        status, body = self._exchange(urlencode({"query": promql.together(queries)}))
        found: dict[str, list[Sample]] = {key: [] for key in queries}
        complaint = None
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            reply = json.loads(body)
            if reply["status"] == "error":
                complaint = str(reply["error"])
            elif status == 200 and reply["data"]["resultType"] == "vector":
                for series in reply["data"]["result"]:
                    labels = {name: str(value) for name, value in series["metric"].items()}
                    labels.pop("__name__", None)
                    found[labels.pop(promql.TAG)].append(Sample(labels, float(series["value"][1])))
                return found
        raise self._failure(self._refusal(status, complaint))

    def _failure(self, what: str) -> UpliftError:
        return UpliftError(f"Prometheus at {self.address} {what}.")

    def _refusal(self, status: int, complaint: str | None) -> str:
        if status in (401, 403) and self._authorization:
            return f"refused the credentials (HTTP {status})"
        if status in (401, 403):
            how = f"set {TOKEN_VARIABLE}, or put USER:PASSWORD@ in the address"
            return f"wants credentials (HTTP {status}): {how}"
        if 300 <= status < 400:
            return f"redirects (HTTP {status}), which is not followed: give its final address"
        if complaint:
            for secret in self._secrets:
                complaint = complaint.replace(secret, "***")
            words = "".join(c for c in " ".join(complaint.split()) if c.isprintable())
            return f"refused the query (HTTP {status}): {words[:_LONGEST_QUOTE].rstrip('.')}"
        if status in (200, 404):
            return f"did not answer as Prometheus does (HTTP {status}): check the port and the path"
        return f"answered with HTTP {status}"

    def _exchange(self, form: str) -> tuple[int, bytes]:
        """On a thread, since a socket's timeout bounds neither a name's look-up nor a trickle."""
        kind = http.client.HTTPSConnection if self._is_secure else http.client.HTTPConnection
        connection = kind(self._host, self._port, timeout=DEADLINE_S)
        sockets: list[socket.socket] = []
        outcome: list[tuple[int, bytes] | str] = []
        given_up = threading.Event()

        def talk() -> None:
            try:
                connection.connect()
                sockets.append(connection.sock)
                if not given_up.is_set():
                    outcome.append(self._request(connection, form))
            except Exception as error:
                outcome.append(_trouble(error))
            finally:
                connection.close()

        thread = threading.Thread(target=talk, name="uplift-prometheus", daemon=True)
        thread.start()
        try:
            thread.join(DEADLINE_S)
            result = outcome[0] if outcome else _trouble(TimeoutError())
        finally:
            given_up.set()
            for one in sockets:
                with suppress(OSError):
                    one.shutdown(socket.SHUT_RDWR)
            thread.join(1)
        if isinstance(result, str):
            raise self._failure(result)
        return result

    def _request(
        self, connection: http.client.HTTPConnection, form: str
    ) -> tuple[int, bytes] | str:
        headers = {"Accept": "application/json"}
        if self._authorization:
            headers["Authorization"] = self._authorization
        if len(form) <= LONGEST_GET:
            connection.request("GET", f"{self._path}?{form}", headers=headers)
        else:
            headers["Content-Type"] = "application/x-www-form-urlencoded"
            connection.request("POST", self._path, form, headers)
        with connection.getresponse() as response:
            body = response.read(MOST_BYTES + 1)
        if len(body) > MOST_BYTES:
            return f"sent more than {MOST_BYTES // 2**20} MiB: choose fewer workers with --label"
        return response.status, body


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _credentials(user: str | None, password: str | None) -> tuple[str, list[str]]:
    """The header, and each form in which a server might repeat it, longest first."""
    if user or password:
        pair = f"{unquote(user or '')}:{unquote(password or '')}"
        encoded = base64.b64encode(pair.encode(errors="replace")).decode()
        secret = password or user or ""
        return f"Basic {encoded}", [encoded, secret, unquote(secret)]
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if token and not re.fullmatch(r"[!-~]+", token):
        raise UpliftError(f"{TOKEN_VARIABLE} must hold the token alone: ASCII, with no spaces.")
    return (f"Bearer {token}", [token]) if token else ("", [])


def _trouble(error: Exception) -> str:
    """An error's own words may quote what the server sent, so only the system's are used."""
    if isinstance(error, TimeoutError):
        return f"gave no answer within {DEADLINE_S:g} s"
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"has a certificate that is not trusted ({error.verify_message}): see SSL_CERT_FILE"
    if isinstance(error, ssl.SSLError):
        return "could not agree on TLS: check whether the address should begin with http://"
    if isinstance(error, OSError) and error.strerror:
        return f"cannot be reached ({error.strerror})"
    return f"broke off, or does not speak HTTP ({type(error).__name__})"
