"""The variables that each statement of a source file names, and the functions that it calls."""

import ast
import linecache
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

Name = tuple[str, ...]
"""A variable, and the attributes that follow it."""
_BODIES = {"body", "orelse", "finalbody", "handlers", "cases"}


@dataclass(eq=False)
class Statement:
    """Of a compound one, only the header. Several on one line count as one."""

    line: int
    reads: dict[Name, None] = field(default_factory=dict)
    assigns: dict[Name, None] = field(default_factory=dict)
    calls: dict[str, None] = field(default_factory=dict)
    is_a_branch: bool = False


@cache
def statements_of(file: str) -> dict[int, Statement]:
    """By each of their lines. A file that cannot be read has none."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):
        return {}
    by_line: dict[int, Statement] = {}
    for node in (each for each in ast.walk(tree) if isinstance(each, ast.stmt)):
        statement, parts = by_line.setdefault(node.lineno, Statement(node.lineno)), list(_header(node))
        for part in parts:
            _add(statement, part, frozenset())
        statement.is_a_branch |= isinstance(node, ast.If | ast.Match)
        if isinstance(node, ast.AugAssign) and (name := _name_of(node.target)):
            statement.reads[name] = None
        last = max((getattr(each, "end_lineno", 0) for part in parts for each in ast.walk(part)), default=0)
        for line in range(node.lineno, last + 1):
            by_line.setdefault(line, statement)
    return by_line


def _header(node: ast.stmt) -> Iterator[ast.AST]:
    for name, value in ast.iter_fields(node):
        if name not in _BODIES:
            yield from (each for each in (value if isinstance(value, list) else [value]) if isinstance(each, ast.AST))


def _add(statement: Statement, node: ast.AST, local: frozenset[str]) -> None:
    """`local` has the variables of the comprehensions around it."""
    if isinstance(node, ast.Name | ast.Attribute) and (name := _name_of(node)):
        if name[0] not in local:
            (statement.reads if isinstance(node.ctx, ast.Load) else statement.assigns)[name] = None
        return
    for loop in getattr(node, "generators", ()):
        local |= {each.id for each in ast.walk(loop.target) if isinstance(each, ast.Name)}
    for child in ast.iter_child_nodes(node):
        _add(statement, child, local)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name | ast.Attribute):
        called = _name_of(node.func) or ("", getattr(node.func, "attr", ""))
        statement.calls[".".join(called)] = None
    elif isinstance(node, ast.Set | ast.SetComp):
        statement.calls["set"] = None


def _name_of(node: ast.expr) -> Name | None:
    if isinstance(node, ast.Attribute):
        return (*owner, node.attr) if (owner := _name_of(node.value)) else None
    return (node.id,) if isinstance(node, ast.Name) else None
