"""The files of `--save-raw-trace`."""

from __future__ import annotations

from pathlib import Path

import orjson

from openvlharness.api.raw_trace import TraceError, raw_trace
from openvlharness.base.files import write_atomically
from openvlharness.base.json_text import to_json
from openvlharness.evaluation.asking import Asking

FOLDER = "raw_traces"
SUMMARY = "_summary.json"


def raw_trace_files(asking: Asking, name: str, model: str) -> dict[str, bytes]:
    """By path. An outage gets none, since its row is asked again."""
    row = {"task_id": asking.result.id, "model_name": model}
    if asking.result.status == "unavailable":
        return {}
    try:
        trace = raw_trace(asking.answer, name)
    except TraceError as error:
        return {f"{FOLDER}/errors/{name}.json": to_json(row | {"error": error.as_json()})}
    files = {f"{FOLDER}/images/{file}": data for file, data in trace.images.items()}
    return files | {f"{FOLDER}/{name}.json": to_json(row | {"messages": trace.messages})}


def summarise_raw_traces(dataset: Path) -> None:
    """A row that was asked twice keeps only the later of its trace and its error."""
    if not (folder := dataset / FOLDER).is_dir():
        return
    for error in list(folder.glob("errors/*.json")):
        if (trace := folder / error.name).exists():
            min(error, trace, key=lambda path: path.stat().st_mtime_ns).unlink()
    failures = [orjson.loads(path.read_bytes()) for path in sorted(folder.glob("errors/*.json"))]
    exported = sum(path.name != SUMMARY for path in folder.glob("*.json"))
    summary = {
        "total_records": exported + len(failures),
        "exported_records": exported,
        "failed_records": len(failures),
        "failure_details": [{"task_id": each["task_id"], **each["error"]} for each in failures],
    }
    write_atomically(folder / SUMMARY, to_json(summary, indent=True))
