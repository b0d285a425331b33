import json
import random

import pytest

from openvlharness.base.errors import InputError, MediaError, UnavailableError
from openvlharness.benchmarks.benchmark import Attempt, GradedRow
from openvlharness.benchmarks.spatial.catalogue import benchmarks
from openvlharness.config.schema import RowSelection
from openvlharness.evaluation.spec import select_rows
from openvlharness.media.image import Image
from openvlharness.media.video import Video
from tests.support import spatial_datasets
from tests.support.hub import zip_bytes
from tests.support.spatial_datasets import (
    VECTORS,
    jsonl_text,
    parquet_bytes,
    picture_bytes,
    published_layout,
    read_vector_rows,
)

# The first row's id, and its numbers of images and videos.
FIRST = {
    "erqa_spatial": ("ERQA_100", 1, 0),
    "mmsi": ("100", 2, 0),
    "mindcube": ("among_group100_q0_1", 2, 0),
    "sparbench": ("100", 1, 0),
    "blink": ("val_Counting_100", 2, 0),
    "omni3d": ("100", 1, 0),
    "omnispatial": ("Dynamic_Reasoning_Manipulation_100_0", 1, 0),
    "spbench": ("SI_100", 8, 0),
    "viewspatial": ("0", 1, 0),
    "spatialtree": ("100", 1, 0),
    "vsibench": ("100", 0, 1),
    "vsibench_unbiased": ("100", 0, 1),
    "vstibench": ("100", 0, 1),
    "osibench": ("100", 0, 1),
    "dsibench": ("std__row_000000", 0, 1),
    "paibench": ("0", 0, 1),
    "mmsivideo": ("question_0100", 2, 2),
    "cvbench": ("100", 0, 2),
    "perceptioncomp": ("100", 0, 1),
    "videomme": ("100-1", 0, 1),
    "videommev2": ("101-1", 0, 1),
}
CATALOGUE = benchmarks()


@pytest.fixture
def load_rows(hub, resources):
    async def rows_of(name, **changed):
        repo, files = published_layout(name)
        hub.page = 1000
        hub.add(
            repo, {k: v for k, v in (files | changed.get("files", {})).items() if v is not None}
        )
        benchmark = CATALOGUE[name].with_settings({})
        return benchmark, await benchmark.rows(resources)

    return rows_of


@pytest.fixture
def ask(load_rows, resources):
    async def question(name, position=0, **changed):
        benchmark, rows = await load_rows(name, **changed)
        return await benchmark.question(rows[position], resources)

    return question


def fetched_paths(hub):
    return {path.split("/", 6)[6] for _, path in hub.asked if "/resolve/" in path}


def test_all_21_benchmarks_have_fixtures():
    assert set(FIRST) == set(CATALOGUE)
    assert len(FIRST) == 21


@pytest.mark.parametrize("name", FIRST)
async def test_the_published_files_load_and_score_as_the_test_vector(name, load_rows, resources):
    benchmark, rows = await load_rows(name)
    questions = {row.id: await benchmark.question(row, resources) for row in rows}
    assert (
        len(questions)
        == len(rows)
        == len(read_vector_rows(name)) * (4 if name == "dsibench" else 1)
    )
    first, pictures, videos = FIRST[name]
    kinds = [type(part) for part in questions[first].parts]
    assert (kinds.count(Image), kinds.count(Video)) == (pictures, videos)
    assert all(question.images[-1].pixels().height == 48 for question in questions.values())
    assert all(benchmark.labels(row) and benchmark.gold(row) for row in rows)
    json.dumps([row.cells for row in rows])

    given = read_vector_rows(name) * 4
    if name == "blink":  # it is read folder by folder
        given = [next(each for each in given if each["idx"] == row.id) for row in rows]
    graded = [
        GradedRow(row, attempt, await benchmark.scorer.grade(row, attempt, resources))
        for row, attempt in zip(rows, (Attempt(each["prediction"]) for each in given), strict=False)
    ]
    expected = json.loads((VECTORS / f"{name}.expected.json").read_text())["score"]
    assert benchmark.scorer.summarise(graded).score == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "position", "ending"),
    [
        ("vsibench", 0, "there?\n\nAnswer with one number, without units."),
        ("vsibench", -1, "right option.\nA. left\nB. right\nC. front\nD. back"),
        ("dsibench", 0, "A. Moving forward\nB. Moving backward\nC. Moving left\nD. Moving right"),
        ("spatialtree", 0, "\nI. above\nJ. below\nK. level"),
        ("mmsi", 0, "D: Back\n\nAnswer with the letter of the right option."),
        ("cvbench", -1, "both videos?\n\nAnswer Yes or No."),
        ("perceptioncomp", 0, "\nD. back\nE. front-left"),
    ],
)
async def test_question_wording(ask, name, position, ending):
    assert (await ask(name, position)).text.endswith(ending)


async def test_a_sampled_frame_number_is_mapped_to_the_video_frame(ask):
    # round((11 - 1) / (32 - 1) * (50 - 1)) is 16, at 25 frames a second
    text = (await ask("vstibench", -1)).text
    assert "Frame 11 of 32 is the video's frame 16, at 0.64 s." in text


async def test_listed_frames_are_timed_and_reference_images_are_named(ask, hub):
    question = await ask("mmsivideo")
    assert "Is [reference image #1] left of [reference image #2]?" in question.text
    assert [frame.origin.seconds for frame in question.parts[1].frames] == [0, 0.5]
    assert "videos.zip" not in fetched_paths(hub)


async def test_erqas_images_stand_at_their_offsets(ask):
    row = read_vector_rows("erqa_spatial")[0] | {"question": "Is  left of ? A. Yes. B. No."}
    row |= {"images": [picture_bytes(64), picture_bytes(80)], "visual_indices": [3, 12]}
    parts = (
        await ask("erqa_spatial", files={"data/test-00000-of-00001.parquet": parquet_bytes([row])})
    ).parts
    assert [getattr(part, "width", part) for part in parts[:4]] == ["Is ", 64, " left of ", 80]


@pytest.mark.parametrize(
    ("name", "needed"),
    [
        ("vsibench", {"test.jsonl", "scannet.zip"}),
        ("osibench", {"data.parquet", "0100.mp4"}),
        ("videomme", {"videomme/test-00000-of-00001.parquet", "videos_chunked_01.zip"}),
    ],
)
async def test_only_what_a_row_needs_is_downloaded_and_only_once(ask, hub, name, needed):
    await ask(name)
    assert fetched_paths(hub) == needed
    hub.asked.clear()
    await ask(name)
    assert hub.asked == []


@pytest.mark.parametrize("name", ["mindcube", "blink", "cvbench", "videommev2", "dsibench"])
async def test_a_copy_of_the_repository_needs_no_hub(name, resources, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    benchmark = CATALOGUE[name].with_settings({})
    for path, data in published_layout(name)[1].items():
        (file := resources.folder / benchmark.entry.folder / path).parent.mkdir(
            parents=True, exist_ok=True
        )
        file.write_bytes(data.encode() if isinstance(data, str) else data)
    before = set(resources.folder.rglob("*"))
    for _ in range(2):
        assert (await benchmark.question((await benchmark.rows(resources))[-1], resources)).images
    assert before <= set(resources.folder.rglob("*"))


async def test_with_no_copy_and_no_hub_the_error_says_where_to_put_one(resources, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(UnavailableError, match=r"put its files in .*VSI-Bench"):
        await CATALOGUE["vsibench"].rows(resources)


async def test_a_row_with_a_missing_image_is_kept_and_fails_alone(load_rows, resources):
    first = read_vector_rows("viewspatial")[0]["image_path"][0].partition("/")[2]
    benchmark, rows = await load_rows(
        "viewspatial", files={"val2017.zip": zip_bytes({first: picture_bytes()})}
    )
    assert len(rows) == 10
    with pytest.raises(MediaError, match=r"has no val2017/000000000163\.jpg; put it in"):
        await benchmark.question(rows[-1], resources)
    assert (await benchmark.question(rows[0], resources)).images


@pytest.mark.parametrize(
    ("path", "complaint"),
    [("../../secret.mp4", "leads out of"), ("/secret.mp4", "leads out of"), (None, "no image")],
)
async def test_a_row_cannot_name_a_file_outside_or_none(ask, tmp_path, path, complaint):
    (tmp_path / "secret.mp4").write_bytes(spatial_datasets.clip_bytes())
    rows = [read_vector_rows("vstibench")[0] | {"video_path": path}]
    with pytest.raises(InputError, match=complaint):
        await ask("vstibench", files={"test.json": json.dumps(rows)})


async def test_a_fallback_table_and_a_missing_part_get_notices(load_rows):
    tiny = zip_bytes(
        {"data/raw/MindCube_tinybench.jsonl": jsonl_text(read_vector_rows("mindcube")[:2])}
    )
    benchmark, rows = await load_rows("mindcube", files={"data.zip": tiny})
    assert len(rows) == 2
    assert "MindCube_tinybench.jsonl is read" in benchmark.notices[0]
    benchmark, rows = await load_rows("spbench", files={"SPBench-MV.parquet": None})
    assert len(rows) == 6
    assert "lacks MV" in benchmark.notices[0]


async def test_ids_are_distinct_and_a_wrong_table_is_named(load_rows):
    _, rows = await load_rows(
        "vsibench", files={"test.jsonl": jsonl_text(read_vector_rows("vsibench")[:1] * 2)}
    )
    assert [row.id for row in rows] == ["100", "100~2"]
    with pytest.raises(InputError, match=r"test\.json: it lacks 1 column, 'ground_truth'"):
        await load_rows("vstibench", files={"test.json": '[{"question": "?"}]'})


async def test_sampling_matches_spatialclaw_across_parts(load_rows):
    benchmark, rows = await load_rows("dsibench")
    ids = [
        f"{aug}__row_{n:06}"
        for aug in ("std", "reverse", "hflip", "reverse_hflip")
        for n in range(10)
    ]
    random.Random(42).shuffle(ids)
    chosen = select_rows(
        benchmark, rows, RowSelection(num_examples=7, shuffle=True, draw="shuffle")
    )
    assert {row.id for row in chosen} == set(ids[:7])


async def test_groups_are_sampled_and_filtered_whole(load_rows):
    table = [
        row | {"level": "3" if n == 3 else None}
        for n, row in enumerate(read_vector_rows("videommev2"))
    ]
    benchmark, rows = await load_rows("videommev2", files={"test.parquet": parquet_bytes(table)})
    assert [row.id for row in select_rows(benchmark, rows, RowSelection(category="3"))] == [
        f"101-{n}" for n in (1, 2, 3, 4)
    ]
    drawn = select_rows(benchmark, rows, RowSelection(num_examples=6, shuffle=True, draw="shuffle"))
    assert (len(drawn), len({row.text("video_id") for row in drawn})) == (8, 2)
