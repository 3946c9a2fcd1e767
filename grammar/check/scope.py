"""What names mean at one point of the program, and how deep that point is."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager

from grammar import ir, limits
from grammar.diagnostics import CompileError, InvalidSource, Span, Unsupported
from grammar.frozen import frozen
from grammar.source import syntax
from grammar.types import Type

Meaning = ir.Literal | ir.OverrideUse | ir.Symbol | ir.Variable | ir.Function | Type

LEVEL = limits.OPERATORS_PER_LEVEL

_UNSUPPORTED = (
    (r"texture_(depth_)?cube(_array)?", "cube textures", "bind the faces as a `texture_2d_array`"),
    (r"texture_(depth_)?multisampled_\w+|textureNumSamples", "multisampled textures", ""),
    (r"sampler_comparison|texture\w+Compare(Level)?", "comparison samplers", ""),
    (r"textureSample(Bias)?", "implicit mip levels", "use `textureSampleLevel`"),
    (r"textureAtomic\w+", "texture atomics", "use a buffer"),
    (r"(dpd[xy]|fwidth)(Coarse|Fine)?", "derivatives", "only a fragment shader has them"),
    (r"[fiu]64", "64-bit numbers", "use 32-bit ones"),
    (r"[iu]16", "16-bit integers", "pack two in a u32"),
    (r"binding_array|(get|has)Resource", "arrays of bindings", "bind each buffer by itself"),
    (r"acceleration_structure|ray_query|Ray(Desc|Intersection)|RAY_\w+", "ray queries", ""),
    (r"coop_mat\w+", "wgpu's cooperative matrices", "use subgroup matrices"),
)


class Depth:
    """The nesting of the node being checked, and the deepest that it has been."""

    def __init__(self) -> None:
        self.current = 0
        self.deepest = 0

    def reach(self, below: int, span: Span) -> None:
        """Note something that goes `below` further down from here."""
        if self.current + below > self.deepest:
            self.deepest = self.current + below
            what = f"levels of nesting ({LEVEL} operators in a row count as one)"
            limits.enforce(self.deepest // LEVEL, limits.NESTING, what, span)

    @contextmanager
    def descend(self, span: Span, by: int = LEVEL) -> Iterator[None]:
        self.reach(by, span)
        self.current += by
        try:
            yield
        finally:
            self.current -= by


@frozen
class Environment:
    """What the scopes of one module share. `resolve` checks a declaration on its first use."""

    names: Collection[str]
    resolve: Callable[[syntax.Name], Meaning]
    depth: Depth
    extensions: Collection[str]
    is_template: bool


class Scope:
    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        self.depth = environment.depth
        self._blocks: list[dict[str, tuple[Meaning, Span]]] = []

    @contextmanager
    def block(self) -> Iterator[None]:
        self._blocks.append({})
        yield
        self._blocks.pop()

    def declare(self, node: syntax.Declaration, meaning: Meaning) -> None:
        if node.name in self._blocks[-1]:
            raise redeclared(node, self._blocks[-1][node.name][1])
        self._blocks[-1][node.name] = meaning, node.span

    def lookup(self, node: syntax.Name) -> Meaning | None:
        """None if the program does not declare the name, though WGSL may."""
        for block in reversed(self._blocks):
            if node.name in block:
                return block[node.name][0]
        return self.environment.resolve(node) if node.name in self.environment.names else None

    def require_f16(self, span: Span) -> None:
        if "f16" not in self.environment.extensions:
            raise InvalidSource(
                "f16 is not enabled", span, help="begin the file with `enable f16;`"
            )

    def unknown(self, node: syntax.Name, kind: str, others: Iterable[str] = ()) -> CompileError:
        """The error for a name that means nothing here. `others` are WGSL's own of that kind."""
        for pattern, feature, advice in _UNSUPPORTED:
            if re.fullmatch(pattern, node.name):
                message = f"{feature} are not supported: `{node.name}`"
                return Unsupported(message, node.span, help=advice)
        known = [*self.environment.names, *(name for one in self._blocks for name in one), *others]
        hints = [suggest(node.name, known)]
        if self.environment.is_template:
            hints.append(f"if it is a macro, pass -D {node.name}=VALUE")
        return InvalidSource(
            f"unknown {kind} `{node.name}`", node.span, help=" ".join(filter(None, hints))
        )


def suggest(name: str, known: Iterable[str]) -> str:
    from difflib import get_close_matches

    close = get_close_matches(name[:100], sorted(one for one in known if len(one) < 100), 1, 0.75)
    return f"did you mean `{close[0]}`?" if close else ""


def redeclared(node: syntax.Declaration, first: Span) -> InvalidSource:
    return InvalidSource(
        f"`{node.name}` is declared twice",
        node.span,
        labels=[(first, "first declared here")],
        help="rename one of them",
    )
