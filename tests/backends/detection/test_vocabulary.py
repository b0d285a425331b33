import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from openvlharness.backends.detection.detr import (
    PhraseClasses,
    classes_for_phrase,
    coco_class_names,
)


def test_each_of_the_80_classes_means_itself():
    assert len(coco_class_names()) == 80
    for name in coco_class_names():
        assert classes_for_phrase(name) == PhraseClasses(((name,),))


@pytest.mark.parametrize(
    ("phrase", "name"),
    [
        ("The CUPS!", "cup"),
        ("a mug.", "cup"),
        ("cup(s)", "cup"),
        ("all of the cups in this photo", "cup"),
        ("3 dogs", "dog"),
        ("people visible in the picture", "person"),
        ("people", "person"),
        ("humans", "person"),
        ("knives", "knife"),
        ("computer mice", "mouse"),
        ("sheep", "sheep"),
        ("benches", "bench"),
        ("buses", "bus"),
        ("lorries", "truck"),
        ("aeroplanes", "airplane"),
        ("mobile phones", "cell phone"),
        ("cell_phone", "cell phone"),
        ("TVs", "tv"),
        ("T.V.", "tv"),
        ("hot-dogs", "hot dog"),
        ("teddy bears", "teddy bear"),
        ("wine glasses", "wine glass"),
        ("a pair of scissors", "scissors"),
        ("toilet bowl", "toilet"),
        ("microwave oven", "microwave"),
        ("gâteaux", "cake"),
        ("oranges", "orange"),
    ],
)
def test_other_names_for_a_class_leave_nothing_unchecked(phrase, name):
    assert classes_for_phrase(phrase) == PhraseClasses(((name,),))


@pytest.mark.parametrize(
    ("phrase", "name", "unchecked"),
    [
        ("red cups", "cup", ["red"]),
        ("women", "person", ["women"]),
        ("children", "person", ["children"]),
        ("a small puppy", "dog", ["small", "puppy"]),
        ("dog bowl", "bowl", ["dog"]),
        ("the dog’s bowl", "bowl", ["dog's"]),
        ("orange cat", "cat", ["orange"]),
        ("orange and white cat", "cat", ["orange and white"]),
        ("a big, red bus", "bus", ["big, red"]),
        ("the cup on the left", "cup", ["on the left"]),
        ("the top left cup", "cup", ["top left"]),
        ("the cup left of the laptop", "cup", ["left of the laptop"]),
        ("cup of coffee", "cup", ["of coffee"]),
        ("a herd of sheep", "sheep", ["herd of"]),
        ("red parked cars", "car", ["red parked"]),
        ("person riding a horse in the image", "person", ["riding a horse"]),
        ("dog chasing a cat", "dog", ["chasing a cat"]),
        ("people not wearing a tie", "person", ["not wearing a tie"]),
        ("person throwing frisbee", "person", ["throwing frisbee"]),
        ("baby riding bike", "person", ["baby", "riding bike"]),
    ],
)
def test_a_phrase_narrower_than_its_class_says_what_is_unchecked(phrase, name, unchecked):
    assert classes_for_phrase(phrase) == PhraseClasses(((name,),), tuple(unchecked))


@pytest.mark.parametrize(
    ("phrase", "name"),
    [
        ("animals", "zebra"),
        ("vehicles", "bus"),
        ("fruit", "apple"),
        ("glasses", "wine glass"),
        ("table", "dining table"),
        ("toy cars", "car"),
        ("remote-controlled cars", "car"),
        ("slices of pizza", "pizza"),
        ("cats and coins", "cat"),
        ("the cup on the table and the coin under it", "cup"),
    ],
)
def test_a_phrase_wider_than_its_classes_cannot_show_absence(phrase, name):
    meaning = classes_for_phrase(phrase)
    assert name in meaning.class_groups[0]
    assert meaning.unchecked
    assert not meaning.exhaustive


@pytest.mark.parametrize("phrase", ["cats and dogs", "a cat, a dog", "cat . dog .", "cat/dog"])
def test_a_list_names_each_thing(phrase):
    assert classes_for_phrase(phrase) == PhraseClasses((("cat",), ("dog",)))


@pytest.mark.parametrize(
    "phrase",
    [
        *("coins", "window", "car door", "cup handle", "bus stop", "orange juice", "cat painting"),
        *("the handle of the cup", "the hat on the person", "sea horses", "reading glasses"),
        *("flower bed", "not a dog", "salt and pepper", "猫", "", " , ", "the", "of"),
    ],
)
def test_anything_else_is_unknown(phrase):
    assert classes_for_phrase(phrase) is None


WORDS = ["and", ",", "of", "the", "cup", "red", "in", "photo", "riding", "left", "pair", "3", "'s"]


@settings(deadline=None)
@given(st.one_of(st.text(), st.lists(st.sampled_from(WORDS)).map(" ".join)))
def test_any_text_is_unknown_or_names_real_classes(phrase):
    meaning = classes_for_phrase(phrase)
    assert meaning is None or {*sum(meaning.class_groups, ())} <= {*coco_class_names()}
