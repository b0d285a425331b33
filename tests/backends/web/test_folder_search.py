import shutil

import numpy as np
import pytest
from PIL import Image

from openvlharness.backends.embedding import Dinov2Embedder
from openvlharness.backends.web import folder as folder_index
from openvlharness.backends.web.folder import FolderIndex
from openvlharness.context import Context
from openvlharness.trajectory.events import NoteRecorded, events_of_type
from tests.support.file_changes import overwrite_keeping_stat
from tests.support.providers import call_reply, request_images


class MeanColour:
    name = "mean colour"

    def __init__(self):
        self.embedded = 0

    async def embed(self, pictures, context):
        self.embedded += len(pictures)
        rows = np.array([np.asarray(picture).mean(axis=(0, 1)) for picture in pictures], np.float32)
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def write_solid_image(path, colour):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (40, 30), colour).save(path, "BMP")


@pytest.fixture
def search(tmp_path):
    """Search with a new index, as a new process would. Returns the ranking and the work done."""

    async def run(colour, context=None):
        embedder = MeanColour()
        index = FolderIndex(tmp_path / "pictures", embedder, tmp_path / "store")
        ranked = await index.rank(Image.new("RGB", (9, 9), colour), context or Context())
        return [path for path, _ in ranked], embedder.embedded - 1

    write_solid_image(tmp_path / "pictures/a.bmp", "red")
    write_solid_image(tmp_path / "pictures/deep/b.BMP", "blue")
    return run


async def test_the_index_follows_the_folder(search, tmp_path):
    assert await search("blue") == (["deep/b.BMP", "a.bmp"], 2)
    assert await search("red") == (["a.bmp", "deep/b.BMP"], 0)
    write_solid_image(tmp_path / "pictures/deep/b.BMP", "green")
    write_solid_image(tmp_path / "pictures/c.bmp", "yellow")
    (tmp_path / "pictures/a.bmp").unlink()
    assert await search("green") == (["deep/b.BMP", "c.bmp"], 2)
    shutil.rmtree(tmp_path / "pictures")
    assert await search("green") == ([], 0)


async def test_content_decides_what_is_embedded_again(search, tmp_path):
    await search("red")
    (tmp_path / "pictures/a.bmp").touch()
    shutil.copy(tmp_path / "pictures/a.bmp", tmp_path / "pictures/copy.bmp")
    assert await search("red") == (["a.bmp", "copy.bmp", "deep/b.BMP"], 0)
    write_solid_image(tmp_path / "green.bmp", "green")
    overwrite_keeping_stat(tmp_path / "pictures/copy.bmp", (tmp_path / "green.bmp").read_bytes())
    assert await search("green") == (["copy.bmp", "a.bmp", "deep/b.BMP"], 1)


async def test_an_index_that_other_accounts_could_read_is_made_private(search, tmp_path):
    await search("red")
    (file,) = (store := tmp_path / "store").iterdir()
    store.chmod(0o755)
    file.chmod(0o644)
    await search("red")
    assert [path.stat().st_mode & 0o777 for path in (store, file)] == [0o700, 0o600]


def test_other_weights_in_a_folder_get_an_index_of_their_own(tmp_path, runtime):
    (weights := tmp_path / "model.safetensors").write_bytes(b"first")
    before = Dinov2Embedder(runtime.weights, str(tmp_path)).name
    overwrite_keeping_stat(weights, b"later")
    assert Dinov2Embedder(runtime.weights, str(tmp_path)).name != before


async def test_a_damaged_or_outdated_index_is_rebuilt(search, tmp_path, monkeypatch):
    await search("red")
    (file,) = (tmp_path / "store").iterdir()
    file.write_bytes(file.read_bytes()[:-40])
    assert [(await search("red"))[1] for _ in range(2)] == [2, 0]
    monkeypatch.setattr(folder_index, "INDEX_FORMAT_VERSION", folder_index.INDEX_FORMAT_VERSION + 1)
    assert (await search("red"))[1] == 2


async def test_other_files_are_left_out_and_broken_ones_are_named(search, tmp_path):
    write_solid_image(tmp_path / "pictures/.thumbnails/a.bmp", "red")
    for name in ("broken.jpg", "._a.bmp", "notes.txt"):
        (tmp_path / "pictures" / name).write_text("not a picture")
    context = Context()
    assert (await search("red", context))[0] == ["a.bmp", "deep/b.BMP"]
    (note,) = events_of_type(context.trajectory, NoteRecorded)
    assert note.text == "Skipped 1 file that cannot be read: 'broken.jpg'"


@pytest.mark.weights
def test_a_crop_finds_its_photo(run_tool_calls, examples, tmp_path, monkeypatch):
    from huggingface_hub import constants  # noqa: F401  it must find its cache before that moves

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = shutil.copytree(examples, tmp_path / "guide")
    (folder / "labels.csv").write_text("file,label,age\nchelsea.png,Chelsea the cat,9\nx.png,X\n")
    crop = Image.open(examples / "chelsea.png").crop((100, 60, 325, 210))
    step = call_reply("Image_Search_Tool", image_id="input_image_1")
    run = run_tool_calls(step, photo=crop, folder_search={"folder": str(folder)})
    assert "1. Chelsea the cat\n   Similarity: 0." in run.text
    assert "age: 9\n   Image: [tool_generated_image_1]" in run.text
    assert request_images(run.main.requests[-1])[1].size == (451, 300)
    assert run.degraded == []
    notes = [note.text for note in events_of_type(run.answer.events, NoteRecorded)]
    assert "Left out 1 row of labels.csv: line 3 names no image in the folder: 'x.png'" in notes
