"""The types of subgroup matrices, as Chromium's experimental extension spells them."""

from grammar.check.properties import enforce_value_limit
from grammar.diagnostics import InvalidSource, Span
from grammar.types import F16, F32, I32, U32, Array, Member, SubgroupMatrix, size_of

MATRIX_TYPES = {f"subgroup_matrix_{role}": role for role in ("left", "right", "result")}
MATRIX_FUNCTIONS = frozenset(
    f"subgroupMatrix{name}"
    for name in (
        *("Load", "Store", "Multiply", "MultiplyAccumulate"),
        *("ScalarAdd", "ScalarSubtract", "ScalarMultiply"),
    )
)
MATRIX_WORDS = ("u8", "i8", "row_major", "col_major")
"""What their template lists take besides types and numbers."""

_COMPONENTS = {"f32": F32, "f16": F16, "i32": I32, "u32": U32, "i8": I32, "u8": U32}


def matrix_type(role: str, component: str, columns: int, rows: int, span: Span) -> SubgroupMatrix:
    if component not in _COMPONENTS:
        raise InvalidSource(f"a subgroup matrix cannot hold {component}", span)
    scalar = _COMPONENTS[component]
    cells = Array(Array(scalar, columns), rows)
    enforce_value_limit(cells, span)
    name = f"subgroup_matrix_{role}<{component}, {columns}, {rows}>"
    members = (Member("cells", cells, 0),)
    return SubgroupMatrix(
        name, members, size_of(cells), size_of(scalar), role, component, scalar, columns, rows
    )
