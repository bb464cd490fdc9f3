"""The text that a person sees in a PDF, by PDFium. A page that shows more than can be read is named."""

import ctypes
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from typing import Any, BinaryIO

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from ..inputs.text_files import is_blank

Box = tuple[float, float, float, float]  # left, bottom, right and top
UNKNOWN = "\ufffd"
PICTURES, DRAWINGS, UNMAPPED = "scans or pictures", "drawings", "fonts with no Unicode map"
MARGIN = 0.12  # of each side: headers, page numbers and a scanner's stamp stand here
LOGO, SCAN = 0.1, 0.5  # pictures that cover less of a page than the first are ornaments
BACKGROUND = 200  # a picture with so many characters on it is their background
GLYPH, OUTLINED = 15, 500  # the path segments of one letter that is drawn, and of a line of them
# Ligatures, Arabic letters in their joined shapes, and the radicals that some fonts give for Chinese characters.
SHAPES = re.compile("[\ufb00-\ufdff\ufe70-\ufefc\u2f00-\u2fd5]+")
LOCKS = {
    raw.FPDF_ERR_PASSWORD: "needs a password: save a copy without one",
    raw.FPDF_ERR_SECURITY: "is encrypted with a certificate or another lock: save a copy without protection",
}
UNSEEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
PASSWORD_FIELD = 1 << 13


@dataclass(frozen=True)
class _Page:
    text: str
    unread: str | None
    """What else it shows."""
    lost: bool
    """Whether that is the main part of it."""


def read_pdf(stream: BinaryIO, name: object) -> str:
    """Refuses a file that is mostly unreadable, and warns of any other page that is not read whole."""
    try:
        with closing(pdfium.PdfDocument(stream)) as document:
            if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
                raise ValueError(f"{name} is an XFA form, which only Adobe's reader shows: print it to a new PDF there")
            document.init_forms()
            pages = [_read_page(document, index) for index in range(len(document))]
            n_attached = document.count_attachments()
    except pdfium.PdfiumError as error:
        raise ValueError(f"{name} {LOCKS.get(error.err_code, f'is not a PDF that can be read: {error}')}") from error
    gaps = defaultdict(list)
    for number, page in enumerate(pages, 1):
        if page.unread:
            gaps[page.unread].append(number)
    unread = ", and ".join(f"{what} on {_pages(numbers)}" for what, numbers in gaps.items())
    shown = [page for page in pages if page.unread or not is_blank(page.text)]
    if not shown:
        raise ValueError(f"{name} has no text: its pages are blank or damaged")
    if 2 * sum(page.lost for page in shown) > len(shown):
        raise ValueError(f"{name} has no text to read in {unread}: run it through OCR first")
    if unread:
        warnings.warn(f"left out of {name}: any text in {unread}. To read it, run the file through OCR", stacklevel=2)
    if n_attached:
        warnings.warn(f"left out of {name}: its attached files ({n_attached}). Save them to read them", stacklevel=2)
    text = "\n\n".join(page.text for page in pages)
    return SHAPES.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)


def _read_page(document: Any, index: int) -> _Page:
    with closing(document[index]) as page:
        text = _text(letters := _letters(page))
        unread, lost = _unread(page, letters, text)
        notes = list(_annotations(page, document.formenv))
        # This comes last, since it loses the fonts that a page inherits.
        flattened = notes and raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY) == raw.FLATTEN_SUCCESS
    if flattened:
        drawn, pictured = _drawn_on(document, index)
        unread = unread or (PICTURES if pictured else UNMAPPED if UNKNOWN in drawn else None)
        words = " ".join(drawn.split())
        notes = [drawn, *(note for note in notes if " ".join(note.split()) not in words)]
    text = "\n".join(filter(None, [text, *notes]))
    return _Page(text, unread, lost or is_blank(text.replace(UNKNOWN, "")))


def _drawn_on(document: Any, index: int) -> tuple[str, bool]:
    """The text that stamps and signatures draw, and if they hold a picture. Flattened, they are the last object."""
    with closing(document[index]) as page:
        objects = list(page.get_objects(max_depth=1))
        if not objects or objects[-1].type != raw.FPDF_PAGEOBJ_FORM:
            return "", False
        for one in objects[:-1]:
            raw.FPDFPageObj_SetIsActive(one, False)
        return _text(_letters(page)), any(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE], form=objects[-1]))


def _letters(page: Any) -> Any:
    """PDFium skips text of no width, such as a lone kanji whose font this machine lacks. An outline gives it some."""
    for one in page.get_objects([raw.FPDF_PAGEOBJ_TEXT]):
        left, _, right, _ = one.get_bounds()
        if left == right:
            raw.FPDFTextObj_SetTextRenderMode(one, raw.FPDF_TEXTRENDERMODE_STROKE)
            raw.FPDFPageObj_SetStrokeWidth(one, 1)
            raw.FPDFPageObj_Transform(one, 1, 0, 0, 1, 0, 0)  # which measures it again
    return page.get_textpage()


def _text(letters: Any) -> str:
    text = "".join(_character(letters, at) for at in range(letters.count_chars()))
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").replace("\r\n", "\n")


def _character(letters: Any, at: int) -> str:
    if raw.FPDFText_IsHyphen(letters, at):  # PDFium drops the line's end after one
        return "-\n"
    code = raw.FPDFText_GetUnicode(letters, at)
    return chr(code) if 0 < code < 0x110000 and not raw.FPDFText_HasUnicodeMapError(letters, at) else UNKNOWN


def _annotations(page: Any, form: Any) -> Iterator[str]:
    """Comments, and filled fields under their names. It hides the fields that it has read, and all that is unseen."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        one = raw.FPDFPage_GetAnnot(page, index)
        kind, hidden = raw.FPDFAnnot_GetSubtype(one), raw.FPDFAnnot_GetFlags(one) & UNSEEN
        field = not hidden and kind == raw.FPDF_ANNOT_WIDGET and _field(one, form)
        if field:
            yield field
        elif not hidden and kind not in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP):
            yield _string(raw.FPDFAnnot_GetStringValue, one, b"Contents")
            if kind == raw.FPDF_ANNOT_STAMP and not raw.FPDFAnnot_HasKey(one, b"AP"):  # a viewer draws it by its name
                yield _string(raw.FPDFAnnot_GetStringValue, one, b"Name")
        if hidden or field:
            raw.FPDFAnnot_SetFlags(one, raw.FPDF_ANNOT_FLAG_HIDDEN)
        raw.FPDFPage_CloseAnnot(one)


def _field(widget: Any, form: Any) -> str | None:
    """None if it is empty. Merging files can leave a field with no form."""
    name, value = (_string(raw.FPDFAnnot_GetStringValue, widget, key) for key in (b"T", b"V"))
    if form and (kind := raw.FPDFAnnot_GetFormFieldType(form, widget)) >= 0:
        name = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, widget)
        name = name or _string(raw.FPDFAnnot_GetFormFieldName, form, widget)
        value = _string(raw.FPDFAnnot_GetFormFieldValue, form, widget)
        if kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
            ticked = raw.FPDFAnnot_IsChecked(form, widget)
            return f"{name}: [{'x' if ticked else ' '}] {value if ticked else ''}".strip()
        if kind in (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX):
            options = range(raw.FPDFAnnot_GetOptionCount(form, widget))
            chosen = [at for at in options if raw.FPDFAnnot_IsOptionSelected(form, widget, at)]
            value = ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, widget, at) for at in chosen) or value
        elif kind != raw.FPDF_FORMFIELD_TEXTFIELD or raw.FPDFAnnot_GetFormFieldFlags(form, widget) & PASSWORD_FIELD:
            return None
    return f"{name}: {value}" if value.strip() else None


def _string(getter: Callable[..., int], *arguments: Any) -> str:
    buffer = (ctypes.c_ushort * (getter(*arguments, None, 0) // 2))()
    getter(*arguments, buffer, ctypes.sizeof(buffer))
    return re.sub(r"\r\n?", "\n", bytes(buffer)[:-2].decode("utf-16-le", "replace"))


def _unread(page: Any, letters: Any, text: str) -> tuple[str | None, bool]:
    """What a page shows beside its text, and whether that is the main part of it."""

    def written_on(box: Box) -> int:
        across, up = MARGIN * (box[2] - box[0]), MARGIN * (box[3] - box[1])
        inside = letters.get_text_bounded(box[0] + across, box[1] + up, box[2] - across, box[3] - up)
        return len("".join(inside.split()))

    n_letters, objects, whole = len("".join(text.split())), list(page.get_objects()), page.get_bbox()
    if 2 * text.count(UNKNOWN) > n_letters:
        return UNMAPPED, True
    texts = (one for one in objects if one.type == raw.FPDF_PAGEOBJ_TEXT)
    if not any(raw.FPDFTextObj_GetTextRenderMode(one) == raw.FPDF_TEXTRENDERMODE_INVISIBLE for one in texts):  # OCR's
        pictures = [_bounds(one) for one in objects if one.type == raw.FPDF_PAGEOBJ_IMAGE]
        covered = sum(
            _area(box) for box in pictures if _area(box) < LOGO * _area(whole) or written_on(box) < BACKGROUND
        )
        if covered >= LOGO * _area(whole) or (pictures and not n_letters):
            return PICTURES, covered >= SCAN * _area(whole) and not written_on(whole)
        segments = sum(raw.FPDFPath_CountSegments(one) for one in objects if one.type == raw.FPDF_PAGEOBJ_PATH)
        if segments > GLYPH * (n_letters + 1):
            return DRAWINGS, segments > OUTLINED and not written_on(whole)
    return UNMAPPED if UNKNOWN in text else None, False


def _bounds(one: Any) -> Box:
    box = one.get_bounds()
    while (one := one.container) is not None:
        box = one.get_matrix().on_rect(*box)
    return box


def _area(box: Box) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])


def _pages(numbers: Sequence[int]) -> str:
    """As in "pages 2-4, 9"."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"page{'s' * (len(numbers) > 1)} {listed}"
