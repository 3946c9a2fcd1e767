"""The typed WGSL program. Names are resolved, conversions explicit, and loops have one form.

Nodes compare by identity. A name is kept for messages and signatures, never for decisions.
"""

from __future__ import annotations

from grammar.diagnostics import Diagnostic, Span
from grammar.frozen import frozen, frozen_by_identity
from grammar.texel_formats import TexelFormat
from grammar.types import Expression, Scalar, Space, Type

Constant = bool | int | float | tuple["Constant", ...]
"""A scalar, or the elements, columns or members of a composite. A u32 is never negative."""


@frozen_by_identity
class Symbol:
    """An immutable value: a `let` or a parameter. `builtin` is a parameter's `@builtin` name."""

    name: str
    type: Type
    span: Span
    builtin: str | None = None


@frozen_by_identity
class Variable:
    """A `var`. `type` is what it stores; `slot` is a resource's (group, binding)."""

    name: str
    type: Type
    space: Space
    span: Span
    writable: bool = True
    slot: tuple[int, int] | None = None
    initializer: Expression | None = None  # of a `var<private>`
    is_immediate: bool = False  # a uniform that the host sets directly; its `slot` is made up


@frozen
class Texture:
    """What a host binds to a texture variable. `layers` is the depth of a 3-D one."""

    format: TexelFormat
    width: int
    height: int = 1
    layers: int = 1

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.layers, self.height, self.width, len(self.format.channels)

    @property
    def size(self) -> int:
        """In bytes, with no padding between rows."""
        return self.layers * self.height * self.width * self.format.size


@frozen
class Sampler:
    """What a host binds to a sampler variable. `address` has a mode for each axis."""

    filter: str = "nearest"
    address: tuple[str, ...] = ("clamp-to-edge",) * 3


@frozen_by_identity
class Override:
    name: str
    type: Scalar
    span: Span
    id: int | None
    default: Expression | None


@frozen_by_identity
class Literal(Expression):
    """Any const-expression, evaluated."""

    value: Constant


@frozen_by_identity
class Use(Expression):
    symbol: Symbol


@frozen_by_identity
class OverrideUse(Expression):
    """Gone after `specialize`."""

    override: Override


@frozen_by_identity
class Address(Expression):
    """A pointer to `variable`."""

    variable: Variable


@frozen_by_identity
class Load(Expression):
    pointer: Expression


@frozen_by_identity
class Index(Expression):
    """An element of an array, vector (`v.x` too) or matrix. Of a pointer, a pointer to it."""

    base: Expression
    index: Expression


@frozen_by_identity
class Field(Expression):
    """Member number `index` of a struct. Of a pointer, a pointer to it."""

    base: Expression
    index: int


@frozen_by_identity
class Swizzle(Expression):
    """Two to four lanes of a vector value."""

    base: Expression
    lanes: tuple[int, ...]


@frozen_by_identity
class Unary(Expression):
    """`-`, `!` or `~`."""

    op: str
    operand: Expression


@frozen_by_identity
class Binary(Expression):
    """`op` is WGSL's token. A scalar beside a vector or matrix is not splatted."""

    op: str
    left: Expression
    right: Expression


@frozen_by_identity
class Construct(Expression):
    """A composite from its parts.

    A vector takes scalars and vectors of its own scalar type, or one scalar to splat. A matrix
    takes its columns, or all of its scalars. A zero value is a `Literal`.
    """

    parts: tuple[Expression, ...]


@frozen_by_identity
class Convert(Expression):
    """A scalar, vector or matrix converted, value by value, to the scalar type of `type`."""

    operand: Expression


@frozen_by_identity
class Builtin(Expression):
    """A built-in function by its WGSL name, `bitcast`, barriers and atomics included."""

    name: str
    arguments: tuple[Expression, ...]


@frozen_by_identity
class Call(Expression):
    function: Function
    arguments: tuple[Expression, ...]


@frozen_by_identity
class Statement:
    span: Span


Block = tuple[Statement, ...]
"""Scopes are resolved, so a nested `{ }` is spliced into its parent."""


@frozen_by_identity
class Let(Statement):
    symbol: Symbol
    value: Expression


@frozen_by_identity
class Declare(Statement):
    """A function's `var`. Each time it runs, the variable becomes `value`, or zero."""

    variable: Variable
    value: Expression | None


@frozen_by_identity
class Store(Statement):
    """`a op= b` and `a++` are a `Store` of a `Binary`, after a `Let` of the pointer if need be."""

    pointer: Expression
    value: Expression


@frozen_by_identity
class Evaluate(Statement):
    """A call statement, or `_ = value`."""

    value: Expression


@frozen_by_identity
class If(Statement):
    condition: Expression
    then: Block
    otherwise: Block


@frozen_by_identity
class Case:
    values: tuple[int, ...]
    is_default: bool
    body: Block


@frozen_by_identity
class Switch(Statement):
    selector: Expression
    cases: tuple[Case, ...]


@frozen_by_identity
class Loop(Statement):
    """Every loop. The condition of a `for` or `while` is a first `If(condition, (), (Break,))`."""

    body: Block
    continuing: Block
    break_if: Expression | None


@frozen_by_identity
class Break(Statement):
    """Leaves the nearest loop or switch."""


@frozen_by_identity
class Continue(Statement):
    pass


@frozen_by_identity
class Return(Statement):
    value: Expression | None


@frozen_by_identity
class Function:
    name: str
    parameters: tuple[Symbol, ...]
    result: Type | None
    body: Block
    span: Span


@frozen_by_identity
class EntryPoint:
    """A compute entry point, with what it uses, directly or through calls.

    Every parameter is one built-in value: a struct of them is rebuilt by a first `Let`.
    `variables` are the module-scope ones, resources first and in binding order.
    `bind_textures` makes buffers of the textures, and keeps what they were in `handles`.
    """

    function: Function
    workgroup_size: tuple[Expression, Expression, Expression]  # Literals after `specialize`
    variables: tuple[Variable, ...]
    overrides: tuple[Override, ...]
    subgroup_size: Expression | None = None  # from `@subgroup_size`
    handles: tuple[tuple[Variable, Texture | Sampler], ...] = ()

    @property
    def name(self) -> str:
        return self.function.name

    @property
    def resources(self) -> list[Variable]:
        """The variables that a host program binds."""
        return [variable for variable in self.variables if variable.slot is not None]

    @property
    def local_size(self) -> tuple[int, int, int]:
        """The workgroup size of a specialized entry point."""
        x, y, z = (
            size.value
            for size in self.workgroup_size
            if isinstance(size, Literal) and isinstance(size.value, int)
        )
        return x, y, z

    @property
    def fixed_subgroup_size(self) -> int | None:
        """The one that a specialized entry point asks for."""
        size = self.subgroup_size
        return size.value if isinstance(size, Literal) and isinstance(size.value, int) else None


@frozen_by_identity
class Module:
    """`unsupported` has the name of each compute entry point left out, with the reason."""

    entry_points: tuple[EntryPoint, ...]
    variables: tuple[Variable, ...]
    overrides: tuple[Override, ...]
    span: Span
    unsupported: tuple[tuple[str, Diagnostic], ...] = ()
    text: str = ""  # plain WGSL: preprocessed, and with every binding numbered
    digest: str = ""  # of the tokens, so comments and white space do not count
    includes: tuple[str, ...] = ()  # the paths that `#include` read
