"""Helpers that run code as another operating-system user, which needs root."""

import json
import os
import subprocess
import sys

import pytest

OTHER_UID = 54321
needs_root = pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0, reason="needs root on Linux, to change user id"
)

# The imports come first, since the other account may be unable to read Python's own files.
PRELUDE = f"""
import encodings.idna, http.client, json, os, socket, ssl, sys, urllib.parse
os.setgroups([]); os.setgid({OTHER_UID}); os.setuid({OTHER_UID})
given = json.load(sys.stdin)
"""
STATUS = """
url, body, headers = given
parts = urllib.parse.urlsplit(url)
connection = http.client.HTTPConnection(parts.netloc, timeout=60)
connection.request("POST" if body else "GET", url.partition(parts.netloc)[2], body, headers)
print(connection.getresponse().status)
"""
READABLE = """
def opens(path):
    try:
        open(path, "rb").close()
    except PermissionError:
        return False
    return True
print(json.dumps([path for path in given if opens(path)]))
"""


def as_other_account(script, given=None, cwd=None):
    """What `script` prints, as JSON. It finds its input in `given`."""
    command = [sys.executable, "-IS", "-c", PRELUDE + script]
    ended = subprocess.run(
        command, input=json.dumps(given), text=True, capture_output=True, cwd=cwd
    )
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout)


def status_for_other_account(url, body=None, headers=None):
    return as_other_account(STATUS, [url, body and json.dumps(body), headers or {}])


def readable_by_other_account(folder):
    """Its files that the other account can open from inside `folder`, knowing their names."""
    files = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    return set(as_other_account(READABLE, files, cwd=folder))
