"""Servers that are not there, slow, refusing or confused; and secrets, which stay secret."""

import base64
import threading
import traceback
from urllib.parse import parse_qs, urlsplit

import pytest
from monitored import answering, free_ports, until

from uplift_nb import UpliftError
from uplift_nb._frontends.commands import magic_parser
from uplift_nb._frontends.notebook import cluster
from uplift_nb._monitoring import prometheus, promql
from uplift_nb._monitoring.prometheus import Prometheus

SECRET = "s3cr3t-t0ken"


def vector(*result):
    return {"status": "success", "data": {"resultType": "vector", "result": list(result)}}


@pytest.fixture(autouse=True)
def token(monkeypatch, capsys, caplog):
    monkeypatch.setenv("UPLIFT_NB_PROMETHEUS_TOKEN", SECRET)
    caplog.set_level(0)
    yield
    assert SECRET not in "".join(capsys.readouterr()) + caplog.text


def failure(address, labels=(), seconds=0):
    with pytest.raises(UpliftError) as caught:
        cluster.watch(address, labels, seconds)
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    (line,) = str(caught.value).splitlines()
    return line


def test_nobody_listens():
    address = f"127.0.0.1:{free_ports(1)[0]}"
    line = failure(f"http://me:{SECRET}@{address}/")
    assert line == f"Prometheus at http://{address} cannot be reached (Connection refused)."


@pytest.mark.parametrize(
    ("status", "body", "words"),
    [
        (401, SECRET.encode(), "refused the credentials (HTTP 401)"),
        (503, SECRET.encode(), "answered with HTTP 503"),
        (404, b"", "check the port and the path"),
        (200, b"<html>Log in</html>", "did not answer as Prometheus does"),
        (200, b"[" * 100_000, "did not answer as Prometheus does"),
        (200, [1], "did not answer as Prometheus does"),
        (200, vector({"metric": 3}), "did not answer as Prometheus does"),
        (422, {"status": "error", "error": f"bad\n\x1b[2J{SECRET}"}, "(HTTP 422): bad [2J***."),
    ],
    ids=range(8),
)
def test_refusals(status, body, words):
    with answering(lambda handler: handler.send(status, body)) as server:
        assert words in failure(server.where)


def test_a_server_that_wants_credentials(monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login me password unasked")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.delenv("UPLIFT_NB_PROMETHEUS_TOKEN")
    with answering(lambda handler: handler.send(401)) as server:
        assert "set UPLIFT_NB_PROMETHEUS_TOKEN" in failure(server.where)
    assert "Authorization" not in server.requests[0].headers


def test_a_server_that_does_not_speak_http():
    with answering(lambda handler: handler.wfile.write(f"{SECRET}\r\n".encode())) as server:
        assert "does not speak HTTP" in failure(server.where)


def test_a_server_that_does_not_speak_tls(monkeypatch):
    monkeypatch.setattr(prometheus, "DEADLINE_S", 2)
    with answering(lambda handler: None) as server:
        line = failure(f"https://{server.where}")
    assert "TLS" in line or "no answer" in line  # it may still wait for the end of a line
    until(lambda: "uplift-prometheus" not in [thread.name for thread in threading.enumerate()])


@pytest.mark.parametrize("start", [b"", b"HTTP/1.0 200 OK\r\nX: ", b"HTTP/1.0 200 OK\r\n\r\n"])
def test_silence_and_trickles_end_at_the_deadline(monkeypatch, start):
    def trickle(handler):
        handler.wfile.write(start)
        while not handler.server.ending.wait(0.02):
            handler.wfile.write(start[-1:] and b" ")

    monkeypatch.setattr(prometheus, "DEADLINE_S", 0.3)
    with answering(trickle) as server:
        assert failure(server.where).endswith("gave no answer within 0.3 s.")
    until(lambda: "uplift-prometheus" not in [thread.name for thread in threading.enumerate()])


@pytest.mark.parametrize("status", [b"200 OK", b"302 Found\r\nLocation: /"])
def test_an_endless_reply_is_cut_off(status):
    def flood(handler):
        handler.wfile.write(b"HTTP/1.0 %b\r\n\r\n" % status)
        while True:
            handler.wfile.write(b" " * 2**20)

    with answering(flood) as server:
        assert "more than 32 MiB" in failure(server.where)


def test_neither_a_redirect_nor_a_proxy_is_followed(monkeypatch):
    with answering(lambda handler: handler.send(200, vector())) as other:
        monkeypatch.setenv("http_proxy", f"http://{other.where}")
        there = f"http://{other.where}/?{SECRET}"
        with answering(lambda handler: handler.send(307, Location=there)) as server:
            assert "redirects (HTTP 307)" in failure(server.where)
    assert not other.requests


def test_credentials_reach_the_server(capsys):
    with answering(lambda handler: handler.send(200, vector())) as server:
        cluster.watch(f"{server.where}/prefix/", ["job=a"], 0)
        cluster.watch(f"http://me:{SECRET}%2F@{server.where}", [], 0)
    bearer, basic = (request.headers["Authorization"] for request in server.requests)
    assert bearer == f"Bearer {SECRET}"
    assert base64.b64decode(basic.removeprefix("Basic ")).decode() == f"me:{SECRET}/"
    assert urlsplit(server.requests[0].path).path == "/prefix/api/v1/query"
    shown = capsys.readouterr().out
    assert shown.count("No workers yet") == 2 and SECRET not in shown


@pytest.mark.parametrize(
    "address",
    [
        *("", "http://", "ftp://127.0.0.1", "http://[::1", "127.0.0.1:0", "127.0.0.1:99999"),
        *(f"127.0.0.1/?token={SECRET}", f"127.0.0.1:{SECRET}", f"127.0.0.1:1/{SECRET}@127.0.0.1"),
    ],
)
def test_malformed_addresses(address):
    assert "must be like" in failure(address)


@pytest.mark.parametrize("before", [[], ["cluster", "stray"]])
def test_the_parser_does_not_repeat_a_password(before):
    with pytest.raises(UpliftError, match=r"127\.0\.0\.1") as caught:
        magic_parser().parse_args([*before, f"http://me:{SECRET}@127.0.0.1"])
    assert SECRET not in str(caught.value)


def test_malformed_options(monkeypatch):
    with answering(lambda handler: handler.send(200, vector())) as server:
        for label in ("job", "=a", 'a"}=b', "__name__=up"):
            assert "--label takes NAME=VALUE" in failure(server.where, [label])
        for seconds in (-1, float("nan"), float("inf")):
            assert "--seconds" in failure(server.where, [], seconds)
        monkeypatch.setenv("UPLIFT_NB_PROMETHEUS_TOKEN", f"{SECRET}\nX: y")
        assert "the token alone" in failure(server.where)
    assert not server.requests


def one_worker(handler):
    if "uplift_nb_worker_info" not in parse_qs(urlsplit(handler.path).query)["query"][0]:
        return handler.send(500)
    labels = {"instance": "a:1", "host": "a"}
    series = ({"metric": {**labels, promql.TAG: k}, "value": [0, "1"]} for k in ("seen", "age"))
    return handler.send(200, vector(*series))


def test_a_later_failure_keeps_the_last_figures_until_an_interrupt(monkeypatch, capsys):
    rests = []

    def rest(seconds):
        rests.append(seconds)
        if len(rests) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(cluster, "sleep", rest)
    with answering(lambda h: h.send(503) if rests else one_worker(h)) as server:
        cluster.watch(server.where, [], None)
    first, last = capsys.readouterr().out.split("\n\n")
    assert "no step yet" in first and "No figures of nodes" in first
    assert "HTTP 503. These figures are from" in last and "no step yet" in last


def test_no_secret_goes_to_another_machine_over_plain_http(monkeypatch):
    """Making the client contacts nobody."""
    with pytest.raises(UpliftError, match="plain HTTP") as raised:
        Prometheus("http://me:hunter2@prometheus.invalid:9090")
    assert "hunter2" not in str(raised.value)
    monkeypatch.setenv("UPLIFT_NB_PROMETHEUS_TOKEN", "hunter2")
    for address in ("prometheus.invalid", "http://192.0.2.1", "http://localhost.invalid"):
        with pytest.raises(UpliftError, match="plain HTTP"):
            Prometheus(address)
    for address in ("https://prometheus.invalid", "http://localhost", "http://[::1]:9090"):
        assert Prometheus(address).address == address
