"""Text in code pages is read as it was written, or refused if the detector cannot decide."""

import pytest

from openvlharness.backends.web.visit import decode_page
from openvlharness.base.errors import InputError
from openvlharness.base.files import TextFile, read_text
from openvlharness.benchmarks.tables import read_table

QUESTIONS = [
    ("cp1252", "Is the price £5 or €6?", "What’s the area in m²?"),
    ("cp1252", "Is it a café?"),
    ("cp1252", "Is the crème brûlée from São Paulo?", "Is Müller in Málaga?"),
    ("cp1252", "¿Cuántos niños hay?"),
    ("cp1252", "Welche Größe hat die Tür?"),
    ("cp1252", "Hvor mange æbler er der på bordet?", "Er døren åben?"),
    ("cp1250", "Kolik židlí je v místnosti?", "Jakou barvu mají dveře u stolů?"),
    ("cp1257", "Kiek žmonių yra nuotraukoje?", "Kokios spalvos yra kėdė?"),
    ("cp1251", "Какого цвета машина?", "Есть ли на снимке люди?"),
    ("cp1251", "Скільки вікон у будинку?", "Чи є тут дерево?"),
    ("cp1253", "Πόσα αυτοκίνητα υπάρχουν;", "Τι χρώμα έχει η πόρτα;"),
    ("cp1256", "كم عدد السيارات في الصورة؟", "ما لون الباب؟"),
    ("gbk", "图片里有几辆汽车？", "这扇门是什么颜色的？"),
    ("cp950", "圖片裡有幾輛汽車？", "這扇門是什麼顏色的？"),
    ("shift_jis", "写真に車は何台ありますか？", "ドアは何色ですか？"),
    ("cp949", "사진에 자동차가 몇 대 있습니까?", "문은 무슨 색입니까?"),
]
# Each of these fits two code pages equally well.
AMBIGUOUS = [
    ("cp1252", "Où est la fenêtre ?", "Le garçon a-t-il une bière ?"),
    ("cp1252", "Quantos cães estão na praça?"),
    ("cp1252", "Qual è la città?", "Perché è più alto?"),
    ("cp1252", "Hur många äpplen är röda?"),
    ("cp1252", "Hvað eru margir hestar?", "Er þetta köttur?"),
    ("cp1250", "Ile książek leży na półce?"),
    ("cp1250", "Hány fő ül a hűtő előtt?"),
    ("cp1250", "Câte maşini sunt în parcare?"),
    ("cp1254", "Fotoğrafta kaç kişi var?", "Kapı açık mı?"),
    ("mac_roman", "Wie groß ist die Tür?", "Wie viele Äpfel sind schön?"),
]


def csv_text(*questions):
    rows = (f"{n},{question},photos/{n}.jpg\n" for n, question in enumerate(questions))
    return "id,question,image\n" + "".join(rows)


@pytest.mark.parametrize("case", QUESTIONS, ids=lambda case: case[0])
def test_a_short_table_in_a_code_page_is_read_as_written(tmp_path, case):
    encoding, *questions = case
    (path := tmp_path / "t.csv").write_bytes(csv_text(*questions).encode(encoding))
    assert read_text(path) == csv_text(*questions)
    assert decode_page(path.read_bytes(), None) == csv_text(*questions)


@pytest.mark.parametrize("case", QUESTIONS, ids=lambda case: case[0])
def test_ascii_rows_do_not_dilute_detection_and_the_code_page_is_named(tmp_path, case):
    encoding, *questions = case
    text = csv_text(*["How many cans are there?"] * 3000, *questions)
    (path := tmp_path / "t.csv").write_bytes(text.encode(encoding))
    notices = []
    rows = list(read_table(path, notices=notices))
    assert [row.cells["question"] for row in rows[3000:]] == questions
    assert "is not UTF-8, and is read as" in notices[0]


@pytest.mark.parametrize("case", AMBIGUOUS, ids=lambda case: case[0])
def test_a_tie_between_code_pages_is_refused_with_both_readings(tmp_path, case):
    (path := tmp_path / "t.csv").write_bytes(csv_text(*case[1:]).encode(case[0]))
    with pytest.raises(InputError, match=r"two ways, as .* or as .*CSV UTF-8"):
        read_text(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            csv_text("Ist es grün?").encode() + "9,Größe?,a\n".encode("cp1252"),
            "line 2 is UTF-8, and line 3",
        ),
        (
            csv_text("Größe?").encode("cp1252") + "9,几个?,a\n".encode(),
            "line 3 is UTF-8, and line 2",
        ),
        ("grün,".encode() + "größer\n".encode("cp1252"), "UTF-8"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a text file"),
        (csv_text("Why?" + "\0" * 20).encode(), "it holds NUL bytes"),
    ],
)
def test_ambiguous_and_mixed_text_is_refused_with_the_cause(tmp_path, content, cause):
    (path := tmp_path / "t.csv").write_bytes(content)
    for read in (read_text, TextFile.from_path):
        with pytest.raises(InputError, match=cause):
            read(path)


def test_a_stray_nul_byte_does_not_turn_utf8_into_a_code_page(tmp_path):
    text = csv_text("Why?\0", *["How many?"] * 100, "Is it a café?")
    (path := tmp_path / "t.csv").write_bytes(text.encode())
    assert read_text(path) == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("question", ["How many?", "Какого цвета машина?", "图片上有几辆汽车？"])
def test_utf16_without_a_byte_order_mark_is_read(tmp_path, encoding, question):
    (path := tmp_path / "t.csv").write_bytes(csv_text(question).encode(encoding))
    assert read_text(path) == csv_text(question)
