import hashlib
import json
import os
import socket
import time
import urllib.request
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from openvlharness.backends.web import publishers
from openvlharness.backends.web.publishers import PublishError, upload_name
from openvlharness.builders.web import build_publisher
from openvlharness.config.tools import PublisherSection
from tests.support.http import Http


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    """Cloud clients have addresses built in. A look-up of one is stopped, and fails the test."""
    strays, look_up = [], socket.getaddrinfo

    def guarded(host, *arguments, **options):
        if host != "127.0.0.1":
            strays.append(host)
            raise socket.gaierror("tests stay on loopback")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    yield
    assert strays == []


@pytest.fixture
def s3(monkeypatch, tmp_path):
    boto3, moto = pytest.importorskip("boto3"), pytest.importorskip("moto.server")
    for name, value in {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
        "IMAGE_UPLOAD_PROVIDER": "s3",
        "AWS_S3_BUCKET_NAME": "pictures",
    }.items():
        monkeypatch.setenv(name, value)
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = "http://{}:{}".format(*server.get_host_and_port())
    client = boto3.Session(region_name="us-east-1").client("s3", endpoint_url=url)
    client.create_bucket(Bucket="pictures")
    yield client, url
    server.stop()


async def test_an_s3_compatible_store_is_sent_no_checksum(s3, start_server):
    received = []
    url = start_server(lambda request: received.append(request) or Http(200))
    await build_publisher(PublisherSection(endpoint_url=url)).publish(b"first")
    assert received[-1].method == "PUT"
    assert not [name for name in received[-1].headers if "checksum" in name.lower()]


async def test_publishes_to_s3(s3, monkeypatch):
    client, endpoint = s3
    url = await build_publisher(PublisherSection(endpoint_url=endpoint)).publish(b"first")
    assert url.startswith(f"{endpoint}/pictures/tool-uploads/{upload_name(b'first')}?")
    assert dict(parse_qsl(urlsplit(url).query))["X-Amz-Expires"] == "3600"
    with urllib.request.urlopen(url) as reply:
        assert (reply.headers["Content-Type"], reply.read()) == ("image/jpeg", b"first")

    def keys():
        listed = client.list_objects_v2(Bucket="pictures")["Contents"]
        return {item["Key"].removeprefix("tool-uploads/") for item in listed}

    client.put_object(Bucket="pictures", Key="tool-uploads/theirs.jpg", Body=b"not ours")
    await build_publisher(PublisherSection(endpoint_url=endpoint)).publish(b"second")
    assert keys() == {"theirs.jpg", upload_name(b"first"), upload_name(b"second")}
    monkeypatch.setattr(publishers, "URL_TTL_SECONDS", 0)
    await build_publisher(PublisherSection(endpoint_url=endpoint)).publish(b"third")
    assert keys() == {"theirs.jpg", upload_name(b"third")}

    with pytest.raises(PublishError, match=r"s3://absent .*NoSuchBucket"):
        await build_publisher(PublisherSection(endpoint_url=endpoint, bucket="absent")).publish(
            b"first"
        )


async def test_publishes_to_gcs(start_server, monkeypatch, tmp_path):
    pytest.importorskip("google.cloud.storage")
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import padding, rsa

    old, fresh, received = upload_name(b"old"), upload_name(b"fresh"), []

    def storage(request):
        path = urlsplit(request.path).path
        if path == "/token":
            return Http(200, {"access_token": "granted", "expires_in": 3600})
        if not request.headers.get("Authorization", "").startswith("Bearer "):
            return Http(401, {"error": {"message": "Anonymous caller"}})
        received.append((request.method, unquote(path), request.body))
        ages = {old: "2020-01-01T00:00:00", fresh: time.strftime("%FT%T", time.gmtime())}
        items = [{"name": f"tool-uploads/{n}", "updated": f"{t}.000Z"} for n, t in ages.items()]
        return Http(200, {"items": items} if request.method == "GET" else {})

    monkeypatch.setattr(BaseHTTPRequestHandler, "do_DELETE", lambda it: it.do_GET(), raising=False)
    endpoint, key = start_server(storage), rsa.generate_private_key(65537, 2048)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    account = {
        "type": "service_account",
        "project_id": "test",
        "client_email": "publisher@test.example",
        "private_key": key.private_bytes(*form, serialization.NoEncryption()).decode(),
        "token_uri": f"{endpoint}/token",
    }
    (tmp_path / "key.json").write_text(json.dumps(account))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    monkeypatch.setenv("GCS_BUCKET_NAME", "pictures")
    url = urlsplit(
        await build_publisher(PublisherSection(endpoint_url=endpoint)).publish(b"a picture")
    )

    (upload,) = [body for method, _, body in received if method == "POST"]
    assert b"a picture" in upload
    assert b"image/jpeg" in upload
    deleted = [path for method, path, _ in received if method == "DELETE"]
    assert deleted == [f"/storage/v1/b/pictures/o/tool-uploads/{old}"]

    # The signature, checked as Google's guide to V4 signing says that the service does.
    query = dict(parse_qsl(url.query))
    assert url.path == f"/pictures/tool-uploads/{upload_name(b'a picture')}"
    assert query["X-Goog-Expires"] == "3600"
    signed = "&".join(sorted(pair for pair in url.query.split("&") if "Signature=" not in pair))
    request = f"GET\n{url.path}\n{signed}\nhost:{url.netloc}\n\nhost\nUNSIGNED-PAYLOAD"
    scope = query["X-Goog-Credential"].partition("/")[2]
    digest = hashlib.sha256(request.encode()).hexdigest()
    text = f"GOOG4-RSA-SHA256\n{query['X-Goog-Date']}\n{scope}\n{digest}".encode()
    signature = bytes.fromhex(query["X-Goog-Signature"])
    key.public_key().verify(signature, text, padding.PKCS1v15(), hashes.SHA256())
