from tests.hub.test_models import NEEDED
from tests.support.http import Http, serve_http


def test_named_weights_are_downloaded_but_not_loaded_and_no_server_is_called(hub, tmp_path):
    calls = []
    hub.refusal = "acme/gone", 404, "RepoNotFound"
    with serve_http(lambda received: calls.append(received) or Http(500)) as url:
        tools = {"grounding": {"backend": "detr"}, "text_search": {"backend": "serper_text_search"}}
        backends = {
            "detr": {"model": "acme/gone", "device": "cpu"},
            "ocr": {"server_url": url},
            "depth_estimation": {"model": "acme/tiny", "device": "cpu"},  # its files are no model
            "folder_search": {"folder": str(tmp_path), "model": "acme/tiny", "device": "cpu"},
        }
        config = {
            "capabilities": {"tools": tools | dict.fromkeys(["ocr", "depth", "image_search"])},
            "services": {
                "client": {"base_url": url},
                "models": {"main": {"name": "m", "base": url}},
                "tools": backends,
            },
        }
        status, found = hub.ovl("fetch", config)
    assert (status, calls, sorted(hub.downloads())) == (1, [], sorted(NEEDED))
    assert found["depth"] == found["image_search"] == ("ok", "has acme/tiny")
    assert found["main"][0] == found["ocr"][0] == "ok"
    assert found["grounding"][0] == "FAILED"
    assert "cannot download acme/gone" in found["grounding"][1]


def test_default_weights_are_optional_but_the_model_and_named_ones_are_not(hub):
    hub.refusal = "/api/", 403, "Forbidden"
    status, found = hub.ovl(
        "fetch", {"services": {"tools": {"depth_estimation": {"model": "a/b"}}}}
    )
    assert (status, found["orchestrator"][0], found["depth"][0]) == (1, "FAILED", "FAILED")
    for subject, name in {"grounding": "detr", "masks": "sam-vit"}.items():
        assert found[subject][0] == "warning"
        assert name in found[subject][1]
