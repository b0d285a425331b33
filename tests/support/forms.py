"""Drawing forms whose text regions are known, so that their tests need no OCR."""

from PIL import Image, ImageDraw, ImageFont

from openvlharness.documents.layout import build_page
from openvlharness.media.detections import TextRegion
from tests.support.images import as_image


class DrawnForm:
    """A page to draw on. Each `x, y` is the top left corner of what is drawn."""

    def __init__(self, size=(800, 500), paper="white", ink="black"):
        self.picture = Image.new("RGB", size, paper)
        self.draw, self.ink, self.regions = ImageDraw.Draw(self.picture), ink, []

    def text(self, x, y, text, size=16, ink=None, read_as=None):
        font = ImageFont.load_default(size)
        self.draw.text((x, y), text, ink or self.ink, font)
        box = (x - 2, y, x + font.getlength(text) + 2, y + 1.25 * size)
        self.regions.append(TextRegion(read_as or text, box, 0.99))
        return box[2]

    def blank(self, x, y, label, value="", width=200):
        """Draw a label and a line to write on."""
        start = self.text(x, y, label) + 6
        self.draw.line((start, y + 19, start + width, y + 19), self.ink)
        if value:
            self.text(start + 10, y, value)

    def scribble(self, x, y):
        self.draw.line([(x + 7 * i, y + (14, 2, 10)[i % 3]) for i in range(12)], "navy", 2)

    def input(self, x, y, label, value="", ink=None):
        """Draw a label over an input box."""
        self.text(x, y, label)
        self.draw.rounded_rectangle((x, y + 24, x + 260, y + 56), 4, outline="gray")
        if value:
            self.text(x + 10, y + 30, value, ink=ink)

    def caption(self, x, y, label, value="", cell_width=None):
        """Draw a small label over its value, perhaps in the cell of a grid."""
        if cell_width:
            self.draw.rectangle((x - 6, y - 4, x - 6 + cell_width, y + 42), outline=self.ink)
        self.text(x, y, label, size=11)
        if value:
            self.text(x, y + 14, value, size=18)

    def tick_box(self, x, y, label, on):
        self.draw.rectangle((x, y + 2, x + 15, y + 17), outline=self.ink)
        if on:
            self.draw.line([(x + 3, y + 10), (x + 6, y + 14), (x + 12, y + 5)], self.ink, 2)
        self.text(x + 26, y, label)

    def radio(self, x, y, label, on):
        self.draw.ellipse((x, y + 2, x + 15, y + 17), outline=self.ink)
        if on:
            self.draw.ellipse((x + 4, y + 6, x + 11, y + 13), self.ink)
        self.text(x + 26, y, label)

    def toggle(self, x, y, label, on):
        self.text(x, y, label)
        left = x + 300
        self.draw.rounded_rectangle((left, y - 2, left + 44, y + 22), 12, "green" if on else "#555")
        knob = left + (22 if on else 2)
        self.draw.ellipse((knob, y, knob + 20, y + 20), "white")

    def page(self):
        return build_page(as_image(self.picture, "form.png"), self.regions)


def account_form():
    """A web form with input boxes, tick boxes and radio buttons."""
    form = DrawnForm()
    form.text(30, 14, "Membership application", size=22)
    form.input(30, 60, "Last name", "Okafor")
    form.input(340, 60, "Email", "a@example.org")
    form.input(30, 130, "Phone")
    form.input(340, 130, "Postal code", "9X21")
    form.input(30, 200, "Mobile", "e.g. 0770 900", ink="#999")
    form.input(340, 200, "Date of birth", "12.08.1991")
    form.tick_box(30, 290, "Email notifications", on=True)
    form.tick_box(30, 320, "SMS notifications", on=False)
    form.tick_box(30, 350, "Do not share my data", on=True)
    form.text(30, 400, "Plan:")
    for x, name in ((100, "Free"), (200, "Team"), (300, "Premium")):
        form.radio(x, 400, name, on=name == "Premium")
    form.text(30, 450, "Save changes")
    return form
