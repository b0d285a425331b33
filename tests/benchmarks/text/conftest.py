from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from openvlharness.benchmarks.benchmark import Attempt
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.text.catalogue import benchmarks
from openvlharness.context import Context
from tests.support import text_tasks
from tests.support.text_tasks import no_task_variables, tiny_datasets  # noqa: F401


@pytest.fixture
def code_resources(resources):
    """Resources that allow code to run."""
    return replace(resources, allow_code=True)


@pytest.fixture
def text_benchmark(tiny_datasets):  # noqa: F811
    """Creates a text benchmark that reads its tiny test dataset."""
    return lambda name, **overrides: benchmarks()[name].with_settings(
        text_tasks.offline_settings(name, tiny_datasets) | overrides
    )


@pytest.fixture
def grade(text_benchmark, code_resources):
    """Grades a reply to a row, which may be given as its cells."""

    async def graded(name, row, reply, artefact=None, **settings):
        benchmark = text_benchmark(name, **settings)
        row = row if isinstance(row, Row) else benchmark.normalize_row(Row("", row), 0)
        return await benchmark.scorer.grade(row, Attempt(reply, artefact), code_resources)

    return graded


@pytest.fixture
def build_question(text_benchmark, code_resources):
    """Builds the question of a benchmark's one test row, or of the given cells."""

    async def question(name, cells=None, **settings):
        benchmark = text_benchmark(name, **settings)
        if cells:
            return await benchmark.question(
                benchmark.normalize_row(Row("", cells), 0), code_resources
            )
        (row,) = [
            row for row in await benchmark.rows(code_resources) if row.id == text_tasks.IDS[name]
        ]
        return await benchmark.question(row, code_resources)

    return question


@pytest.fixture
def open_workspace(build_question):
    """Opens a question's workspace, and gives it with a function that calls its tools by name."""

    @asynccontextmanager
    async def open_toolkit(*row, **settings):
        context = Context()
        async with (await build_question(*row, **settings)).toolkit.open(context) as workspace:

            async def use(name, /, **given):
                (tool,) = [tool for tool in workspace.tools if tool.name == name]
                args = tool.Args(**given) if hasattr(tool, "Args") else given
                return (await tool.run(args, context)).text

            yield workspace, use

    return open_toolkit
