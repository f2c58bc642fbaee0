"""Asks a Prometheus server, and no other address. No secret leaves this module but to it."""

import base64
import ipaddress
import json
import os
import re
import ssl
import threading
from collections.abc import Mapping
from contextlib import closing, suppress
from time import monotonic
from typing import NamedTuple
from urllib.parse import quote, unquote, urlencode, urlsplit

from requests import Request
from requests.adapters import HTTPAdapter

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.source import module_of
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
        prefix = quote(url.path, "/%:", errors="replace").rstrip("/")
        self.address = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{prefix}"
        self._authorization, self._secrets = _credentials(url.username, url.password)
        if self._authorization and not (url.scheme == "https" or _is_loopback(host)):
            raise UpliftError(
                f"{self.address} is plain HTTP to another machine, so no token or password is "
                f"sent there. Use https://, or a tunnel to localhost, or unset {TOKEN_VARIABLE}."
            )

    def __repr__(self) -> str:
        return f"<Prometheus at {self.address}>"

    def ask(self, queries: Mapping[str, str]) -> dict[str, list[Sample]]:
        """The present value of each query. Any failure is an `UpliftError` of one line."""
        status, body = self._fetch(urlencode({"query": promql.together(queries)}))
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

    def _fetch(self, form: str) -> tuple[int, bytes]:
        """On a thread, since a socket's timeout bounds neither a name's look-up nor a trickle."""
        replies: list[tuple[int, bytes] | str] = []

        def request() -> None:
            try:
                replies.append(self._send(form))
            except Exception as error:
                replies.append(_describe(error))

        thread = threading.Thread(target=request, name="uplift-prometheus", daemon=True)
        thread.start()
        thread.join(DEADLINE_S)
        reply = replies[0] if replies else _describe(TimeoutError())
        if isinstance(reply, str):
            raise self._failure(reply)
        return reply

    def _send(self, form: str) -> tuple[int, bytes] | str:
        """The status and the body, or what is wrong with the reply."""
        url, headers = f"{self.address}/api/v1/query", {"Accept": "application/json"}
        if self._authorization:
            headers["Authorization"] = self._authorization
        if len(form) <= LONGEST_GET:
            request = Request("GET", url, headers, params=form)
        else:
            headers["Content-Type"] = "application/x-www-form-urlencoded"
            request = Request("POST", url, headers, data=form)
        trusted = ssl.get_default_verify_paths()  # the system's authorities, or SSL_CERT_FILE
        verify = trusted.cafile or trusted.capath or True
        body, deadline = bytearray(), monotonic() + DEADLINE_S
        # Unlike a Session, a bare adapter knows no redirects, proxy settings or .netrc.
        with (
            closing(HTTPAdapter()) as adapter,
            adapter.send(
                request.prepare(), stream=True, timeout=DEADLINE_S, verify=verify
            ) as reply,
        ):
            for chunk in reply.iter_content(2**14):
                body += chunk
                if len(body) > MOST_BYTES:
                    most = f"{MOST_BYTES // 2**20} MiB"
                    return f"sent more than {most}: choose fewer workers with --label"
                if monotonic() > deadline:
                    raise TimeoutError
        return reply.status_code, bytes(body)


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


def _describe(error: BaseException) -> str:
    """An error's own words may quote what the server sent, so only the system's are used."""
    while module_of(type(error)).startswith(("requests.", "urllib3.")) and error.__context__:
        error = error.__context__
    if isinstance(error, TimeoutError):
        return f"gave no answer within {DEADLINE_S:g} s"
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"has a certificate that is not trusted ({error.verify_message}): see SSL_CERT_FILE"
    if isinstance(error, ssl.SSLError):
        return "could not agree on TLS: check whether the address should begin with http://"
    if isinstance(error, OSError) and error.strerror:
        return f"cannot be reached ({error.strerror})"
    return f"broke off, or does not speak HTTP ({type(error).__name__})"
