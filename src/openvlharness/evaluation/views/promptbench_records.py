"""A data set's rows as the JSON lines that MAS-PromptBench writes."""

from __future__ import annotations

from pathlib import Path

from openvlharness.base.files import atomic_file
from openvlharness.base.json_text import to_json
from openvlharness.base.text import Json
from openvlharness.evaluation.results import Result, Verdict, total_usage
from openvlharness.evaluation.store import Store


def write_records(folder: Path, path: Path) -> None:
    """`folder` is the data set's, in a run."""
    with Store(folder) as store, atomic_file(path) as file:
        for result, verdict in store.refresh().results():
            file.write(to_json(_record(result, verdict)) + b"\n")


def _record(result: Result, verdict: Verdict | None) -> Json:
    usage, grade = total_usage(result.usage), verdict.grade if verdict else None
    return {
        "id": result.id,
        "question": result.question,
        "gold": result.gold,
        "prediction": grade.read if grade else None,
        "reply": result.prediction,
        "score": grade.score if grade else None,
        **(grade.details if grade else {}),
        "latency_s": result.seconds,
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.tokens,
        "n_llm_calls": usage.calls,
        "n_tool_calls": sum(result.tools.values()),
        "error": f"{result.status}: {result.error}" if result.failed else None,
        **result.team,
    }
