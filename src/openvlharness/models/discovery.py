"""`serve.json`: the file in which model servers announce themselves, by served name.

    {"<served name>": {"<any id>": {"ip": "10.0.0.7", "port": "30001", ...}}}

The format is SpatialClaw's, so it has no version. Other keys of an entry are kept and ignored.
"""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from openvlharness.base import locks
from openvlharness.base.errors import ConfigError, UnavailableError
from openvlharness.base.files import read_text, write_atomically
from openvlharness.base.text import Json

LOCK_SECONDS = 60.0


def servers_in(file: Path) -> dict[str, list[str]]:
    """The base URLs under each name. A name with none is expected to get some."""
    return {
        name: sorted({url for entry in entries.values() if (url := _base_url(entry))})
        for name, entries in _read(file).items()
        if isinstance(entries, dict)
    }


@contextmanager
def editing(file: Path, name: str) -> Iterator[Json]:
    """The entries under `name`, to change in place. Servers start and stop at the same time."""
    file = file.expanduser()
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.with_name(f"{file.name}.lock").open("ab") as lock:
        deadline = time.monotonic() + LOCK_SECONDS
        while not locks.take(lock):
            if time.monotonic() > deadline:
                raise UnavailableError(f"{lock.name} stays locked; stop the process that holds it")
            time.sleep(0.05)
        listed = _read(file) if file.exists() and file.stat().st_size else {}
        if not isinstance(listed.get(name), dict):
            listed[name] = {}
        yield listed[name]
        write_atomically(file, json.dumps(listed, indent=2).encode() + b"\n", private=False)


def _read(file: Path) -> Json:
    try:
        listed = json.loads(read_text(file, ConfigError))
    except json.JSONDecodeError as error:
        raise ConfigError(f"{file}, line {error.lineno}: not valid JSON ({error.msg})") from None
    except RecursionError:
        listed = None
    if not isinstance(listed, dict):
        raise ConfigError(f"{file}: expected served names, each with its servers")
    return listed


def _base_url(entry: object) -> str | None:
    """One odd entry must not hide the others."""
    if not isinstance(entry, dict):
        return None
    host, port = str(entry.get("ip") or "").strip(" []"), str(entry.get("port")).strip()
    if not (re.fullmatch(r"[\w.:-]{1,253}", host, re.ASCII) and re.fullmatch(r"[0-9]{1,5}", port)):
        return None
    host = f"[{host}]" if ":" in host else host
    return f"http://{host}:{int(port)}/v1" if 0 < int(port) < 2**16 else None
