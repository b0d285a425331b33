"""Every image, document and video of a folder gets a row, and the rest is named."""

import pytest
from PIL import Image

from openvlharness.benchmarks.benchmark import BenchmarkResources
from openvlharness.benchmarks.custom.dataset import CustomDataset


@pytest.fixture
def read_dataset(tmp_path, runtime):
    (tmp_path / "scans").mkdir()

    async def rows_of():
        data, resources = (
            CustomDataset(tmp_path / "scans", question="What?"),
            BenchmarkResources(runtime),
        )
        rows = await data.rows(resources)
        assert all([(await data.question(row, resources)).images for row in rows])
        return [row.id for row in rows], " ".join(data.notices)

    return rows_of


def save_image(path, kind="PNG"):
    path.parent.mkdir(exist_ok=True)
    Image.new("RGB", (32, 32), "teal").save(path, kind)


async def test_media_is_detected_by_content_not_suffix(read_dataset, tmp_path):
    files = {"a": "PNG", "b.dib": "BMP", "c.j2k": "JPEG2000", "d.pnm": "PPM", "e.bin": "PDF"}
    files |= {"f.jpg_large": "JPEG", "g.2024": "TIFF", "h.download": "WEBP"}
    for name, kind in files.items():
        save_image(tmp_path / "scans" / name, kind)
    save_image(tmp_path / "scans" / ".old.png")
    for name in ("notes.txt", ".DS_Store", "._a"):
        (tmp_path / "scans" / name).write_text("BMW P1 notes")
    (tmp_path / "scans" / "notes.txt").write_text("P1 2 is the plan")
    ids, notices = await read_dataset()
    assert ids == list(files)
    assert notices == (
        "Skipped 2 items: .old.png (hidden), notes.txt (not a supported image, PDF or video)."
    )


async def test_linked_folders_are_read_once(read_dataset, tmp_path):
    save_image(tmp_path / "scans" / "own" / "1.png")
    save_image(tmp_path / "nas" / "2.png")
    links = {"scans/a": "scans/own", "scans/b": "nas", "scans/c": "nas", "scans/up": "."}
    for link, target in (links | {"nas/loop": "nas", "scans/gone.png": "nowhere"}).items():
        (tmp_path / link).symlink_to(tmp_path / target)
    ids, notices = await read_dataset()
    assert ids == ["b/2.png", "own/1.png"]
    assert "Skipped 5 items" in notices
    assert "gone.png (a broken link" in notices
