"""Serve stored reports, and nothing else, so that the Dagster UI can link to them."""

import html
import os
import re
import shlex
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from quant_pipeline.errors import Refusal
from quant_pipeline.fs import files
from quant_pipeline.fs.digests import value_digest
from quant_pipeline.fs.home import home
from quant_pipeline.store.artifacts import Artifact, Store
from quant_pipeline.store.releases import Release

VARIABLE = "QUANT_PIPELINE_REPORT_URL"
LOOPBACK = ("127.0.0.1", "localhost")
FILE = "report.html"
ADDRESS = re.compile(r"/([0-9a-f]{24})/(release|report)/([0-9a-f]{24})\.html$")
# This range is below Linux's ephemeral ports.
FIRST_PORT, PORTS = 20000, 10000


def base_url() -> str:
    """Return the server's URL. The default port depends only on the home folder, so links last."""
    text = os.environ.get(VARIABLE, "").strip().rstrip("/")
    if text and not re.fullmatch(r"https?://[\w.-]+(:[1-9]\d{0,3}|:[1-5]\d{4})?(/[\w./-]*)?", text):
        raise Refusal(f"{VARIABLE} is no base URL.", "Write it like http://host:3001.")
    return text or f"http://{LOOPBACK[0]}:{_own_port()}"


def report_link(store: Store, report: Artifact | Release) -> str:
    """Return a report's URL, and record its store so that the server can find it."""
    name = value_digest(store.url)
    files.write_note(home() / "stores" / name, store.url)  # A run may have had its own --store.
    return f"{base_url()}/{name}/{report.stage}/{report.key}.html"


def listen() -> ThreadingHTTPServer:
    """Bind the server to loopback, or to all interfaces if the base URL names another host."""
    base = urlsplit(base_url())
    host, port = LOOPBACK[0] if base.hostname in LOOPBACK else "", base.port or _own_port()
    try:
        return ThreadingHTTPServer((host, port), _Reports)
    except OSError as error:
        cause = f"Port {port}, for reports, can't be used: {os.strerror(error.errno or 0)}."
        raise Refusal(
            cause, f"Stop what has it, or set {VARIABLE}=http://127.0.0.1:PORT."
        ) from None


def _own_port() -> int:
    return FIRST_PORT + int(value_digest(str(home())), 16) % PORTS


class _Reports(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        # Reject other Host headers, or a DNS rebinding attack could read the reports.
        host = re.sub(r":\d+$", "", self.headers.get("Host", "")).lower()
        address = ADDRESS.search(urlsplit(self.path).path)
        is_ours = host in (*LOOPBACK, urlsplit(base_url()).hostname)
        if not (page := is_ours and address and _page(*address.groups())):
            return self.send_error(404, "No such report", "`gc` may have removed it")
        self.send_response(200)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.send_header("Content-Length", str(len(page)))
        self.end_headers()
        self.wfile.write(page)
        return None

    def log_message(self, *_: object) -> None:
        pass


def _page(store_name: str, stage: str, key: str) -> bytes | None:
    """Read a stored report, and insert the command that enters its folder.

    The file can't contain its own path, because its folder is named after a hash of its content.
    """
    try:
        store = Store(files.read_json(home() / "stores" / store_name))
        if not (folder := store.url_of(stage, key)):
            return None
        page = (files.locate(folder) / FILE).read_bytes()
    except (Refusal, OSError):
        return None
    enter = f"cd {shlex.quote(folder)} && "
    if folder.startswith("s3://"):
        enter = f"{shlex.join(['aws', 's3', 'sync', folder, key])} && cd {key} && "
    return page.replace(b"<!--folder-->", html.escape(enter).encode())
