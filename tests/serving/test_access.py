import pytest
import requests

import serve
from xihe.base.errors import UserError
from xihe.serving.access import key_for


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_another_address_needs_a_key(monkeypatch, host):
    monkeypatch.setattr("xihe.serving.server.listen", lambda *_: pytest.fail("it would have listened"))
    monkeypatch.setenv("XIHE_API_KEY", " ")
    with pytest.raises(UserError, match="needs an API key"):
        serve.main(serve.Options(host=host))
    monkeypatch.setenv("XIHE_API_KEY", "sesame")
    assert key_for(host) == "sesame"


def test_loopback_needs_no_key_and_a_key_must_fit_a_header(monkeypatch):
    monkeypatch.delenv("XIHE_API_KEY", raising=False)
    assert [key_for(host) for host in (serve.Options().host, "localhost", "::1")] == [None] * 3
    monkeypatch.setenv("XIHE_API_KEY", "芝麻")
    with pytest.raises(UserError, match="ASCII"):
        key_for("localhost")


def test_with_a_key_every_api_route_asks_for_it(start):
    server = start(key="sesame")
    for route in ("GET models", "GET models/xihe", "POST completions", "POST chat/completions"):
        method, path = route.split()
        for given in (None, "Bearer sesam", "Bearer sésame", "Basic sesame"):
            response = requests.request(method, f"{server.url}/v1/{path}", headers={"Authorization": given})
            assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
    assert server.client.models.retrieve("xihe", extra_headers={"Host": "lab.example"}).id == "xihe"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Host": "[::1]:9"}, 200),
        ({"Origin": "https://site.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:9", "Origin": "http://localhost:8"}, 403),
        ({"Host": "site.example:9", "Origin": "http://site.example:9"}, 403),
        ({"Host": "127.0.0.1.site.example"}, 403),
    ],
)
def test_without_a_key_other_sites_are_refused(server, headers, status):
    response = requests.post(f"{server.url}/v1/completions", json={"prompt": "a", "max_tokens": 1}, headers=headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers
