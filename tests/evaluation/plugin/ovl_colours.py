"""A plug-in with one of each kind of part, written against the public interface alone."""

import PIL.Image

from openvlharness import Benchmark, Capability, Evidence, Grade, Question, Row, Scorer, Transcript


class Colour(Capability):
    """Give the colour of the picture's first pixel."""

    name = "colour"

    async def run(self, args, context):
        return Evidence(f"It is {context.memory.image(None).pixels().getpixel((0, 0))}.")


class LabelReader:
    async def read(self, image, context):
        return Transcript(image, f"{image.width} pixels wide")


class FirstLetter(Scorer):
    async def grade(self, row, attempt, resources):
        return Grade(float(attempt.text[:1] == row.text("answer")[:1]), "By the first letter.")


class Colours(Benchmark):
    name = "Colours"
    about = "Plain fields of colour"
    scorer = FirstLetter()

    async def rows(self, resources):
        return [Row(colour, {"answer": colour}) for colour in ("red", "blue")]

    async def question(self, row, resources):
        field = PIL.Image.new("RGB", (64, 48), row.text("answer"))
        return Question((*await resources.pictures(field), "Which colour is this?"))
