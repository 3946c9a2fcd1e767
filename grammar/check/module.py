"""A whole module. Declarations come in any order, so each is checked when it is first used."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from grammar import ir, limits
from grammar.check import declarations
from grammar.check.attributes import Attributes
from grammar.check.entry_points import entry_point
from grammar.check.expressions import Expressions
from grammar.check.scope import Depth, Environment, Meaning, Scope, redeclared
from grammar.check.statements import check_assertion
from grammar.check.type_names import address_space
from grammar.diagnostics import InvalidSource, Span, Unsupported
from grammar.frozen import frozen
from grammar.source import syntax

_OTHER_STAGES = ("vertex", "fragment", "task", "mesh")


@dataclass(slots=True)
class _Calls:
    """The calls that a function makes, with those that its callees make."""

    depth: int = 0
    count: int = 0

    def add(self, callee: _Calls, span: Span) -> None:
        self.depth = max(self.depth, callee.depth + 1)
        self.count += callee.count + 1
        limits.enforce(self.depth, limits.CALL_DEPTH, "calls inside one another", span)
        limits.enforce(self.count, limits.INLINED_CALLS, "calls once inlined", span)


@frozen
class _Checked:
    """`depth` and `calls` say how much nesting and how many calls a use of it brings along."""

    meaning: Meaning
    depth: int
    calls: _Calls | None


def check_module(nodes: Sequence[syntax.Node], span: Span, *, is_template: bool) -> ir.Module:
    # Any extension may be named. What it adds is refused where it is used, if nxpu lacks it.
    directives = (node for node in nodes if isinstance(node, syntax.Directive))
    extensions = [name.name for directive in directives for name in directive.names]
    return _ModuleChecker(nodes, extensions, is_template).check(span)


def check_functions(
    nodes: Sequence[syntax.Node], given: Mapping[str, Meaning]
) -> dict[str, Meaning]:
    """The declarations of a module of nxpu's own, which may use the names in `given`."""
    checker = _ModuleChecker(nodes, ["f16"], False, given)
    declared = (node for node in nodes if isinstance(node, syntax.Declaration))
    return {node.name: checker.meaning_of(node) for node in declared}


class _ModuleChecker:
    def __init__(
        self,
        nodes: Sequence[syntax.Node],
        extensions: list[str],
        is_template: bool,
        given: Mapping[str, Meaning] | None = None,
    ) -> None:
        self._given = given or {}
        self._assertions = [node for node in nodes if isinstance(node, syntax.ConstAssert)]
        self._declarations: dict[str, syntax.Declaration] = {}
        for node in nodes:
            if isinstance(node, syntax.Declaration):
                if node.name in self._declarations:
                    raise redeclared(node, self._declarations[node.name].span)
                self._declarations[node.name] = node
        self._depth = Depth()
        self._environment = Environment(
            {*self._declarations, *self._given}, self._resolve, self._depth, extensions, is_template
        )
        self._checked: dict[str, _Checked | Unsupported] = {}
        self._in_progress: dict[str, _Calls] = {}
        self._slots: dict[str, tuple[int, int]] = {}

    def check(self, span: Span) -> ir.Module:
        self._number_bindings()
        meanings, entries, refusals = [], [], {}
        for name, node in self._declarations.items():
            is_entry = _has_stage(node, "compute")
            if _has_stage(node, *_OTHER_STAGES) and not is_entry:
                continue
            try:
                meanings.append(meaning := self.meaning_of(node))
                if is_entry:
                    assert isinstance(node, syntax.Function) and isinstance(meaning, ir.Function)
                    entries.append(entry_point(node, meaning, self._declarations, self._fresh()))
            except Unsupported as refusal:
                # What no compute entry point uses may be anything.
                if is_entry:
                    refusals[name] = refusal
        if refusals and not entries:
            raise next(iter(refusals.values()))
        for assertion in self._assertions:
            check_assertion(assertion, self._fresh())
        overrides = tuple(one.override for one in meanings if isinstance(one, ir.OverrideUse))
        _check_distinct_ids(overrides)
        return ir.Module(
            tuple(entries),
            tuple(one for one in meanings if isinstance(one, ir.Variable)),
            overrides,
            span,
            tuple((name, refusal.diagnostic) for name, refusal in refusals.items()),
        )

    def meaning_of(self, node: syntax.Declaration) -> Meaning:
        return self._check_once(node).meaning

    def _fresh(self) -> Expressions:
        return Expressions(Scope(self._environment))

    def _number_bindings(self) -> None:
        """A resource with no `@binding` takes the next free number after the one before it."""
        written = {}
        for name, node in self._declarations.items():
            if isinstance(node, syntax.Value) and _is_resource(node):
                attributes = Attributes(node.attributes, ("group", "binding"), self._fresh())
                written[name] = attributes.integer("group") or 0, attributes.integer("binding")
        taken = set(written.values())
        following: dict[int, int] = {}
        for name, (group, binding) in written.items():
            if binding is None:
                binding = following.get(group, 0)
                while (group, binding) in taken:
                    binding += 1
                taken.add((group, binding))
            following[group] = binding + 1
            self._slots[name] = group, binding

    def _resolve(self, use: syntax.Name) -> Meaning:
        if use.name in self._given:
            return self._given[use.name]
        node = self._declarations[use.name]
        if _has_stage(node, "compute", *_OTHER_STAGES):
            raise InvalidSource(f"`{use.name}` is an entry point, so it cannot be used", use.span)
        if use.name in self._in_progress:
            names = list(self._in_progress)
            cycle = " -> ".join([*names[names.index(use.name) :], use.name])
            raise InvalidSource(
                f"`{use.name}` is defined in terms of itself: {cycle}",
                use.span,
                help="WGSL has no recursion",
            )
        checked = self._check_once(node)
        self._depth.reach(checked.depth, use.span)
        if checked.calls and self._in_progress:
            next(reversed(self._in_progress.values())).add(checked.calls, use.span)
        return checked.meaning

    def _check_once(self, node: syntax.Declaration) -> _Checked:
        if node.name not in self._checked:
            depth = self._depth
            outer, depth.deepest = depth.deepest, depth.current
            self._in_progress[node.name] = _Calls()
            try:
                meaning = self._check(node)
                # A constant or a type is finished, while the rest is entered again at each use.
                is_entered = isinstance(meaning, ir.Function | ir.OverrideUse | ir.Variable)
                self._checked[node.name] = _Checked(
                    meaning,
                    depth.deepest - depth.current if is_entered else 0,
                    self._in_progress[node.name] if isinstance(meaning, ir.Function) else None,
                )
            except Unsupported as refusal:
                self._checked[node.name] = refusal
            finally:
                del self._in_progress[node.name]
                depth.deepest = outer
        checked = self._checked[node.name]
        if isinstance(checked, Unsupported):
            raise checked.with_traceback(None)
        return checked

    def _check(self, node: syntax.Declaration) -> Meaning:
        expressions = self._fresh()
        with self._depth.descend(node.span):
            match node:
                case syntax.Function():
                    return declarations.function(node, expressions)
                case syntax.Struct():
                    return declarations.struct(node, expressions)
                case syntax.Alias():
                    return expressions.type(node.type)
                case syntax.Value(keyword="const"):
                    return declarations.constant(node, expressions)
                case syntax.Value(keyword="override"):
                    return declarations.override(node, expressions)
            assert isinstance(node, syntax.Value)
            return declarations.variable(node, self._slots.get(node.name), expressions)


def _has_stage(node: syntax.Node, *stages: str) -> bool:
    return isinstance(node, syntax.Function) and any(map(node.has, stages))


def _is_resource(node: syntax.Value) -> bool:
    if not node.template:
        return node.keyword == "var"  # a texture or a sampler
    try:
        return address_space(node.template)[0] in ("uniform", "storage")
    except Unsupported:
        return False


def _check_distinct_ids(overrides: Sequence[ir.Override]) -> None:
    owners: dict[int, ir.Override] = {}
    for override in overrides:
        if override.id is not None and owners.setdefault(override.id, override) is not override:
            raise InvalidSource(
                f"`@id({override.id})` is given twice",
                override.span,
                labels=[(owners[override.id].span, "first given here")],
            )
