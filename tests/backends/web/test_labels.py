import pytest

from openvlharness.backends.web.folder import FolderLabels, ImageLabel
from openvlharness.base.errors import ConfigError

BIRDS = ["IMG_1.png", "hawks/IMG_1.png", "hawks/IMG_3.png", "owls/IMG_2.png", "owls/IMG_3.png"]


@pytest.fixture
def read_labels(tmp_path):
    def read(table, paths=("a.jpg", "b.jpg"), encoding="utf-8", name="labels.csv"):
        (tmp_path / "catalogue").mkdir()
        (tmp_path / "catalogue" / name).write_bytes(table.encode(encoding))
        return FolderLabels(tmp_path / "catalogue", paths)

    return read


@pytest.mark.parametrize(
    ("path", "label"),
    [
        ("barn_owl.jpg", "barn owl"),
        ("owls/barn_owl/IMG_0042.jpg", "owls / barn owl"),
        ("bolts/M8-20.png", "bolts / M8-20"),
        ("4711.png", "4711"),
    ],
)
def test_labels_from_names(tmp_path, path, label):
    assert FolderLabels(tmp_path, [path]).label_for(path).name == label


@pytest.mark.parametrize(
    ("table", "encoding"),
    [
        ('file,label,Price\nparts/é.jpg,"Bolt, long",007\nother.jpg\n', "utf-8"),
        ("sep=;\r\nPrice;Name;FileName\r\n\r\n007;Bolt, long;parts\\É.JPG\r\n", "cp1252"),
        ('Our parts, by file\n\nfile,label,Price\né.jpg,"Bolt, long",007\n', "utf-8-sig"),
        ("image\tpart\tPrice\ne\u0301\tBolt, long\t007", "utf-16"),
        ('Image Path,label,Price\né.jpg,"Bolt,\nlong",007,,\n', "utf-8"),
        ('filepath,Price,part\n./parts/é.jpg,007,"Bolt, long"\n', "utf-8"),
        ("photo;label;Price\n" + "é.jpg;Bolt, long;007\n" * 2, "utf-8"),
    ],
)
def test_labels_from_a_table(read_labels, table, encoding):
    labels = read_labels(table, ["parts/é.jpg", "other.jpg"], encoding)
    assert labels.label_for("parts/é.jpg") == ImageLabel("Bolt, long", ("Price: 007",))
    assert (labels.label_for("other.jpg"), labels.warning) == (ImageLabel("other"), "")


@pytest.mark.parametrize("serial", ["17", "B17"])
def test_a_serial_number_is_no_label(read_labels, serial):
    labels = read_labels(f"id,file,species\n{serial},a.jpg,Barn owl\n", name="Labels.CSV")
    assert labels.label_for("a.jpg") == ImageLabel("Barn owl", (f"id: {serial}",))


@pytest.mark.parametrize(
    ("spelling", "path"),
    [
        ("IMG_1.png", "IMG_1.png"),
        ("hawks/IMG_1", "hawks/IMG_1.png"),
        ("IMG_2.png", "owls/IMG_2.png"),
        ("catalogue/owls/IMG_2.png", "owls/IMG_2.png"),
        (r"C:\Users\me\Catalogue\IMG_1.png", "IMG_1.png"),
    ],
)
def test_a_row_labels_one_image(read_labels, spelling, path):
    labels = read_labels(f"file,label\n{spelling},Cup\n", BIRDS)
    assert [each for each in BIRDS if labels.label_for(each).name == "Cup"] == [path]
    assert labels.warning == ""


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("IMG_3.png,Cup", "1 row of labels.csv: line 3 fits 2 images"),
        ("owls/IMG_1.png,Cup", "line 3 names no image in the folder: 'owls/IMG_1.png'"),
        (r"C:\Users\me\IMG_1.jpg,Cup", "line 3 names no image"),
        (",Cup", "line 3 names no image"),
        ("IMG_2.png,Cup\nowls/IMG_2.png,Cup 2", "'owls/IMG_2.png'; line 4 is not the only row"),
    ],
)
def test_an_ambiguous_row_is_skipped_with_a_warning(read_labels, rows, expected):
    labels = read_labels(f"Birds\nfile,label\n{rows}\nhawks/IMG_3.png,Kite\n", BIRDS)
    assert expected in labels.warning
    assert [labels.label_for(path).name for path in BIRDS] == [
        "IMG 1",
        "hawks",
        "Kite",
        "owls",
        "owls",
    ]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("a.jpg,Bolt\n", "its first row must name the columns.* image_path, .*photo"),
        ("file\na.jpg\n", "its first row must name the columns"),
        (" \n", "its first row must name the columns"),
        ('file,label\na.jpg,"Best bolt\nb.jpg,Nut\n', "line 2 opens a quote"),
        ('file,label\na.jpg,"Best bolt\nb.jpg,"Nut"\n', "line 2 opens a quote"),
        ('file,label\na.jpg,"A\nbolt"\nb.jpg,"Nut', "line 4 opens a quote"),
        ("file,label,part\n\na.jpg,Bolt, hex,4711\n", "line 3 has more cells"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused(read_labels, table, expected):
    with pytest.raises(ConfigError, match=rf"labels\.csv: {expected}"):
        read_labels(table)
