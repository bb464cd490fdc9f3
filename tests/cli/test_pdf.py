"""A PDF is read as a person sees it, or the pages that are not are named."""

import io
import sys
from pathlib import Path

import pytest
from fpdf import FPDF

from kvpress_like.cli.documents import read_documents

pytestmark = pytest.mark.filterwarnings("error")

JAPANESE = """/Subtype /Type0 /BaseFont /HeiseiMin-W3 /Encoding /%s /DescendantFonts [<< /Type /Font
    /Subtype /CIDFontType2 /BaseFont /HeiseiMin-W3 /CIDSystemInfo << /Registry (Adobe) /Ordering (%s) /Supplement 0 >>
    /FontDescriptor << /Type /FontDescriptor /FontName /HeiseiMin-W3 /Flags 6 >> >>]"""
RESOURCES = f"""/Resources << /Font << /Latin << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>
    /Kanji << /Type /Font {JAPANESE % ("90ms-RKSJ-H", "Japan1")} >>
    /Unmapped << /Type /Font {JAPANESE % ("Identity-H", "Identity")} >> >> /XObject << /Inner 3 0 R >> >>"""
PROSE = "".join(
    f"BT /Latin 10 Tf 90 {600 - 14 * n} Td (Clause {n} binds both of the parties.) Tj ET " for n in range(9)
)


def typed(text, y=400, font="Latin", more=""):
    return f"BT /{font} 12 Tf {more} 100 {y} Td {text if text[0] == '<' else f'({text})'} Tj ET "


def picture(width=600, height=800):
    return f"q {width} 0 0 {height} 0 0 cm BI /W 2 /H 1 /CS /G /BPC 8 /F /AHx ID 20e0> EI Q "


def stream(content, keys=""):
    return f"<< {keys} /Length {len(content)} >>\nstream\n{content}\nendstream"


def pdf(*pages, inner="", notes=(), form=False, page_keys="", root="", trailer=""):
    """Object 3 is a form that draws `inner`. The `notes` are on the first page. All pages inherit their fonts."""
    listed = " ".join(f"{4 + n} 0 R" for n in range(len(notes)))
    first = 4 + len(notes)
    kids = " ".join(f"{first + 2 * n} 0 R" for n in range(len(pages)))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {root} {f'/AcroForm << /Fields [{listed}] >>' if form else ''} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} /MediaBox [0 0 600 800] {RESOURCES} >>",
        stream(inner, f"/Type /XObject /Subtype /Form /BBox [0 0 600 800] {RESOURCES}"),
        *(f"<< /Type /Annot /Rect [50 {20 * n} 350 {20 * n + 18}] {note} >>" for n, note in enumerate(notes, 5)),
    ]
    for n, content in enumerate(pages):
        keys = f"/Contents {first + 2 * n + 1} 0 R /Annots [{'' if n else listed}] {page_keys}"
        objects += [f"<< /Type /Page /Parent 2 0 R {keys} >>", stream(content)]
    text, table = "%PDF-1.7\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, one in enumerate(objects, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{one}\nendobj\n"
    end = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {trailer} >>\nstartxref\n{len(text)}\n%%EOF\n"
    return (text + table + end).encode()


@pytest.fixture
def read(tmp_path):
    def text_of(data, name="paper.pdf"):
        (tmp_path / name).write_bytes(data)
        return read_documents([tmp_path / name]).text

    return text_of


STAMP = "/Subtype /Stamp /AP << /N 3 0 R >>"
READ = {
    "ligatures": (pdf(typed(r"A \256ne \257at")), "A fine flat"),
    "japanese": (pdf(typed("<93fa967b8cea>", font="Kanji")), "日本語"),
    "kanji_one_by_one": (
        pdf("BT /Kanji 12 Tf 100 400 Td <93fa> Tj 12 0 Td <967b> Tj 12 0 Td <8cea> Tj ET"),
        "日本語",
    ),
    "rotated_text": (pdf(typed("Level") + typed("Upwards", -300, more="0 1 -1 0 0 0 Tm")), "Level Upwards"),
    "rotated_page": (pdf(typed("Sideways"), page_keys="/Rotate 90"), "Sideways"),
    "in_a_form": (pdf("/Inner Do", inner=typed("Nested")), "Nested"),
    "hyphen": (pdf(typed("A well-") + typed("known fact", 386)), "A well- known fact"),
    "blank_page": (pdf(typed("One"), "1 g 0 0 600 800 re f", typed("Three")), "One Three"),
    "logo": (pdf(picture(150, 60) + typed("Dear Ines")), "Dear Ines"),
    "after_ocr": (pdf(picture() + typed("Recognised", more="3 Tr")), "Recognised"),
    "stamp": (pdf(typed("Bill"), inner=typed("PAID"), notes=[STAMP]), "Bill PAID"),
    "stamp_by_name": (pdf(typed("Bill"), notes=["/Subtype /Stamp /Name /Approved"]), "Bill Approved"),
    "stamped_japanese": (pdf(typed("<93fa>", font="Kanji"), inner=typed("OK"), notes=[STAMP]), "日 OK"),
    "typed_on": (pdf("", notes=["/Subtype /FreeText /Contents (Due in May)"]), "Due in May"),
    "typed_on_and_drawn": (
        pdf("", inner=typed("Due in May"), notes=["/Subtype /FreeText /Contents (Due in May) /AP << /N 3 0 R >>"]),
        "Due in May",
    ),
    "comment": (pdf(typed("Bill"), notes=["/Subtype /Text /Contents (Too high)"]), "Bill Too high"),
    "hidden_note": (pdf(typed("Bill"), notes=["/Subtype /FreeText /F 2 /Contents (Unseen)"]), "Bill"),
    "field_with_no_form": (pdf(typed("Bill"), notes=["/Subtype /Widget /FT /Tx /T (Sum) /V (12)"]), "Bill Sum: 12"),
}


@pytest.mark.parametrize("name", READ)
def test_what_a_page_shows_is_read_with_no_warning(read, name):
    data, expected = READ[name]
    assert " ".join(read(data).split()) == expected


def test_text_on_a_background_is_no_scan(read):
    assert read(pdf(picture() + PROSE)).count("binds") == 9


def test_joined_letters_are_spelled_out_and_other_signs_stay(read):
    import matplotlib

    document = FPDF()
    document.add_font("sans", fname=Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))
    document.set_font("sans")
    document.add_page()
    document.cell(text="o\ufb03ce \ufb06aff: 5 m² ½ µ 𝔸")
    assert read(bytes(document.output())) == "office staff: 5 m² ½ µ 𝔸"


def test_fields_are_read_under_their_names(read):
    states = "/AP << /N << /Yes 3 0 R /Off 3 0 R >> >>"
    fields = [
        "/FT /Tx /T (f1) /TU (Tenant) /V <FEFF0049006E00E8 0073>",
        "/FT /Tx /T (Rent) /V (950) /AP << /N 3 0 R >>",
        "/FT /Tx /T (Empty)",
        "/FT /Tx /T (PIN) /Ff 8192 /V (1234)",
        f"/FT /Btn /T (Pets) /V /Yes /AS /Yes {states}",
        f"/FT /Btn /T (Smoker) /V /Off /AS /Off {states}",
        "/FT /Ch /T (Town) /Ff 131072 /Opt [[(1) (Oslo)] [(2) (Porto)]] /V (2)",
        "/FT /Ch /T (Keys) /Ff 2097152 /Opt [(Door) (Gate) (Shed)] /V [(Door) (Shed)]",
    ]
    data = pdf(typed("Lease"), inner=typed("950"), notes=[f"/Subtype /Widget {one}" for one in fields], form=True)
    expected = "Lease\n****\nTenant: Inès\nRent: 950\nPets: [x] Yes\nSmoker: [ ]\nTown: Porto\nKeys: Door, Shed"
    assert read(data) == expected


UNREAD = {
    "scan": (picture(), "scans or pictures"),
    "scan_with_a_header": (picture() + typed("Scanned on Monday", 780) + typed("7", 20), "scans or pictures"),
    "scan_in_strips": (
        "".join(f"q 1 0 0 1 0 {20 * n} cm {picture(600, 20)} Q " for n in range(40)),
        "scans or pictures",
    ),
    "scan_in_a_form": ("q 10 0 0 10 0 0 cm /Inner Do Q " + typed("7", 20), "scans or pictures"),
    "outlines": ("".join(f"{n} 400 m {n} 405 {n + 2} 409 {n + 4} 400 c f " for n in range(20)), "drawings"),
    "unmapped": (typed("<002400250026>", font="Unmapped"), "fonts with no Unicode map"),
}


@pytest.mark.parametrize("name", UNREAD)
def test_unreadable_pages_are_named_and_refused_if_they_are_most(read, name):
    (page, what), inner = UNREAD[name], picture(60, 80)
    with pytest.warns(UserWarning, match=f"left out of .*paper.pdf: any text in {what} on page 2\\. "):
        assert read(pdf(PROSE, page, PROSE, inner=inner)).count("binds") == 18
    with pytest.raises(ValueError, match=f"no text to read in {what} on pages 1-2, 4: .* OCR"):
        read(pdf(page, page, PROSE, page, inner=inner))


@pytest.mark.parametrize(
    "data",
    [
        pdf(PROSE + picture(600, 300)),
        pdf(PROSE + typed("<0024>", 100, "Unmapped")),
        pdf(PROSE, inner=picture(), notes=[STAMP]),
    ],
    ids=["picture", "font", "stamp"],
)
def test_a_page_that_is_read_in_part_is_named(read, data):
    with pytest.warns(UserWarning, match="any text in .* on page 1"):
        assert read(data).count("binds") == 9


def test_attached_files_are_named(read):
    attached = "/Names << /EmbeddedFiles << /Names [(a.txt) << /Type /Filespec /F (a.txt) /EF << /F 3 0 R >> >>] >> >>"
    with pytest.warns(UserWarning, match="its attached files"):
        assert read(pdf(typed("See the annex"), root=attached)) == "See the annex"


def locked(**passwords):
    document = FPDF()
    document.set_font("helvetica")
    document.add_page()
    document.cell(text="Private")
    document.set_encryption("owner", **passwords)
    return bytes(document.output())


def test_a_locked_pdf_is_read_only_if_anyone_may_open_it(read):
    assert read(locked()) == "Private"
    with pytest.raises(ValueError, match=r"paper\.pdf needs a password"):
        read(locked(user_password="secret"))
    certificate = "/Encrypt << /Filter /Adobe.PubSec /SubFilter /adbe.pkcs7.s4 /V 2 /Length 128 /Recipients [<00>] >>"
    with pytest.raises(ValueError, match=r"paper\.pdf is encrypted with a certificate"):
        read(pdf(PROSE, trailer=certificate))
    with pytest.raises(ValueError, match="is an XFA form"):
        read(pdf(typed("Please wait..."), root="/NeedsRendering true /AcroForm << /Fields [] /XFA 3 0 R >>"))


def test_a_pdf_is_known_by_its_content(read, monkeypatch):
    data = pdf(typed("Hello"))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert read(data, "download") == read_documents([Path("-")]).text == "Hello"
