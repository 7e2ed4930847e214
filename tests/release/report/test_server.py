import threading

import httpx2
import pytest

from quant_pipeline.release.report.server import VARIABLE, listen, report_link
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.store.artifacts import Store
from tests.servers import free_port


@pytest.fixture
def link(tmp_path, monkeypatch):
    def make(out):
        (out / "report.html").write_text("<pre><!--folder-->serve</pre>")
        (out / "weights.html").write_text("Private.")
        return Outcome()

    monkeypatch.setenv(VARIABLE, f"http://127.0.0.1:{free_port()}")
    store = Store(str(tmp_path / "a <store>"))
    with listen() as server:
        assert server.server_address[0] == "127.0.0.1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield report_link(store, store.build("report", {}, make))
        server.shutdown()


def get(url, **headers):
    return httpx2.get(url, headers=headers, trust_env=False)


def test_a_report_is_served_with_its_folder_as_text(link):
    page = get(link).text
    assert page.startswith("<pre>cd &#x27;/") and "a &lt;store&gt;/artifacts/report/" in page


def test_nothing_else_is(link):
    others = [link.replace("/report/", "/export/"), f"{link[:-5]}/weights.html", link[:-29]]
    assert {get(url).status_code for url in others} == {404}
    assert get(link, Host="example.invalid").status_code == 404
