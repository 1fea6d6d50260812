"""Parses XML that anyone may have written, and keeps each element's line for messages."""

from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from w2v_xla.data.manifests.rows import bad_line, whole_text

_LINE = " line"  # No attribute of the file can have this name.


def read_xml(path: str) -> Element:
    """Returns the root. Entities are declared in a DOCTYPE, so refusing that leaves none to expand or to fetch."""
    text = whole_text(path)
    content, builder, parser = text.lstrip(), TreeBuilder(), expat.ParserCreate()
    blank_lines = text.count("\n", 0, len(text) - len(content))

    def line() -> int:
        return blank_lines + parser.CurrentLineNumber

    def refuse_doctype(*_: object) -> None:
        raise bad_line(path, line(), "ELAN writes no DOCTYPE, and none is read. Remove it")

    parser.StartElementHandler = lambda tag, attributes: builder.start(tag, attributes | {_LINE: str(line())})
    parser.EndElementHandler, parser.CharacterDataHandler = builder.end, builder.data
    parser.StartDoctypeDeclHandler = refuse_doctype
    try:
        parser.Parse(content, True)
    except expat.ExpatError as error:
        fix = "Mend that line (in a text, & is &amp; and < is &lt;), or save the file again from ELAN"
        raise bad_line(path, line(), f"this is not whole XML: {expat.ErrorString(error.code)}. {fix}") from None
    return builder.close()


def line_of(element: Element) -> int:
    return int(element.attrib[_LINE])
