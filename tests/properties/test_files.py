"""Tables and settings: what was written is read back, and a spoilt file is refused in words."""

import csv
import json
from contextlib import suppress

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from openvlharness.base.errors import InputError
from openvlharness.benchmarks.tables import read_table
from openvlharness.config.documents import preset_path, read_document, read_prompts, write_prompts
from openvlharness.config.load import load_config
from openvlharness.config.team import load_role_set
from openvlharness.config.variables import read_dotenv
from tests.support.mutations import mutated_documents
from tests.support.parser_inputs import mutated_texts

COLUMNS = ("question", "answer")
WRITTEN = st.text(
    st.sampled_from("ab ,;\t\"'\n#:-\\é€猫") | st.characters(categories=("L", "N", "P"))
).filter(lambda text: text and text == text.strip())
ROLES = {
    "about": "Count.",
    "roles": {
        "looker": {"prompt": "Look.", "tools": ["zoom"], "max_iterations": 2},
        "critic": None,
    },
    "sequential": {"members": {"looker": 1, "critic": 2}},
    "centralized": {"members": ["looker", "critic"], "max_turns": 4},
}
FILES = {
    "rows.csv": 'question,answer\n"How many, in all?",3\nWhich?,"a ""b"""\n',
    "rows.tsv": "question\tanswer\nHow many?\t3\n",
    "rows.json": '[{"question": "How many?", "answer": 3}, {"question": "?", "answer": [1]}]',
    "rows.jsonl": '{"question": "How many?", "answer": 3}\n{"question": "?", "answer": "a"}\n',
    "config.yaml": "agent: &a {max_iterations: 3, seed: 1}\nteam:\n  topology: single\n",
    "config.json": '{"agent": {"max_iterations": 3}, "team": {"topology": "single"}}',
    "prompts.yaml": "format_version: 1\nprompts:\n  solver: |\n    Look twice.\n",
    "keys.env": 'export A="b \\"c\\"" # d\nB=\'${A}\'\nC=${A:-e}\n',
}
READERS = {
    "rows": lambda path: list(read_table(path, required_columns=COLUMNS, lenient=True)),
    "config": load_config,
    "prompts": read_prompts,
    "keys": read_dotenv,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@given(
    st.lists(st.tuples(WRITTEN, WRITTEN), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_a_table_is_read_as_it_was_written(folder, rows, delimiter, encoding, end):
    with (folder / "written.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter, lineterminator=end).writerows([COLUMNS, *rows])
    read = READERS["rows"](folder / "written.csv")
    assert [tuple(row.cells[column] for column in COLUMNS) for row in read] == rows


@given(st.text(st.characters(codec="utf-8")).filter(str.strip), st.sampled_from(["yaml", "json"]))
def test_a_prompt_is_read_as_it_was_written(folder, prompt, suffix):
    write_prompts(folder / f"written.{suffix}", {"solver": prompt})
    assert read_prompts(folder / f"written.{suffix}") == {"solver": prompt}


@pytest.mark.parametrize("name", FILES)
@given(data=st.data())
def test_an_edited_file_is_read_or_refused_by_name(folder, name, data):
    path, read = folder / name, READERS[name.partition(".")[0]]
    path.write_text(FILES[name])
    assert read(path)
    path.write_text(data.draw(mutated_texts(FILES[name])), errors="replace")
    try:
        read(path)
    except InputError as error:
        refusal = str(error)
    else:
        return
    assert name in refusal


@pytest.mark.parametrize("preset", ["local", "qwen3_8b_paper", "gpt5_paper", "promptbench"])
@given(data=st.data())
def test_any_value_in_a_configuration_is_taken_or_refused(preset, data):
    text = json.dumps(read_document(preset_path(preset))).replace("${", "http://127.0.0.1/{")
    whole = load_config(json.loads(text)).model_dump(mode="json", exclude_none=True)
    with suppress(InputError):
        assert (
            load_config(
                data.draw(mutated_documents(json.loads(text)) | mutated_documents(whole))
            ).format_version
            == 1
        )


@given(mutated_documents(ROLES))
def test_any_value_in_a_role_set_is_taken_or_refused(folder, roles):
    assert load_role_set(ROLES).roles
    (folder / "roles.yaml").write_text(yaml.safe_dump(roles))
    with suppress(InputError):
        assert load_role_set(folder / "roles.yaml").format_version == 1
