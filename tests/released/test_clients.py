"""A client that was written against a release's server keeps working."""

import pytest

from .recording import routes
from .serving import outline, serving
from .snapshots import losses, read


@pytest.fixture(scope="module")
def client(release):
    with serving(release / "model") as client:
        yield client


def test_routes_answer_in_the_same_form(release, client):
    old = read(release / "server.json")
    assert losses(old["get"], {route: outline(client.get(route)) for route in old["get"]}) == []
    for route, post in old["post"].items():
        for form, fields in {"whole": {}, "streamed": {"stream": True}, "refused": {"model": "another"}}.items():
            assert losses(post[form], outline(client.post(route, json=post["body"] | fields)), where=route) == []


def test_every_field_is_still_accepted(release, client):
    old = read(release / "server.json")
    for route, post in old["post"].items():
        additions = [{name: old["values"][name]} for name in post["fields"]]
        additions += [{"options": {name: old["values"][name]}} for name in post["options"]]
        assert [one for one in additions if not client.post(route, json=post["body"] | one).is_success] == [], route
        assert client.post(route, json=post["body"] | {"no_such_field": 1}).status_code == 400


def test_every_field_of_today_can_be_recorded_for_the_next_release(client):
    for route, kind in routes.GENERATING.items():
        body, _ = routes.request_of(route, kind)
        assert client.post(route, json=body).is_success, route
