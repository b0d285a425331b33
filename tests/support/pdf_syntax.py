"""Small PDFs written by hand, so that a test controls every operator."""

import zlib

from openvlharness.media.decode import read_pages
from openvlharness.media.pixel_cache import PixelCache

SCALE = 200 / 72  # pixels for each point


def show(x, y, text, size=12, before=""):
    return f"q {before} BT /F {size} Tf {x} {y} Td ({text}) Tj ET Q\n"


def stream(data, entries=""):
    data = data.encode("latin-1") if isinstance(data, str) else data
    return f"<< {entries} /Length {len(data)} >>\nstream\n".encode() + data + b"\nendstream"


def write_pdf(*contents, page="", root="", trailer="", fields=(), picture=None, unicode=None):
    """Write pages of 300 by 200 points.

    /F is Helvetica. /U is too, but its letters stand for those that `unicode` maps them to. /K is a
    Korean font that is not embedded, /P is `picture`, and /Clear makes text transparent.
    """
    pairs = "".join(f"<{ord(a):02x}> <{ord(b):04x}>\n" for a, b in (unicode or {}).items())
    cmap = f"begincmap {len(unicode or {})} beginbfchar\n{pairs}endbfchar endcmap"
    width, height = picture.size if picture else (1, 1)
    helvetica = "/Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding"
    korean = (
        "<< /Type /Font /Subtype /Type0 /BaseFont /NoSuchFont /Encoding /UniKS-UCS2-H "
        "/DescendantFonts [<< /Type /Font /Subtype /CIDFontType0 /BaseFont /NoSuchFont "
        "/CIDSystemInfo << /Registry (Adobe) /Ordering (Korea1) /Supplement 1 >> >>] >>"
    )
    resources = (
        f"<< /Font << /F << {helvetica} >> /U << {helvetica} /ToUnicode 3 0 R >> /K {korean} >> "
        "/XObject << /P 4 0 R >> /ExtGState << /Clear << /ca 0 >> >> >>"
    )
    first_page = 6 + len(fields)
    annotations = " ".join(f"{6 + index} 0 R" for index in range(len(fields)))
    kids = " ".join(f"{first_page + 2 * index} 0 R" for index in range(len(contents)))
    form = f"/AcroForm << /Fields [{annotations}] /DA (/F 12 Tf 0 g) /DR {resources} >>"
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {form if fields else ''} {root} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(contents)} >>",
        stream(cmap),
        stream(
            zlib.compress(picture.convert("L").tobytes() if picture else b"\xff"),
            f"/Subtype /Image /Width {width} /Height {height} /ColorSpace /DeviceGray "
            "/BitsPerComponent 8 /Filter /FlateDecode",
        ),
        stream("0 0 m 10 10 l 0 10 m 10 0 l S", "/Subtype /Form /BBox [0 0 10 10]"),  # a cross
        *(f"<< /Type /Annot /Subtype /Widget {field} >>" for field in fields),
    ]
    for index, content in enumerate(contents):
        objects += [
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 300 200] /Resources {resources} "
            f"/Contents {first_page + 2 * index + 1} 0 R /Annots [{annotations}] {page} >>",
            stream(content),
        ]
    data, table = bytearray(b"%PDF-1.7\n"), ["0000000000 65535 f \n"]
    for number, body in enumerate(objects, 1):
        table.append(f"{len(data):010} 00000 n \n")
        data += b"%d 0 obj\n%s\nendobj\n" % (
            number,
            body.encode() if isinstance(body, str) else body,
        )
    end = (
        f"trailer\n<< /Size {len(table)} /Root 1 0 R {trailer} >>\nstartxref\n{len(data)}\n%%EOF\n"
    )
    return bytes(data) + f"xref\n0 {len(table)}\n{''.join(table)}{end}".encode()


def open_pdf(*contents, **options):
    return read_pages(write_pdf(*contents, **options), "test.pdf", PixelCache(), None)


LOCKED = (
    f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}> >> "
    "/ID [<00> <00>]"
)
