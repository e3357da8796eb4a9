"""Tests `fvflow serve` behind nginx, with the configuration that the guide gives."""

import json
import shutil
import subprocess
from urllib.parse import urlsplit

import psutil
import pytest
from playwright.sync_api import expect
from websockets.sync.client import connect

from flows.cli.serve import _listening
from flows.settings import ServeSettings
from tests.support.browser import assert_first_screen_says, at_both_widths, log_in
from tests.support.commands import printed_by
from tests.support.deployments import Server, fvflow_serve
from tests.support.footage import curate, film, rows_of, shot
from tests.support.manual import code_below
from tests.support.processes import EMBEDDED, marked
from tests.support.s3 import free_port, wait_until
from tests.support.web import http_status
from tests.support.webhooks import create_webhook_block, webhook_receiver

HOST = "127.0.0.2"  # on loopback, and yet not the default
NGINX_CONFIG = """
daemon off;
user root;  # ignored for other users. In a user namespace, its default of nobody does not exist
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    server { listen 127.0.0.1:PORT; LOCATION }
}
"""


@pytest.fixture(scope="module")
def proxied(tmp_path_factory):
    """A client that goes through nginx. Its `public_url` is the proxy's, and `direct` is the server itself."""
    if not shutil.which("nginx"):
        pytest.skip("nginx is not installed")
    folder = tmp_path_factory.mktemp("proxy")
    port = free_port()
    public_url = f"http://127.0.0.1:{port}"
    with fvflow_serve(folder, EMBEDDED, ["--host", HOST, "--public-url", f"{public_url}/"]) as direct:
        upstream = direct.url.removesuffix("/api").replace("127.0.0.1", HOST)
        location = code_below("docs/guides/prefect.md", "Behind a proxy", "nginx")
        location = location.replace("http://127.0.0.1:4200", upstream)
        (folder / "nginx.conf").write_text(NGINX_CONFIG.replace("PORT", str(port)).replace("LOCATION", location))
        server = Server(f"{public_url}/api", direct.password)
        server.public_url = public_url
        server.direct = direct
        with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
            try:
                wait_until(server.is_deployed, 30)
                yield server
            finally:
                nginx.terminate()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "body"), [("/api/deployments/filter", b"{}"), ("/reports/private.html", None), ("/pages/", None)]
)
def test_password_is_needed_through_the_proxy(proxied, path, body):
    (proxied.direct.state / "reports/private.html").write_text("captions")
    assert http_status(proxied.public_url + path, body=body) == 401
    assert http_status(proxied.public_url + path, proxied.headers, body) == 200


@pytest.mark.slow
def test_websocket_works_through_the_proxy(proxied):
    with connect(f"{proxied.url.replace('http', 'ws')}/events/out", subprotocols=["prefect"], proxy=None) as websocket:
        websocket.send(json.dumps({"type": "auth", "token": proxied.password}))
        assert json.loads(websocket.recv())["type"] == "auth_success"


@pytest.mark.slow
def test_server_listens_only_on_its_host_and_on_loopback(proxied):
    sockets = [each for process in marked(proxied.direct.mark) for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1", HOST}


@pytest.mark.slow
def test_notification_of_a_deployment_links_to_the_public_address(proxied, tmp_path):
    with webhook_receiver() as webhook:
        create_webhook_block(proxied, "team", webhook.port)
        run = proxied.start("verify", {"output_dir": tmp_path, "notify": "custom-webhook/team"})
        assert proxied.ended(run)["type"] == "FAILED"
    (message,) = webhook.messages
    assert message["text"].endswith(f"{proxied.public_url}/runs/flow-run/{run}")


@pytest.mark.browser
def test_browser_watches_a_run_and_judges_clips_through_the_proxy_alone(page, proxied, tmp_path):
    addresses = set()
    page.on("request", lambda request: addresses.add(urlsplit(request.url).netloc))
    proxied.ui = f"{proxied.public_url}/v2"
    proxied.state = proxied.direct.state
    log_in(page, proxied)

    run = proxied.start("verify", {"output_dir": tmp_path})
    assert proxied.ended(run)["type"] == "FAILED"
    page.goto(f"{proxied.public_url}/runs/flow-run/{run}")  # as a notification has it
    assert_first_screen_says(page, "is not an fvflow dataset", "proxy-failed", tmp_path)

    film(tmp_path / "in/a.mp4", shot(1), shot(2))
    curate(tmp_path / "in", tmp_path / "out")
    page.goto(f"{proxied.public_url}/pages")  # which is redirected
    page.get_by_label("Folder").fill(str(tmp_path / "out"))
    page.get_by_role("button", name="Open").click()
    page.get_by_role("link", name="Kept 2").click()
    for number, _ in enumerate(at_both_widths(page, "proxy-sheet", tmp_path)):
        card = page.locator(".judged").nth(number)
        card.get_by_role("button", name="Drop").click()
        expect(card.locator(".badge")).to_have_text("dropped by you")
    assert [row["keep"] for row in rows_of(tmp_path / "out")] == ["false", "false"]
    assert addresses - {""} == {urlsplit(proxied.public_url).netloc}


@pytest.mark.parametrize("host", [None, "127.0.0.1"])
def test_server_listens_only_on_loopback_by_default(host):
    with _listening(ServeSettings(port=free_port(), host=host)) as listeners:
        assert [listener.getsockname()[0] for listener in listeners] == ["127.0.0.1"]


@pytest.mark.parametrize(
    ("flag", "value", "remedy"),
    [("--host", "team.example", "give an IP address"), ("--public-url", "https://team.example/fvflow", "with no path")],
)
def test_wrong_address_is_refused(flag, value, remedy):
    assert remedy in printed_by("serve", flag, value, status=2)["error"]
