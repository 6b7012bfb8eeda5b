"""A transcript as a document to read and quote from: Markdown, or DOCX for word processors."""

import io
import re
import zipfile
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING

from wavo.languages import NAMES, runs_right_to_left
from wavo.output.paragraphs import Paragraph, clock, paragraphs_of
from wavo.output.transcript import Transcript, printable

if TYPE_CHECKING:
    from docx.text.paragraph import Paragraph as DocxParagraph

_MARKUP = re.compile(r"[\\`*_\[\]<>&~$|#]")  # within a line, in CommonMark and on GitHub
_TEMPLATE_DATES = re.compile(rb"<dcterms:(created|modified) [^>]*>[^<]*</dcterms:\1>")
_GREY = "666666"


def markdown(transcript: Transcript) -> str:
    blocks = [f"# {_escaped(_title(transcript))}"]
    for paragraph in paragraphs_of(transcript):
        speaker = f"**{_escaped(paragraph.speaker)}:** " if paragraph.speaker else ""
        text = _escaped(paragraph.text)
        blocks.append(f"[{clock(paragraph.start)}] {speaker}{text if paragraph.language else f'*{text}*'}")
    return "\n\n".join(blocks) + "\n"


def docx(transcript: Transcript) -> bytes:
    from docx import Document  # slow to import

    document = Document()
    properties = document.core_properties
    properties.title = printable(_title(transcript))[:255]  # the format's limit
    properties.author = properties.comments = ""  # the library would sign it
    document.add_heading(printable(_title(transcript)), level=0)
    last = document.add_paragraph()  # appending searches the whole document, and inserting does not
    for paragraph in paragraphs_of(transcript):
        _fill(last.insert_paragraph_before(), paragraph)
    document.save(saved := io.BytesIO())
    return _without_dates(saved)


def _fill(target: "DocxParagraph", paragraph: Paragraph) -> None:
    from docx.oxml import OxmlElement
    from docx.oxml.ns import qn
    from docx.shared import RGBColor

    target.add_run(f"[{clock(paragraph.start)}] ").font.color.rgb = RGBColor.from_string(_GREY)
    if paragraph.speaker:
        target.add_run(f"{printable(paragraph.speaker)}: ").bold = True
    run = target.add_run(printable(paragraph.text))
    if not paragraph.language:
        run.italic = True
        return
    # The library has no calls for a paragraph's direction, or for the language in which spelling is checked.
    if runs_right_to_left(paragraph.text, paragraph.language):
        run.font.rtl = True
        target.paragraph_format.element.get_or_add_pPr().append(OxmlElement("w:bidi"))
    if paragraph.language in NAMES:
        attribute = qn("w:bidi" if run.font.rtl else "w:val")
        run.element.get_or_add_rPr().append(OxmlElement("w:lang", {attribute: paragraph.language}))


def _without_dates(archive: io.BytesIO) -> bytes:
    """The same transcript must give the same bytes, or each writing would make a backup of the last."""
    with zipfile.ZipFile(archive) as dated, zipfile.ZipFile(plain := io.BytesIO(), "w") as undated:
        for name in dated.namelist():
            content = _TEMPLATE_DATES.sub(b"", dated.read(name))
            undated.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return plain.getvalue()


def _title(transcript: Transcript) -> str:
    return PureWindowsPath(transcript.source or "").stem.strip() or "Transcript"  # it takes either kind of slash


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text).strip())
