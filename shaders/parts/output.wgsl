// A chain's epilogue: bias, gate, activation, residual, rotation and store, on two adjacent columns.

#include parts/functions

#if BIAS
@bind var<storage, read> bias: array<vec2f>;
#endif
#if RESIDUAL
@bind var<storage, read> residual: array<f32>;
#endif
#if WIDTH
@bind var<storage, read_write> out: array<f32>;
#endif
#if CACHE_WIDTH
@bind var<storage, read_write> cache: array<f32>;
#endif

#if TURNED_PAIRS
// (cos, sin) from the host, whose trigonometry is exact: positions 0 to 1023, then their multiples of 1024.
@bind var<storage, read> turns: array<vec2f>;

fn times(a: vec2f, b: vec2f) -> vec2f {
    return vec2f(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x);
}

fn rotate(value: vec2f, position: i32, pair: u32) -> vec2f {
    let steps = u32(abs(position));
    let turn = times(turns[steps % 1024u * TURNED_PAIRS + pair], turns[(1024u + steps / 1024u) * TURNED_PAIRS + pair]);
    return times(value, vec2f(turn.x, select(turn.y, -turn.y, position < 0)));
}
#endif

fn write_value(row: u32, column: u32, value: f32) {
    var x = value;
#if RESIDUAL
    x += residual[row * (WIDTH + CACHE_WIDTH) + column];
#endif
#if CACHE_WIDTH
    if column >= WIDTH {
        cache[u32(table.rows[row].slot) * CACHE_WIDTH + column - WIDTH] = x;
        return;
    }
#endif
#if WIDTH
    out[row * WIDTH + column] = x;
#endif
}

// `index` is even, and counts from this dispatch's first column.
fn write_pair(row: u32, index: u32, value: vec2f) {
    if row >= table.stop || index >= COLUMNS {
        return;
    }
    let column = FIRST_COLUMN + index;
    var x = value;
#if BIAS
    x += bias[column / 2u];
#endif
#if GATE
    x = x.xx * apply_$GATE(x.yy);
#endif
#if ACTIVATION
    x = ACTIVATION_SCALE * apply_$ACTIVATION(x / ACTIVATION_SCALE);
#endif
#if TURNED_PAIRS
    let pair = column % HEAD_SIZE / 2u;
    if column < WIDTH + CACHE_WIDTH / 2u && pair < TURNED_PAIRS {
        x = rotate(x, table.rows[row].position, pair);
    }
#endif
#if GATE
    write_value(row, column / 2u, x.x);
#else
    write_value(row, column, x.x);
    if index + 1u < COLUMNS {
        write_value(row, column + 1u, x.y);
    }
#endif
}

fn write_quad(row: u32, index: u32, value: vec4f) {
    write_pair(row, index, value.xy);
    write_pair(row, index + 2u, value.zw);
}
