"""Changes, adds, moves and removes the calls of method chains, and keeps comments and layout."""

import ast
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import libcst as cst
from libcst import matchers
from libcst.metadata import MetadataWrapper, ParentNodeProvider, PositionProvider

from uplift_nb._core import parsing
from uplift_nb._core.edits import ChangedSource, split_lines
from uplift_nb._experiments.editing import bytecode
from uplift_nb._experiments.editing.arguments import set_arguments
from uplift_nb._experiments.editing.layout import Chain, Link, is_restatement, text_of
from uplift_nb._experiments.editing.program import Document, NoDiff, Place


@dataclass(frozen=True, eq=False)
class Call:
    """One call of the changed code: that at `place` with other arguments, or else a new one."""

    place: Place | None = None
    method: str = ""  # in place of the one that is written there
    arguments: Mapping[str, str | None] = field(default_factory=dict)  # as for `set_arguments`
    parameters: Sequence[str] = ()
    text: str = ""  # of a new one, such as "cache()"
    setup: Sequence[str] = ()  # statements that have to come before it
    imports: Sequence[str] = ()


# What is to stand at each place, in order. A call that is moved is listed where it goes.
Edits = Mapping[Place, Sequence[Call]]


class Editor:
    def __init__(self) -> None:
        self._trees: dict[Document, _Tree] = {}

    def apply(self, edits: Edits) -> tuple[ChangedSource, ...]:
        documents = sorted({place.document for place in edits}, key=lambda d: (d.cell or 0, d.name))
        old = [self._tree(document).module for document in documents]
        new = [
            module.visit(_Rewriter(self, self._tree(document), edits))
            for document, module in zip(documents, old, strict=True)
        ]
        if _comments(old) != _comments(new):
            raise NoDiff("a comment there would be lost")
        if not all(parsing.parse_or_skip(module.code).body or not module.body for module in new):
            raise NoDiff("the changed code would not compile")
        changed = (d.changed_to(module.code) for d, module in zip(documents, new, strict=True))
        return tuple(source for source in changed if source.after != source.before)

    def read_back(self, call: Call) -> ast.Call:
        """The call as the changed code has it."""
        [statement] = parsing.parse(f"({text_of(self.link_of(call).call)})").body
        return bytecode.calls_in(statement)[0]

    def link_of(self, call: Call, written: Link | None = None) -> Link:
        """`written` is the call at its place, with the edits inside its arguments."""
        if call.place is None:
            return Link(cst.ensure_type(cst.parse_expression(f"_.{call.text}"), cst.Call))
        link = written or self._tree(call.place.document).link_at(call.place)
        node = set_arguments(link.call, call.arguments, call.parameters)
        if call.method:
            node = node.with_changes(func=node.func.with_changes(attr=cst.Name(call.method)))
        return replace(link, call=node)

    def _tree(self, document: Document) -> "_Tree":
        if document not in self._trees:
            self._trees[document] = _Tree(document)
        return self._trees[document]


class _Tree:
    """A document as libcst has it."""

    def __init__(self, document: Document) -> None:
        wrapper = MetadataWrapper(cst.parse_module(document.python), unsafe_skip_copy=True)
        self.document, self.module = document, wrapper.module
        self.parents: Mapping[Any, Any] = wrapper.resolve(ParentNodeProvider)
        self.spans = wrapper.resolve(PositionProvider)
        calls = (node for node in self.spans if isinstance(node, cst.Call))
        self._calls = {(self.spans[n].end.line, self.spans[n].end.column): n for n in calls}

    def call_at(self, place: Place) -> cst.Call:
        line = place.call.end_lineno or 0
        # Python counts a line's bytes, and libcst its characters.
        start = split_lines(self.document.python)[line - 1].encode()[: place.call.end_col_offset]
        return self._calls[line, len(start.decode())]

    def link_at(self, place: Place) -> Link:
        """With the comments that belong to it."""
        call = self.call_at(place)
        statement = self.statement_of(call)
        if is_restatement(statement) and statement.body[0].value is call:
            return Link.of_statement(statement)
        return next(link for link in Chain(self.end_of(call)).links if link.call is call)

    def end_of(self, call: cst.Call) -> cst.Call:
        """The last call of its chain."""
        dot = self.parents[call]
        following = self.parents.get(dot)
        is_chained = isinstance(dot, cst.Attribute) and isinstance(following, cst.Call)
        return self.end_of(following) if is_chained and not call.lpar else call  # type: ignore[arg-type]

    def statement_of(self, node: Any, blocks: Any = (cst.Module, cst.IndentedBlock)) -> Any:
        parent = self.parents[node]
        return node if isinstance(parent, blocks) else self.statement_of(parent, blocks)


class _Rewriter(cst.CSTTransformer):
    def __init__(self, editor: Editor, tree: _Tree, edits: Edits) -> None:
        super().__init__()
        self._editor, self._tree = editor, tree
        own = {place: calls for place, calls in edits.items() if place.document is tree.document}
        self._edits = {tree.call_at(place): (place, calls) for place, calls in own.items()}
        self._ends = {tree.end_of(call) for call in self._edits}
        statements = matchers.findall(tree.module, matchers.SimpleStatementLine())
        self._restated = {_target_of(each) for each in statements if is_restatement(each)}
        # By statement: the lines that go before it, and the calls that become statements after it.
        self._before: dict[cst.CSTNode, dict[str, None]] = defaultdict(dict)
        self._comments: dict[cst.CSTNode, list[cst.EmptyLine]] = defaultdict(list)
        self._after: dict[cst.CSTNode, list[Link]] = {}
        self._emptied: set[cst.CSTNode] = set()  # they would only say `ds = ds`
        for node, (_, calls) in self._edits.items():
            for call in calls:
                self._before[self._place_for_imports(node)] |= dict.fromkeys(call.imports)
                self._before[tree.statement_of(node)] |= dict.fromkeys(call.setup)

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        if original_node in self._ends:
            return self._rewrite_chain(original_node, updated_node)
        if any(original_node in each for each in (self._before, self._comments, self._after)):
            return self._rewrite_statement(original_node, updated_node)
        return updated_node

    def _rewrite_chain(self, original: cst.Call, updated: cst.Call) -> cst.BaseExpression:
        statement, chain = self._tree.statement_of(original), Chain(updated)
        is_assigned = _target_of(statement) and statement.body[0].value is original
        if is_assigned and is_restatement(statement):
            link = replace(Link.of_statement(statement), call=updated)
            self._after[statement] = list(self._links_for(original, link))
            return updated
        links: list[Link] = []
        for old, link in zip(Chain(original).links, chain.links, strict=True):
            links += self._links_for(old.call, link)
        if is_assigned and not links and chain.root_text == _target_of(statement):
            self._emptied.add(statement)
        # Where the user writes a statement for each stage, new ones at the end get theirs too.
        if is_assigned and _target_of(statement) in self._restated and not chain.line_break:
            kept = max((n for n, link in enumerate(links) if link.gap), default=0) + 1
            links, self._after[statement] = links[:kept], links[kept:]
        is_whole = self._tree.parents[self._tree.parents[original]] is statement
        may_wrap = is_whole and isinstance(self._tree.parents[original], cst.Assign | cst.Return)
        column = self._tree.spans[original].start.column if may_wrap else None
        node, comments = chain.write(links, column, self._tree.module.default_indent)
        self._comments[statement] += comments
        return node

    def _links_for(self, original: cst.Call, link: Link) -> Iterator[Link]:
        if original not in self._edits:
            yield link
            return
        place, calls = self._edits[original]
        for call in calls:
            if call.place == place:
                yield self._editor.link_of(call, link)
            else:
                yield replace(self._editor.link_of(call), gap=None)

    def _rewrite_statement(self, original: Any, updated: Any) -> Any:
        after = [link.as_statement(original) for link in self._after.get(original, ())]
        if is_restatement(original) and original in self._after:
            # Its comments have gone with its call.
            own, leading = after, [line for line in original.leading_lines if not line.comment]
        elif original in self._emptied and not _comments([original]):
            own, leading = [], list(original.leading_lines)
        else:
            first = updated.with_changes(leading_lines=self._comments[original])
            own, leading = [first, *after], list(original.leading_lines)
        statements = [*map(cst.parse_statement, self._before[original]), *own]
        if not statements:
            return cst.RemovalSentinel.REMOVE
        head = statements[0].with_changes(leading_lines=[*leading, *statements[0].leading_lines])
        return cst.FlattenSentinel([head, *statements[1:]])

    def _place_for_imports(self, node: cst.Call) -> cst.CSTNode:
        """The document's last import before the call, or else the statement that holds the call."""
        body = list(self._tree.module.body)
        own = self._tree.statement_of(node, cst.Module)
        is_import = matchers.SimpleStatementLine([matchers.Import() | matchers.ImportFrom()])
        imports = [
            each
            for each in body[: body.index(own)]
            if matchers.matches(each, is_import) and "__future__" not in text_of(each)
        ]
        return imports[-1] if imports else own


def _target_of(statement: Any) -> str | None:
    assigns = matchers.SimpleStatementLine([matchers.Assign([matchers.AssignTarget()])])
    is_simple = matchers.matches(statement, assigns)
    return text_of(statement.body[0].targets[0].target) if is_simple else None


def _comments(nodes: Sequence[cst.CSTNode]) -> Counter[str]:
    return Counter(text_of(c) for each in nodes for c in matchers.findall(each, matchers.Comment()))
