"""Each spatial dataset in its published layout: the rows of its vector, with real media."""

import csv
import io
import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow
import pyarrow.parquet
from PIL import Image

from tests.support import clips
from tests.support.hub import tarred, zipped
from tests.support.images import file_bytes

VECTORS = Path(__file__).parents[1] / "vectors"
FRAMES = 50


def vector(name):
    lines = (VECTORS / f"{name}.jsonl").read_text("utf-8").splitlines()
    return [json.loads(line) for line in lines]


def picture(width=64):
    return file_bytes(Image.new("RGB", (width, 48), "teal"))


@cache
def clip():
    with TemporaryDirectory() as folder:
        return clips.counting(Path(folder) / "clip.mp4", FRAMES).read_bytes()


def parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


def jsonl(rows):
    return "\n".join(map(json.dumps, rows))


def delimited(rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0])
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def layout(name):
    """The repository's name, and its files."""
    rows = [
        {k: v for k, v in row.items() if k not in ("prediction", "expected_score")}
        for row in vector(name)
    ]
    embedded = {"bytes": picture(), "path": "a.png"}

    def pictures(paths):
        return dict.fromkeys(paths, picture())

    def videos(template):
        return {template.format(**row): clip() for row in rows}

    def having(**cells):
        return [row | cells for row in rows]

    match name:
        case "erqa_spatial":
            return "FlagEval/ERQA", {
                "data/test-00000-of-00001.parquet": parquet(having(images=[embedded]))
            }
        case "mmsi":
            return "RunsenXu/MMSI-Bench", {
                "MMSI_Bench.parquet": parquet(having(images=[picture()] * 2))
            }
        case "mindcube":
            inside = pictures(f"data/{path}" for row in rows for path in row["images"])
            inside["data/raw/MindCube.jsonl"] = jsonl(rows)
            inside["data/raw/MindCube_tinybench.jsonl"] = jsonl(rows[:1])
            return "MLL-Lab/MindCube", {"data.zip": zipped(inside)}
        case "sparbench":
            rows = having(image=[embedded])
            shards = {
                f"data/test-0000{n}-of-00004.parquet": rows[3 * n : 3 * n + 3] for n in range(4)
            }
            return "jasonzhango/SPAR-Bench", {path: parquet(part) for path, part in shards.items()}
        case "blink":
            files = {}
            for task in {row["sub_task"] for row in rows}:
                part = [
                    r for r in having(image_1=embedded, image_2=embedded) if r["sub_task"] == task
                ]
                for split in ("val", "test"):
                    files[f"{task.replace(' ', '_')}/{split}-00000-of-00001.parquet"] = parquet(
                        part
                    )
            return "BLINK-Benchmark/BLINK", files
        case "omni3d":
            inside = pictures(f"images/{row['image_filename']}" for row in rows)
            inside["annotations.json"] = json.dumps({"questions": rows})
            return "dmarsili/Omni3D-Bench", {"omni3d-bench.zip": zipped(inside)}
        case "omnispatial":
            names = (f"{row['task_type']}/{row['id'].split('_')[0]}.png" for row in rows)
            inside = {"data.json": json.dumps(rows), **pictures(names)}
            inside = {f"OmniSpatial-test/{path}": data for path, data in inside.items()}
            return "qizekun/OmniSpatial", {"OmniSpatial-test.zip": zipped(inside)}
        case "spbench":
            names = (f"{row['scene_name']}/{image}" for row in rows for image in row["images"])
            tables = {
                "SPBench-SI.parquet": parquet(rows[:6]),
                "SPBench-MV.parquet": parquet(rows[6:]),
            }
            return "hongxingli/SPBench", tables | {"images.zip": zipped(pictures(names))}
        case "viewspatial":
            names = (path.partition("/")[2] for row in rows for path in row["image_path"])
            files = {
                "ViewSpatial-Bench.json": json.dumps(rows),
                "val2017.zip": zipped(pictures(names)),
            }
            return "lidingm/ViewSpatial-Bench", files
        case "spatialtree":
            rows[1]["video"] = ["videos/1.mp4", "videos/never-opened.mp4"]
            media = pictures(path for row in rows for path in row["image"]) | {
                "videos/1.mp4": clip()
            }
            return "LongfeiLi/SpatialTree-Bench", {
                "annotations_plain.parquet": parquet(rows)
            } | media
        case "vsibench" | "vsibench_unbiased":
            table = (
                {"test.jsonl": jsonl(rows)}
                if name == "vsibench"
                else {"test_debiased.parquet": parquet(rows)}
            )
            scenes = videos("{dataset}/{scene_name}.mp4")
            return "nyu-visionx/VSI-Bench", table | {
                f"{source}.zip": zipped(
                    {p: d for p, d in scenes.items() if p.startswith(f"{source}/")} | {"notes": ""}
                )
                for source in ("arkitscenes", "scannet", "scannetpp")
            }
        case "vstibench":
            packed = tarred(videos("{video_path}"), "gz")
            return "Journey9ni/vstibench", {"test.json": json.dumps(rows), "ScanNet.tar.gz": packed}
        case "osibench":
            return "HarmlessSR07/OSI-Bench", {"data.parquet": parquet(rows)} | videos("{file_name}")
        case "dsibench":
            files = {}
            for aug in ("std", "reverse", "hflip", "reverse_hflip"):
                files[f"metadatas/{aug}.csv"] = delimited(rows)
                files |= videos(f"videos/{aug}/{{relative_path}}")
            return "Viglong/DSI-Bench", files
        case "paibench":
            table = {"data/test-00000-of-00001.parquet": parquet(rows)}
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
                "frames.zip": zipped(pictures(frames)),
                "ref_images.zip": zipped(pictures(["ref_images/q/a.png", "ref_images/q/b.png"])),
                "videos.zip": b"never needed",
            }
        case "cvbench":
            packed = zipped(videos("CVBench/{video_1}") | videos("CVBench/{video_2}"))
            return "Dongyh35/CVBench", {
                "data/test-00000-of-00001.parquet": parquet(rows),
                "CVBench.zip": packed,
            }
        case "perceptioncomp":
            return "hrinnnn/PerceptionComp", {"questions.json": json.dumps(rows)} | videos(
                "data/{video_id}.mp4"
            )
        case "videomme":
            listed = list(videos("data/{videoID}.mp4").items())
            return "lmms-lab/Video-MME", {
                "videomme/test-00000-of-00001.parquet": parquet(rows),
                "videos_chunked_01.zip": zipped(dict(listed[:5])),
                "videos_chunked_02.zip": zipped(dict(listed[5:])),
            }
        case "videommev2":
            files = {
                "test.parquet": parquet(rows),
                "videos/001.zip": zipped(videos("{video_id}.mp4")),
            }
            return "MME-Benchmarks/Video-MME-v2", files
