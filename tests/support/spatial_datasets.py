"""Tiny copies of the spatial datasets in their published layouts, built from tests/vectors."""

import csv
import io
import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow
import pyarrow.parquet
from PIL import Image

from tests.support import numbered_videos
from tests.support.hub import tar_bytes, zip_bytes
from tests.support.images import file_bytes

VECTORS = Path(__file__).parents[1] / "vectors"
FRAMES = 50


def read_vector_rows(name):
    lines = (VECTORS / f"{name}.jsonl").read_text("utf-8").splitlines()
    return [json.loads(line) for line in lines]


def picture_bytes(width=64):
    return file_bytes(Image.new("RGB", (width, 48), "teal"))


@cache
def clip_bytes():
    with TemporaryDirectory() as folder:
        return numbered_videos.write_numbered_video(Path(folder) / "clip.mp4", FRAMES).read_bytes()


def parquet_bytes(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


def jsonl_text(rows):
    return "\n".join(map(json.dumps, rows))


def delimited_text(rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0])
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def published_layout(name):
    """The repository's name, and its files."""
    rows = [
        {k: v for k, v in row.items() if k not in ("prediction", "expected_score")}
        for row in read_vector_rows(name)
    ]
    embedded = {"bytes": picture_bytes(), "path": "a.png"}

    def pictures(paths):
        return dict.fromkeys(paths, picture_bytes())

    def videos(template):
        return {template.format(**row): clip_bytes() for row in rows}

    def having(**cells):
        return [row | cells for row in rows]

    match name:
        case "erqa_spatial":
            return "FlagEval/ERQA", {
                "data/test-00000-of-00001.parquet": parquet_bytes(having(images=[embedded]))
            }
        case "mmsi":
            return "RunsenXu/MMSI-Bench", {
                "MMSI_Bench.parquet": parquet_bytes(having(images=[picture_bytes()] * 2))
            }
        case "mindcube":
            inside = pictures(f"data/{path}" for row in rows for path in row["images"])
            inside["data/raw/MindCube.jsonl"] = jsonl_text(rows)
            inside["data/raw/MindCube_tinybench.jsonl"] = jsonl_text(rows[:1])
            return "MLL-Lab/MindCube", {"data.zip": zip_bytes(inside)}
        case "sparbench":
            rows = having(image=[embedded])
            shards = {
                f"data/test-0000{n}-of-00004.parquet": rows[3 * n : 3 * n + 3] for n in range(4)
            }
            return "jasonzhango/SPAR-Bench", {
                path: parquet_bytes(part) for path, part in shards.items()
            }
        case "blink":
            files = {}
            for task in {row["sub_task"] for row in rows}:
                part = [
                    r for r in having(image_1=embedded, image_2=embedded) if r["sub_task"] == task
                ]
                for split in ("val", "test"):
                    files[f"{task.replace(' ', '_')}/{split}-00000-of-00001.parquet"] = (
                        parquet_bytes(part)
                    )
            return "BLINK-Benchmark/BLINK", files
        case "omni3d":
            inside = pictures(f"images/{row['image_filename']}" for row in rows)
            inside["annotations.json"] = json.dumps({"questions": rows})
            return "dmarsili/Omni3D-Bench", {"omni3d-bench.zip": zip_bytes(inside)}
        case "omnispatial":
            names = (f"{row['task_type']}/{row['id'].split('_')[0]}.png" for row in rows)
            inside = {"data.json": json.dumps(rows), **pictures(names)}
            inside = {f"OmniSpatial-test/{path}": data for path, data in inside.items()}
            return "qizekun/OmniSpatial", {"OmniSpatial-test.zip": zip_bytes(inside)}
        case "spbench":
            names = (f"{row['scene_name']}/{image}" for row in rows for image in row["images"])
            tables = {
                "SPBench-SI.parquet": parquet_bytes(rows[:6]),
                "SPBench-MV.parquet": parquet_bytes(rows[6:]),
            }
            return "hongxingli/SPBench", tables | {"images.zip": zip_bytes(pictures(names))}
        case "viewspatial":
            names = (path.partition("/")[2] for row in rows for path in row["image_path"])
            files = {
                "ViewSpatial-Bench.json": json.dumps(rows),
                "val2017.zip": zip_bytes(pictures(names)),
            }
            return "lidingm/ViewSpatial-Bench", files
        case "spatialtree":
            rows[1]["video"] = ["videos/1.mp4", "videos/never-opened.mp4"]
            media = pictures(path for row in rows for path in row["image"]) | {
                "videos/1.mp4": clip_bytes()
            }
            return "LongfeiLi/SpatialTree-Bench", {
                "annotations_plain.parquet": parquet_bytes(rows)
            } | media
        case "vsibench" | "vsibench_unbiased":
            table = (
                {"test.jsonl": jsonl_text(rows)}
                if name == "vsibench"
                else {"test_debiased.parquet": parquet_bytes(rows)}
            )
            scenes = videos("{dataset}/{scene_name}.mp4")
            return "nyu-visionx/VSI-Bench", table | {
                f"{source}.zip": zip_bytes(
                    {p: d for p, d in scenes.items() if p.startswith(f"{source}/")} | {"notes": ""}
                )
                for source in ("arkitscenes", "scannet", "scannetpp")
            }
        case "vstibench":
            packed = tar_bytes(videos("{video_path}"), "gz")
            return "Journey9ni/vstibench", {"test.json": json.dumps(rows), "ScanNet.tar.gz": packed}
        case "osibench":
            return "HarmlessSR07/OSI-Bench", {"data.parquet": parquet_bytes(rows)} | videos(
                "{file_name}"
            )
        case "dsibench":
            files = {}
            for aug in ("std", "reverse", "hflip", "reverse_hflip"):
                files[f"metadatas/{aug}.csv"] = delimited_text(rows)
                files |= videos(f"videos/{aug}/{{relative_path}}")
            return "Viglong/DSI-Bench", files
        case "paibench":
            table = {"data/test-00000-of-00001.parquet": parquet_bytes(rows)}
            return "shi-labs/physical-ai-bench-understanding", table | videos("{video_path}")
        case "mmsivideo":
            rows[0] |= {
                "ori_question": "Is <image> left of <image>?",
                "ref_images": ["q/a.png", "q/b.png"],
                "frames_list": rows[0]["frames_list"] * 2,
                "video_list": rows[0]["video_list"] * 2,
            }
            frames = (f"frames/{f}" for row in rows for each in row["frames_list"] for f in each)
            return "rbler/MMSI-Video-Bench", {
                "mmsivideo.json": json.dumps(rows),
                "frames.zip": zip_bytes(pictures(frames)),
                "ref_images.zip": zip_bytes(pictures(["ref_images/q/a.png", "ref_images/q/b.png"])),
                "videos.zip": b"never needed",
            }
        case "cvbench":
            packed = zip_bytes(videos("CVBench/{video_1}") | videos("CVBench/{video_2}"))
            return "Dongyh35/CVBench", {
                "data/test-00000-of-00001.parquet": parquet_bytes(rows),
                "CVBench.zip": packed,
            }
        case "perceptioncomp":
            return "hrinnnn/PerceptionComp", {"questions.json": json.dumps(rows)} | videos(
                "data/{video_id}.mp4"
            )
        case "videomme":
            listed = list(videos("data/{videoID}.mp4").items())
            return "lmms-lab/Video-MME", {
                "videomme/test-00000-of-00001.parquet": parquet_bytes(rows),
                "videos_chunked_01.zip": zip_bytes(dict(listed[:5])),
                "videos_chunked_02.zip": zip_bytes(dict(listed[5:])),
            }
        case "videommev2":
            files = {
                "test.parquet": parquet_bytes(rows),
                "videos/001.zip": zip_bytes(videos("{video_id}.mp4")),
            }
            return "MME-Benchmarks/Video-MME-v2", files
