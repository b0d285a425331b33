"""Reading one table in the many forms in which people and programs save it."""

import base64
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from openvlharness import InputError
from openvlharness.benchmarks.benchmark import BenchmarkResources
from openvlharness.benchmarks.custom.dataset import CustomDataset
from tests.support.http import Http, serve_http
from tests.support.images import file_bytes

HEADER = ["id", "question", "answer", "image"]
ROWS = [
    ["007", "What does the café charge?", "2.5", "pics/a.png"],
    ["8", "How many?", "3", "pics/b.png"],
]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
CLEAN = "".join(",".join(row) + "\n" for row in [HEADER, *ROWS])
EXPECTED = [("007", "What does the café charge?", "2.5", [40]), ("8", "How many?", "3", [50])]


def make_image(width):
    return file_bytes(Image.effect_noise((width, 40), 50))


@pytest.fixture
def read_dataset(tmp_path, runtime):
    (tmp_path / "pics").mkdir()
    for name, width in (("a", 40), ("b", 50)):
        (tmp_path / "pics" / f"{name}.png").write_bytes(make_image(width))

    async def rows_of(name, content=None, **settings):
        if content is not None:
            (tmp_path / name).write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        data, resources, seen = (
            CustomDataset(tmp_path / name).with_settings(settings),
            BenchmarkResources(runtime),
            [],
        )
        for row in await data.rows(resources):
            question = await data.question(row, resources)
            gold = data.scorer.rule_for(row).parse_gold(data.gold(row))
            seen.append((row.id, question.text, gold, [image.width for image in question.images]))
        return seen

    return rows_of


SAVED = {
    "clean.csv": CLEAN,
    "marked.csv": CLEAN.encode("utf-8-sig"),
    "wide.txt": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "western.csv": CLEAN.encode("cp1252"),
    "german.csv": CLEAN.replace(",", ";").replace("2.5", "2,5"),
    "headers.csv": CLEAN.replace("id,question,answer,image", " ID , Question,ANSWER ,Image"),
    "titled.csv": f"Shelf survey,,,\n\n{CLEAN},,,\n\n",
    "windows.csv": CLEAN.replace("pics/", ".\\pics\\"),
    "fenced.csv": f"Here it is:\n```csv\n{CLEAN}```\n",
    "list.json": json.dumps(RECORDS, indent=2).encode("utf-8-sig"),
    "wrapped.json": json.dumps({"data": RECORDS, "by": {"name": "Jo"}, "tags": ["a"]}),
    "lines.jsonl": "\r\n\r\n".join(map(json.dumps, RECORDS)),
}


@pytest.mark.parametrize("name", SAVED)
async def test_text_files(read_dataset, name):
    assert await read_dataset(name, SAVED[name]) == EXPECTED


async def test_a_workbook_with_a_title_and_real_numbers(read_dataset, tmp_path):
    book = openpyxl.Workbook()
    for row in [
        ["Survey"],
        [],
        HEADER,
        [*ROWS[0][:2], 2.5, ROWS[0][3]],
        [],
        [8, ROWS[1][1], 3, ROWS[1][3]],
    ]:
        book.active.append(row)
    book.save(tmp_path / "book.xlsx")
    assert await read_dataset("book.xlsx") == EXPECTED


async def test_parquet_with_images_as_the_hub_stores_them(read_dataset, tmp_path):
    rows = [
        r | {"image": {"bytes": make_image(w), "path": None}}
        for r, w in zip(RECORDS, (40, 50), strict=True)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "hub.parquet", row_group_size=1)
    assert await read_dataset("hub.parquet") == EXPECTED


async def test_a_list_of_a_path_base64_and_a_url(read_dataset):
    with serve_http(lambda _: Http(200, make_image(70))) as url:
        cell = ["pics/a.png", base64.b64encode(make_image(60)).decode(), f"{url}/c.png"]
        ((*_, widths),) = await read_dataset("one.jsonl", json.dumps(RECORDS[0] | {"image": cell}))
    assert widths == [40, 60, 70]


async def test_an_ambiguous_decimal_mark_is_resolved_by_the_setting(read_dataset):
    content = "question;answer\nHow heavy?;1.234\n"
    with pytest.raises(InputError, match=r"1\.234 on line 2 can be read in two ways"):
        await read_dataset("t.csv", content)
    assert [row[2] for row in await read_dataset("t.csv", decimal="comma")] == ["1234"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", CLEAN.replace("question", "prompt"), "lacks 1 column, 'question'; its columns"),
        ("t.csv", CLEAN.replace("\n8,", "\n007,"), "line 2 and line 3 have the same id"),
        ("t.csv", CLEAN.replace("How many?", ""), "line 3 has no question"),
        ("t.csv", CLEAN.replace("How many?", "How many, then?"), "line 3"),
        ("t.csv", CLEAN.replace("pics/", "photos/"), "none of its files exists"),
        ("t.csv", CLEAN[:-14], "may be cut off"),
        ("t.csv", "", "the file is empty"),
        ("t.csv", f"```\n{CLEAN}```\nAnything else?\n", "remove the ``` on line 5"),
        ("t.csv", "question,answer\n", "it has no rows"),
        ("t.jsonl", json.dumps(RECORDS[0]) + '\n{"id": ', "line 2"),
        ("t.jsonl", f"```json\n{json.dumps(RECORDS[0])}\n```", "line 1 has ```"),
        ("t.jsonl", f"// mine\n{json.dumps(RECORDS[0])}", "line 1 has a comment"),
        ("t.jsonl", '{"question": "A?",}', "comma after the last item"),
        ("t.jsonl", '{"question": "A?", "question": "B?"}', "has 'question' twice"),
        ("t.json", json.dumps({"data": RECORDS, "by": 1, "rows": RECORDS}), "second list, 'rows'"),
        ("t.json", json.dumps({"data": RECORDS}) * 2, "more follows the list of rows"),
        ("t.xlsx", CLEAN, "t.xlsx"),
        ("t.parquet", CLEAN, "t.parquet"),
        ("t.ods", CLEAN, "save the table as"),
    ],
)
async def test_a_malformed_file_gets_an_error_that_names_the_cause(
    read_dataset, name, content, cause
):
    with pytest.raises(InputError, match=cause):
        await read_dataset(name, content)


async def test_columns_that_are_not_used_are_named(read_dataset, tmp_path, runtime):
    (path := tmp_path / "t.csv").write_text("question,,image,back\nA?,x,pics/a.png,pics/b.png\n")
    await (data := CustomDataset(path)).rows(BenchmarkResources(runtime))
    assert "Column 2 is not read: it has no header (line 2)." in data.notices
    assert any("The files in 'back' are not sent" in notice for notice in data.notices)


@pytest.mark.parametrize("heading", ["photo", "File name"])
async def test_the_one_column_that_names_files_is_sent_whatever_its_heading(read_dataset, heading):
    assert await read_dataset("t.csv", CLEAN.replace("image", heading)) == EXPECTED


async def test_a_column_of_file_names_is_sent_only_if_it_is_clear_which(read_dataset):
    assert (await read_dataset("t.csv", "question,answer,source\nA?,1,gone.pdf\n"))[0][-1] == []
    with pytest.raises(InputError, match="'front' and 'back' all have files"):
        await read_dataset("u.csv", "question,front,back\nA?,pics/a.png,pics/b.png\n")


async def test_category_spellings_are_merged(tmp_path, runtime):
    spellings = "Café", "CAFÉ", "cafe\u0301.", "shop"
    (path := tmp_path / "t.csv").write_text(
        "question,category\n" + "".join(f"Q,{s}\n" for s in spellings)
    )
    rows = await (data := CustomDataset(path)).rows(BenchmarkResources(runtime))
    assert [data.labels(row)["category"] for row in rows[::-1]] == ["shop", *["Café"] * 3]
