"""Compiles the program's own files so that their loops report to `adapters/loops.py`. Nothing on disk changes.

    for x in items:        if __stepsafe__.watches(site):
        body        ->         with __stepsafe__.loop(site):
                                   for x in __stepsafe__.turns(items):
                                       body
                           else:
                               the loop as it was

A loop that turns out not to train soon takes the second branch, and costs nothing more. Line numbers stay.
"""

from __future__ import annotations

import ast
import collections
import copy
import os
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

HOOKS = "__stepsafe__"

# A compiler or a loader worker runs these, and they never hold a training loop.
_LEFT_ALONE = ("forward", "__getitem__", "__getitems__", "__len__")
_COMPILING_DECORATORS = re.compile("jit|compile|script|trace|vectorize|kernel|remote")
_TRAINING_CALLS = re.compile("backward|step|train.|.train|fit|epoch", re.IGNORECASE)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


class Site(NamedTuple):
    """One loop in the source."""

    name: str
    """It holds no line number, so that it outlasts an edit elsewhere in the file."""
    reads: tuple[str, ...]
    """The variables in the expression that a `for` goes over."""
    uses: tuple[str, ...]
    assigns: tuple[str, ...]
    from_environment: tuple[str, ...]
    """The variables in its file that are read from the environment, such as a port."""
    may_train: bool
    """Whether it calls something with a name like `train_epoch`, or a function of its file that calls `backward`."""


def compile_watched(source: bytes, file: str, *_mode: Any, **_options: Any) -> CodeType:
    tree = ast.parse(source, file)
    try:
        return compile(_Rewriter(tree, file).visit(tree), file, "exec", dont_inherit=True)
    except (SyntaxError, RecursionError):  # Python limits how deeply blocks nest, and each loop has gained one
        return compile(source, file, "exec", dont_inherit=True)


def _own_nodes(parent: ast.AST) -> Iterator[ast.AST]:
    """The nodes below `parent`, without those of the functions and classes that it defines."""
    for node in ast.iter_child_nodes(parent):
        yield node
        if not isinstance(node, _SCOPES):
            yield from _own_nodes(node)


def _names(tree: ast.AST, context: type[ast.expr_context]) -> tuple[str, ...]:
    return tuple(sorted({n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, context)}))


def _called(call: ast.Call) -> str:
    """`model.train()` only switches a mode, while `train(model)` may well train."""
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    return f"{name}()" if call.args or call.keywords or isinstance(call.func, ast.Name) else str(name)


def _hook(name: str, at: ast.AST, *arguments: ast.expr) -> ast.Call:
    function = ast.Attribute(ast.Name(HOOKS, ast.Load()), name, ast.Load())
    return ast.fix_missing_locations(ast.copy_location(ast.Call(function, list(arguments), []), at))


class _WithoutDeclarations(ast.NodeTransformer):
    """Python refuses a `global` that follows a use of the name, as it would in a loop's second copy."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Global | ast.Nonlocal):
            return ast.copy_location(ast.Pass(), node)
        return node if isinstance(node, _SCOPES) else self.generic_visit(node)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, tree: ast.Module, file: str) -> None:
        self._file = os.path.basename(file)
        self._function = ""
        self._depth = 0
        self._seen: collections.Counter[str] = collections.Counter()
        nodes = list(ast.walk(tree))
        backward = [node.lineno for node in nodes if isinstance(node, ast.Attribute) and node.attr == "backward"]
        functions = (node for node in nodes if isinstance(node, ast.FunctionDef))
        self._learning = {
            f"{each.name}()"
            for each in functions
            if any(each.lineno <= line <= (each.end_lineno or 0) for line in backward)
        }
        assignments = (node for node in nodes if isinstance(node, ast.Assign))
        self._from_environment = tuple(
            target.id
            for node in assignments
            if isinstance(target := node.targets[0], ast.Name)
            and any(getattr(part, "attr", None) in ("environ", "getenv") for part in ast.walk(node.value))
        )

    def visit_AsyncFunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        compiled = any(_COMPILING_DECORATORS.search(ast.unparse(each)) for each in node.decorator_list)
        if (
            compiled
            or node.name in _LEFT_ALONE
            or any(isinstance(n, ast.Yield | ast.YieldFrom) for n in _own_nodes(node))
        ):
            return node
        outer, self._function, self._depth = (self._function, self._depth), node.name, 0
        self.generic_visit(node)
        self._function, self._depth = outer
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """`next(batches)` is counted, so that a resume can bring the iterator back to its place."""
        self.generic_visit(node)
        is_next = isinstance(node.func, ast.Name) and node.func.id == "next" and node.args and not node.keywords
        if is_next and isinstance(node.args[0], ast.Name | ast.Attribute | ast.Subscript):
            return _hook("call_next", node, node.func, *node.args)
        return node

    def visit_Return(self, node: ast.Return) -> ast.AST:
        self.generic_visit(node)
        if self._depth:
            node.value = _hook("returning", node, *filter(None, [node.value]))
        return node

    def _loop(self, node: ast.For | ast.While) -> ast.AST:
        calls = [_called(n) for statement in node.body for n in ast.walk(statement) if isinstance(n, ast.Call)]
        if not calls:
            return self.generic_visit(node)
        site = self._site(node, any(_TRAINING_CALLS.search(name) or name in self._learning for name in calls))
        plain = _WithoutDeclarations().visit(copy.deepcopy(node))
        self._depth += 1
        self.generic_visit(node)
        self._depth -= 1
        if isinstance(node, ast.For):
            node.iter = _hook("turns", node.iter, node.iter)
        else:
            parts: list[ast.expr] = [_hook("before_test", node.test), _hook("tested", node.test, node.test)]
            node.test = ast.copy_location(ast.BoolOp(ast.And(), parts), node.test)
        entry = _hook("loop", node, ast.Constant(tuple(site)))  # type: ignore[arg-type]  # it takes tuples too
        watched: list[ast.stmt] = [ast.With([ast.withitem(entry)], [node])]
        if self._function and not self._depth and any(isinstance(n, ast.Return) for n in _own_nodes(node)):
            watched.append(ast.If(_hook("had_returned", node), [ast.Return(_hook("returned_value", node))], []))
        choice = ast.If(_hook("watches", node, ast.Constant(site.name)), watched, [plain])
        return ast.fix_missing_locations(ast.copy_location(choice, node))

    visit_For = visit_While = _loop

    def _site(self, node: ast.For | ast.While, may_train: bool) -> Site:
        header = f"for {ast.unparse(node.target)}" if isinstance(node, ast.For) else "while"
        name = f"{self._file}: {self._function}: {header}".replace(": : ", ": ")
        self._seen[name] += 1
        name += f" ({self._seen[name]})" if self._seen[name] > 1 else ""
        reads = _names(node.iter, ast.Load) if isinstance(node, ast.For) else ()
        return Site(
            name, reads, _names(node, ast.expr_context), _names(node, ast.Store), self._from_environment, may_train
        )
