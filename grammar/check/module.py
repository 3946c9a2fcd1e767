"""A whole module. Declarations come in any order, so each is checked when it is first used."""

from __future__ import annotations

from collections.abc import Sequence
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
from grammar.source import syntax

_KNOWN = {
    # The last three concern other stages only.
    "enable": ("f16", "subgroups", "clip_distances", "dual_source_blending", "primitive_index"),
    "requires": (
        "immediate_address_space",
        "packed_4x8_integer_dot_product",
        "pointer_composite_access",
        "readonly_and_readwrite_storage_textures",
        "subgroup_id",
        "subgroup_uniformity",
        "texture_and_sampler_let",
        "uniform_buffer_standard_layout",
        "unrestricted_pointer_parameters",
    ),
}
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


@dataclass(frozen=True, slots=True)
class _Checked:
    """`depth` and `calls` say how much nesting and how many calls a use of it brings along."""

    meaning: Meaning
    depth: int
    calls: _Calls | None


def check_module(nodes: Sequence[syntax.Node], span: Span, *, is_template: bool) -> ir.Module:
    has_compute = any(_has_stage(node, "compute") for node in nodes)
    try:
        extensions = _extensions(nodes)
    except Unsupported:
        if has_compute:
            raise
        return ir.Module((), (), (), span)
    return _ModuleChecker(nodes, extensions, is_template).check(span)


def _extensions(nodes: Sequence[syntax.Node]) -> list[str]:
    """Directives may stand anywhere, since templates put them after an `#include`."""
    names = []
    for node in (one for one in nodes if isinstance(one, syntax.Directive)):
        for name in node.names:
            if name.name not in _KNOWN[node.keyword]:
                raise Unsupported(
                    f"the extension `{name.name}` is not supported",
                    name.span,
                    help=f"`{node.keyword}` takes {', '.join(_KNOWN[node.keyword])}",
                )
            names.append(name.name)
    return names


class _ModuleChecker:
    def __init__(
        self, nodes: Sequence[syntax.Node], extensions: list[str], is_template: bool
    ) -> None:
        self._assertions = [node for node in nodes if isinstance(node, syntax.ConstAssert)]
        self._declarations: dict[str, syntax.Declaration] = {}
        for node in nodes:
            if isinstance(node, syntax.Declaration):
                if node.name in self._declarations:
                    raise redeclared(node, self._declarations[node.name].span)
                self._declarations[node.name] = node
        self._depth = Depth()
        self._environment = Environment(
            self._declarations, self._resolve, self._depth, extensions, is_template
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
                meanings.append(meaning := self._check_once(node).meaning)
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

    def _fresh(self) -> Expressions:
        return Expressions(Scope(self._environment))

    def _number_bindings(self) -> None:
        """A buffer with no `@binding` takes the next free number after the one before it."""
        written = {}
        for name, node in self._declarations.items():
            if isinstance(node, syntax.Value) and _is_buffer(node):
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


def _is_buffer(node: syntax.Value) -> bool:
    try:
        return bool(node.template) and address_space(node.template)[0] in ("uniform", "storage")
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
