// The row table; wavo/graph/rows.py explains each column.

#struct Row

// A dispatch covers rows [first, stop): all of them, unless that would keep the GPU too long.
struct Table {
    first: u32,
    stop: u32,
    rows: array<Row>,
}

#if ADVANCED
@bind var<storage, read_write> table: Table;
#else
@bind var<storage, read> table: Table;
#endif

// Stands in for minus infinity, which fast-math compilers assume away.
const LOWEST = -1e30f;

// Commands are made for a round number of rows, so that they can be used again. Those past the table's are spare.
fn is_spare(row: u32) -> bool {
    return row >= table.stop;
}

// Whether the row has sampled an end token in an earlier step of this run. Nothing more need be computed for it.
fn has_ended(row: u32) -> bool {
    return is_spare(row) || table.rows[min(row, table.stop - 1u)].token < 0;
}
