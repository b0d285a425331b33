import pytest

from openvlharness.base.download import DownloadError
from openvlharness.base.redact import REDACTED, redact_settings, redact_text
from openvlharness.config.load import load_config
from openvlharness.evaluation.identity import config_fingerprint, describe_differences

SECRET = "s3cr3t/+value"


@pytest.mark.parametrize(
    "settings",
    [
        {"headers": {"Authorization": f"Bearer {SECRET}"}},
        {"headers": {"X-API-Key": SECRET, "Proxy-Authorization": SECRET, "Cookie": SECRET}},
        {"servers": [{"key": SECRET}, ({"accessToken": SECRET},)]},
        {"aws_access_key_id": SECRET, "apikey": [SECRET], "db_passwd": SECRET},
        {"base": "http://a/v1,https://me:s3cr3t@pass@b/v1"},
        {"url": "https://b/search?q=1&api_key=s3cr3t&n=2"},
    ],
)
def test_no_secret_is_left_in_settings(settings):
    assert "s3cr3t" not in repr(redact_settings(settings))
    assert REDACTED in repr(redact_settings(settings))


def test_other_settings_are_kept():
    kept = {"max_tokens": 5, "return_token_ids": True, "key_frames": 3, "key": "EMPTY"}
    kept |= {"credentials_file": "a.json", "url": "https://b.org/@me/x?q=1", "mail": "a@b.org"}
    assert redact_settings(kept) == kept


def test_redacts_an_echoed_key_but_not_a_placeholder():
    said = redact_text(f"x: bad {SECRET} in /?k=s3cr3t%2F%2Bvalue", ["x", "", SECRET])
    assert said == f"x: bad {REDACTED} in /?k={REDACTED}"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:p@ss@b.org/a.png?sig=1#token=2", "https://b.org/a.png"),
        ("https://me:p/s?s@b.org/a.png", "https://b.org/a.png"),
        ("https://b.org:8443/@me/a@2x.png", "https://b.org:8443/@me/a@2x.png"),
    ],
)
def test_a_failed_download_shows_its_url_without_credentials(url, shown):
    assert str(DownloadError(url, "gone")) == f"{shown}: gone"


def test_run_fingerprint_omits_backend_keys_and_matches_older_runs(monkeypatch):
    monkeypatch.setattr("openvlharness.config.tools.plugin_backend_names", lambda: ["mine"])

    def capabilities(**options):
        return {"capabilities": {"tools": {"ocr": {"backend": "mine", "options": options}}}}

    stored = capabilities(apiKey=SECRET, url="https://me:s3cr3t@b.org", language="de")
    now = config_fingerprint(load_config(stored))
    assert "s3cr3t" not in repr(now)
    assert describe_differences(stored, now) == ""
    other = capabilities(apiKey=SECRET, url="https://me:s3cr3t@b.org", language="fr")
    assert "language was 'fr'" in describe_differences(other, now)


@pytest.mark.parametrize(
    "settings",
    [
        {"auth": "hunter22", "db_pwd": "hunter22"},
        {"headers": ["Authorization: Bearer hunter22", ("X-Api-Key", "hunter22")]},
        {"proxy": "http://me:a/b#hunter22@proxy:3128"},
        {"links": ["https://s/a?sv=1&sig=hunter22", "https://s/a?X-Amz-Signature=hunter22"]},
    ],
)
def test_redacts_secrets_in_unusual_places(settings):
    assert "hunter22" not in repr(redact_settings(settings))


def test_keeps_text_that_only_resembles_a_secret():
    settings = {"urls": ["http://h:80/a@b", "http://[::1]:80/a@b"], "headers": ["Accept: */*"]}
    assert redact_settings(settings) == settings
