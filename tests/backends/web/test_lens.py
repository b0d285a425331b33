import os
import subprocess
import sys
import time
import urllib.error
import urllib.request

import pytest
from PIL import ExifTags, Image

from openvlharness.backends.web import serper as serper_module
from openvlharness.backends.web.publishers import URL_TTL_SECONDS, UploadFolder, upload_name
from openvlharness.base.errors import ConfigError
from tests.support.http import Http, closed_port
from tests.support.images import BLUE, GREEN, RED, draw_red_blue_halves, file_bytes, is_near_colour
from tests.support.providers import call_reply, request_images, zoom_reply

MATCH = call_reply("Image_Search_Tool", image_id="input_image_1")


@pytest.fixture(scope="module")
def image_host(tmp_path_factory):
    """Run the image host's documented command in a subprocess."""
    folder = tmp_path_factory.mktemp("host") / "uploads"
    command = ["-m", "openvlharness.services.image_host", "--dir", str(folder), "--port", "0"]
    with subprocess.Popen([sys.executable, *command], stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            assert line.startswith("image host listening on http://127.0.0.1:")
            yield {"provider": "local", "folder": str(folder), "public_base_url": line.split()[-1]}
        finally:
            process.terminate()
    assert process.returncode == 0


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(
        serper_module, "LENS_RETRY_WAITS", (0,) * len(serper_module.LENS_RETRY_WAITS)
    )


def http_get(url, **headers):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, headers=headers)) as reply:
            return reply.status, reply.headers["Content-Type"], reply.read()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, None, None


def test_a_crop_is_published_searched_for_and_compared(
    run_tool_calls, start_server, serper, image_host, tmp_path
):
    site = start_server({"/p": Http(200, file_bytes(Image.new("RGB", (64, 64), GREEN)))})
    match = {"title": "Tarn", "link": "https://example.org/t", "thumbnailUrl": f"{site}/p"}

    def lens(body):
        (tmp_path / "fetched.jpg").write_bytes(http_get(body["url"])[2])
        return {"organic": [{"title": "No picture"}, match, {**match, "title": "The same page"}]}

    server = serper({"organic": []}, lens)
    settings = {**server.settings, "publisher": image_host, "allowed_hosts": ["127.0.0.1"]}
    calls = (
        zoom_reply(700, 100, 900, 900),
        call_reply("Image_Search_Tool", image_id="tool_generated_image_1"),
    )
    run = run_tool_calls(*calls, replies=[{"kept_indices": [1]}], serper_image_search=settings)
    assert run.text.startswith("[Image Search — Visual Matches]\n\n1. Tarn\n")
    assert "Image: [tool_generated_image_2]" in run.text
    assert run.results[-1].data["matches"] == [{"title": "Tarn", "url": "https://example.org/t"}]
    assert is_near_colour(Image.open(tmp_path / "fetched.jpg").getpixel((5, 5)), BLUE)
    query, candidate = request_images(run.auxiliary.requests[0])
    assert is_near_colour(query.getpixel((5, 5)), BLUE)
    assert is_near_colour(candidate.getpixel((5, 5)), GREEN)

    assert run_tool_calls(*calls, replies=["no JSON"], serper_image_search=settings).degraded == [
        "summarize"
    ]
    assert len(server.requests) == 2


def test_the_published_copy_has_no_location_metadata(run_tool_calls, serper, image_host, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N"}
    server = serper({"organic": [{"title": "Tarn"}]})
    photo = file_bytes(draw_red_blue_halves(), "JPEG", exif=exif)
    run_tool_calls(
        MATCH, photo=photo, serper_image_search={**server.settings, "publisher": image_host}
    )
    (tmp_path / "copy").write_bytes(http_get(server.requests[0][1]["url"])[2])
    with Image.open(tmp_path / "copy") as copy:
        assert is_near_colour(copy.getpixel((5, 5)), RED)
        assert not copy.getexif()


def test_no_matches_is_distinguished_from_an_unreachable_image(
    run_tool_calls, start_server, serper, image_host
):
    server = serper({"organic": []})
    tunnel_s_own_page = start_server(lambda _: Http(200, b"<html>Click to continue</html>"))
    with closed_port() as nowhere:
        for url in (nowhere, tunnel_s_own_page):
            publisher = {**image_host, "public_base_url": url}
            run = run_tool_calls(
                MATCH, serper_image_search={**server.settings, "publisher": publisher}
            )
            assert "QUERY IMAGE NOT REACHABLE" in run.text
            assert run.degraded == ["image_host"]
    run = run_tool_calls(MATCH, serper_image_search={**server.settings, "publisher": image_host})
    assert "NO VISUAL MATCHES" in run.text
    assert (run.degraded, len(server.requests)) == (["search"], 12)
    server.script[:] = [{"organic": [{"title": "Tarn"}]}]
    assert (
        "Tarn"
        in run_tool_calls(
            MATCH, serper_image_search={**server.settings, "publisher": image_host}
        ).text
    )


def test_a_failed_upload_shows_on_the_answer(run_tool_calls, serper, image_host, tmp_path):
    (tmp_path / "file").touch()
    server, publisher = serper({}), {**image_host, "folder": str(tmp_path / "file")}
    run = run_tool_calls(MATCH, serper_image_search={**server.settings, "publisher": publisher})
    assert "INPUT FAILED" in run.text
    assert (run.degraded, server.requests) == (["image_host"], [])


def test_the_image_host_serves_only_unexpired_uploads(image_host):
    folder, url = UploadFolder(image_host["folder"]), image_host["public_base_url"]
    name = folder.write(b"picture")
    assert http_get(f"{url}/health")[0] == 200
    assert http_get(f"{url}/{name}", Host="tunnel.example") == (200, "image/jpeg", b"picture")

    (folder.path / "notes.jpg").write_bytes(b"private")
    (folder.path / upload_name(b"link")).symlink_to(folder.path / "notes.jpg")
    for path in (
        "",
        "notes.jpg",
        upload_name(b"link"),
        upload_name(b"absent"),
        f"..%2Fuploads%2F{name}",
    ):
        assert http_get(f"{url}/{path}")[0] == 404

    then = time.time() - URL_TTL_SECONDS - 1
    for path in (name, "notes.jpg"):
        os.utime(folder.path / path, (then, then))
    assert http_get(f"{url}/{name}")[0] == 404
    folder.write(b"another")
    assert not (folder.path / name).exists()
    assert (folder.path / "notes.jpg").exists()


def test_a_shared_folder_with_other_files_keeps_its_mode(tmp_path):
    (site := tmp_path / "site").mkdir()
    site.chmod(0o755)
    (site / "index.html").touch()
    host = UploadFolder(site)
    host.prepare()
    assert host.read(UploadFolder(site).write(b"picture")) == b"picture"
    assert [path.stat().st_mode & 0o777 for path in (site, host.path)] == [0o755, 0o700]


def test_the_upload_directory_is_private_and_not_a_symlink(tmp_path):
    UploadFolder(tmp_path / "own").prepare()
    assert (tmp_path / "own").stat().st_mode & 0o777 == 0o700
    (tmp_path / "link").symlink_to(tmp_path / "own")
    with pytest.raises(ConfigError, match="it is a link"):
        UploadFolder(tmp_path / "link").write(b"picture")
