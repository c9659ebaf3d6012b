"""An Expat-based XML tree with line numbers. Entity declarations are rejected and external DTDs are not loaded."""

from dataclasses import dataclass, field
from xml.parsers import expat

from bayesppl.errors import BayespplError
from bayesppl.formats.network_builder import MAX_SYNTAX_ELEMENTS, NetworkBuilder
from bayesppl.formats.unsupported import format_unsupported_error
from bayesppl.spec import limits

# Expat iterates over the attributes declared in the DTD for each element, which allows quadratic run time.
MAX_DECLARED_ATTRIBUTES = 200
# The root elements of other XML formats, each with that format's extension.
_UNSUPPORTED_ROOT_TAGS = {"probmodelxml": ".pgmx", "analysisnotebook": ".xbn"}


@dataclass(slots=True)
class Element:
    """An XML element. The tag has no namespace prefix; the tag and the attribute names are lowercase."""

    tag: str
    attributes: dict[str, str]
    line: int
    children: list[Element] = field(default_factory=list)
    text_chunks: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.text_chunks).strip()

    def find_children(self, tag: str) -> list[Element]:
        return [child for child in self.children if child.tag == tag]

    def get_unique_child(self, tag: str, builder: NetworkBuilder, variable_name: str = "") -> Element:
        """Return the only child with `tag`, or raise an error that is prefixed with `variable_name`."""
        children = self.find_children(tag)
        if len(children) != 1:
            problem = f"<{self.tag}> has {len(children)} <{tag}> elements; give it exactly one"
            raise builder.make_error(self.line, f"{variable_name}: {problem}" if variable_name else problem)
        return children[0]


def parse_xml(content: bytes, root_tag: str, builder: NetworkBuilder) -> Element:
    """Parse a document and return its root element, which must have the tag `root_tag`."""
    root = _TreeBuilder(builder).parse_document(content)
    if root.tag in _UNSUPPORTED_ROOT_TAGS:
        raise builder.make_error(root.line, format_unsupported_error(_UNSUPPORTED_ROOT_TAGS[root.tag]))
    if root.tag != root_tag:
        raise builder.make_error(
            root.line,
            f"the root element is <{root.tag}>, not <{root_tag}>; "
            "XMLBIF (<BIF>) has the extension .xml, .xmlbif or .bifxml, and XDSL (<smile>) has .xdsl",
        )
    return root


class _TreeBuilder:
    def __init__(self, builder: NetworkBuilder) -> None:
        self.builder = builder
        self.stack = [Element("", {}, 0)]
        self.element_count = self.declared_attribute_count = 0
        self.parser = parser = expat.ParserCreate()
        parser.buffer_text = parser.specified_attributes = True
        parser.StartElementHandler = self._start_element
        parser.EndElementHandler = lambda _: self.stack.pop()
        parser.CharacterDataHandler = lambda text: self.stack[-1].text_chunks.append(text)
        parser.EntityDeclHandler = parser.SkippedEntityHandler = self._reject_entity
        parser.AttlistDeclHandler = self._count_declared_attribute

    def parse_document(self, content: bytes) -> Element:
        try:
            self.parser.Parse(content, True)
        except expat.ExpatError as error:
            remedy = "check that the file is complete, in the encoding it declares, with & and < as &amp; and &lt;"
            raise self._make_error(f"is not valid XML ({expat.ErrorString(error.code)}); {remedy}") from None
        except LookupError, ValueError:
            raise self._make_error("declares an unsupported encoding; save the file as UTF-8") from None
        return self.stack[0].children[0]

    def _make_error(self, message: str) -> BayespplError:
        return self.builder.make_error(self.parser.CurrentLineNumber, message)

    def _start_element(self, tag: str, attributes: dict[str, str]) -> None:
        self.element_count += 1
        if self.element_count > MAX_SYNTAX_ELEMENTS:
            raise self.builder.make_limit_error("elements", MAX_SYNTAX_ELEMENTS, self.parser.CurrentLineNumber)
        if len(self.stack) > limits.MAX_NESTING_DEPTH:
            problem = f"elements nest deeper than the limit of {limits.MAX_NESTING_DEPTH} levels"
            raise self._make_error(f"{problem}; is it the right file?")
        lowercase_attributes = {name.lower(): value for name, value in attributes.items()}
        element = Element(tag.rpartition(":")[2].lower(), lowercase_attributes, self.parser.CurrentLineNumber)
        self.stack[-1].children.append(element)
        self.stack.append(element)

    def _reject_entity(self, name: str, *_: object) -> None:
        raise self._make_error(f"uses the entity {name[:40]!r}, and entities are never expanded; inline its text")

    def _count_declared_attribute(self, *_: object) -> None:
        self.declared_attribute_count += 1
        if self.declared_attribute_count > MAX_DECLARED_ATTRIBUTES:
            problem = f"declares more than the limit of {MAX_DECLARED_ATTRIBUTES} attributes"
            raise self._make_error(f"{problem}; remove the DTD")
