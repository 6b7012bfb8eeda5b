"""What profiles and messages call an op."""

import re

from wavo.graph.ops import Attend, Chain, Experts, Op


def describe(op: Op) -> str:
    rows = "many rows" if op.out.rows.dense else "steps"
    if isinstance(op, Chain):
        return f"linear {op.in_width} → {op.linear.columns}, {rows}" if op.linear else f"row-wise, {rows}"
    if isinstance(op, Experts):
        return f"experts {op.in_width} → {op.linear.columns // op.scores.width}, {rows}"
    if isinstance(op, Attend):
        return f"{'cross' if op.heads.cross else 'self'}-attention, {rows}"
    return " ".join(re.findall("[A-Z][a-z]*", type(op).__name__)).lower()
