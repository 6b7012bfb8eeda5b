// A chain's epilogue, on four adjacent columns: bias, gate, activation, residual and rotation. All that it reads is
// loaded by `load_operands`, so that a thread can ask for all of its rows' operands before it waits for any.

#include parts/rows
#include parts/vectors
#include parts/functions

#if RESIDUAL
@bind var<storage, read> residual: array<$PACK>;
#endif

struct Operands {
    bias: vec4f,
    residual: vec4f,
    turn: vec4f,  // the (cos, sin) of each pair
}

// What the epilogue needs of the row table.
struct Place {
    row: u32,
    position: i32,
    slot: u32,
}

fn load_place(row: u32) -> Place {
    let inside = min(row, table.stop - 1u);
    return Place(row, table.rows[inside].position, u32(table.rows[inside].slot));
}

// Where four columns go in a row of results. With a gate they give two.
fn first_result(column: u32) -> u32 {
    return (FIRST_COLUMN + column) / 4u * RESULTS;
}

#if ROTARY_QUADS
fn times(a: vec4f, b: vec4f) -> vec4f {
    return a.xxzz * b + a.yyww * vec4f(-b.y, b.x, -b.w, b.z);
}

// The table comes from the host, whose trigonometry is exact. Each digit of the position selects one entry.
fn load_turn(position: i32, quad: u32) -> vec4f {
    var digits = u32(abs(position));
    var turn = vec4f(1.0, 0.0, 1.0, 0.0);
#for i in TURN_LEVELS
    turn = times(turn, vectors[FIRST_TURN + (${i}u * ROPE_STEPS + digits % ROPE_STEPS) * ROTARY_QUADS + quad]);
    digits /= ROPE_STEPS;
#endfor
    return select(turn, turn * vec4f(1.0, -1.0, 1.0, -1.0), position < 0);
}
#endif

// `wanted` is a multiple of 4, and counts from this dispatch's first column.
fn load_operands(place: Place, wanted: u32) -> Operands {
    let column = min(wanted, (COLUMNS - 1u) / 4u * 4u);
    var operands = Operands(load_bias(column), vec4f(), vec4f());
#if RESIDUAL
    let first = min(place.row, table.stop - 1u) * (WIDTH + CACHE_WIDTH);
#if IS_RAGGED
#for i in RESULTS
    operands.residual[$i] = residual[first + min(first_result(column) + ${i}u, WIDTH - 1u)];
#endfor
#else
    let loaded = residual[(first + first_result(column)) / RESULTS];
#for i in RESULTS
    operands.residual[$i] = loaded[$i];
#endfor
#endif
#endif
#if ROTARY_QUADS
    let is_value = first_result(column) >= WIDTH + CACHE_WIDTH / 2u;
    operands.turn = load_turn(select(place.position, 0, is_value), first_result(column) / 4u % ROTARY_QUADS);
#endif
    return operands;
}

fn finish(sums: vec4f, operands: Operands) -> vec4f {
    var x = sums + operands.bias;
#if GATE
    x = x.xzxz * apply_$GATE(x.ywyw);
#endif
#if ACTIVATION
    x = ACTIVATION_SCALE * apply_$ACTIVATION(x / ACTIVATION_SCALE);
#endif
    x += operands.residual;
#if ROTARY_QUADS
    x = times(x, operands.turn);
#endif
    return x;
}
