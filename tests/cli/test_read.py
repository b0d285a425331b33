import json
import subprocess
import sys
from pathlib import Path

import pytest

from openvlharness import build_agent
from openvlharness.base.errors import InputError
from openvlharness.cli.main import run
from openvlharness.media.pdf import PdfPage
from tests.support.pdf_syntax import LOCKED, show, write_pdf


@pytest.fixture(autouse=True)
def _documents(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("docs").mkdir()
    Path("docs/2.pdf").write_bytes(write_pdf(show(20, 100, "One page")))
    Path("docs/10.pdf").write_bytes(write_pdf(show(20, 100, "First"), show(20, 100, "Second")))


@pytest.fixture
def read(capsys):
    return lambda *arguments: (run(["read", *arguments]), *capsys.readouterr())


def test_one_page_is_bare_text_and_several_have_titles(read):
    assert read("docs/2.pdf", "-q") == (0, "One page\n", "")
    status, out, err = read("docs")
    assert (status, out.split("\n\n")[1:]) == (
        0,
        ["==> docs/10.pdf, page 1 <==\nFirst", "==> docs/10.pdf, page 2 <==\nSecond\n"],
    )
    assert "Read docs/10.pdf, page 2 (PDF text layer)" in err


def test_json_has_pages_and_boxes(read):
    assert read("docs/10.pdf", "--pages", "2", "--json", "--out", "out/a.json")[:2] == (0, "")
    (page,) = json.loads(Path("out/a.json").read_text())
    assert (page["file"], page["page"], page["text"]) == ("docs/10.pdf", 2, "Second")
    assert page["lines"][0]["box"] == pytest.approx([56, 246, 168, 285], abs=2)


@pytest.mark.parametrize(
    ("data", "cause"),
    [(write_pdf("", trailer=LOCKED), "password"), (b"%PDF-1.4\n1 0", "damaged"), (b"", "empty")],
    ids=["locked", "damaged", "empty"],
)
def test_a_bad_file_is_named_and_the_others_are_read(read, data, cause):
    Path("docs/1.pdf").write_bytes(data)
    status, out, err = read("docs", "-q")
    assert (status, out.count("==>")) == (2, 3)
    assert err.startswith("ovl: docs/1.pdf: ")
    assert cause in err


def test_the_output_never_replaces_an_input(read):
    before = Path("docs/2.pdf").read_bytes()
    Path("scan").write_bytes(before)
    for name in ("docs/2.pdf", "scan"):
        assert read("--out", name, "docs/10.pdf")[0] == 2
        assert Path(name).read_bytes() == before


@pytest.mark.parametrize(
    ("language", "hint"), [("ru", "such as rus"), ("zzz", "tesseract-ocr-zzz")]
)
def test_a_wrong_language_is_rejected(read, language, hint):
    status, out, err = read("docs", "--language", language)
    assert (status, out) == (2, "")
    assert hint in err


def test_the_agent_reads_files_folders_and_bytes():
    with build_agent() as agent:
        pages = agent.read("docs", write_pdf(show(20, 100, "Bytes")), pages="1")
        assert [page.text for page in pages] == ["One page", "First", "Bytes"]
        Path("docs/2.pdf").write_bytes(write_pdf(show(20, 100, "Replaced")))
        assert agent.read("docs/2.pdf")[0].text == "Replaced"
        with pytest.raises(InputError, match="nothing to read"):
            agent.read()


def test_only_the_chosen_pages_are_loaded(monkeypatch):
    loaded, load = set(), PdfPage.load
    monkeypatch.setattr(PdfPage, "load", lambda page: loaded.add(page.number) or load(page))
    with build_agent() as agent:
        agent.read(write_pdf(*[show(20, 100, "Text")] * 50), pages=[37])
    assert loaded == {37}


def test_a_text_pdf_needs_neither_torch_nor_ocr():
    program = (
        "import sys; sys.modules.update(torch=None, rapidocr=None, onnxruntime=None, cv2=None)\n"
        "from openvlharness.cli.main import main; main('read', 'docs/2.pdf')"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "One page\n"), result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows such names")
def test_a_folder_s_file_is_read_though_its_name_is_not_utf8():
    Path("latin").mkdir()
    Path("latin/B\udcfcro.pdf").write_bytes(write_pdf(show(20, 100, "Office")))
    with build_agent() as agent:
        (page,) = agent.read("latin")
    assert (Path(page.image.file).name, page.text) == ("B\\udcfcro.pdf", "Office")
