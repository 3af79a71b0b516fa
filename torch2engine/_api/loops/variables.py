"""Which local variables some statements read and assign."""

from __future__ import annotations

import ast
from collections.abc import Iterable

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def assigned_in(nodes: Iterable[ast.AST]) -> set[str]:
    found = set()
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            found.add(node.id)
        elif not isinstance(node, ast.comprehension):
            found |= assigned_in(ast.iter_child_nodes(node))
    return found


def read_in(nodes: Iterable[ast.AST]) -> set[str]:
    found = set()
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            found.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found |= {node.target.id, *read_in([node.value])}
        elif isinstance(node, _COMPREHENSIONS):
            own = assigned_in(each.target for each in node.generators)
            found |= (read_in(ast.iter_child_nodes(node)) - own) | read_in([node.generators[0].iter])
        else:
            found |= read_in(ast.iter_child_nodes(node))
    return found


def live_before(statements: Iterable[ast.stmt], live: set[str]) -> set[str]:
    """The names whose present values may be read: by the statements, or afterwards if they are among `live`."""
    for each in reversed(list(statements)):
        if isinstance(each, ast.Assign | ast.AnnAssign) and each.value is not None:
            targets = each.targets if isinstance(each, ast.Assign) else [each.target]
            live = (live - assigned_in(targets)) | read_in([each.value, *targets])
        elif isinstance(each, ast.If):
            live = live_before(each.body, live) | live_before(each.orelse, live) | read_in([each.test])
        elif isinstance(each, ast.For):
            inside = live_before(each.body, live) - assigned_in([each.target])
            live = live | inside | read_in([each.iter, each.target, *each.orelse])
        else:
            live = live | read_in([each])
    return live
