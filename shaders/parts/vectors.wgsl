// A chain's small vectors, end to end: the norm's weight and bias; the matrix's bias, from quad FIRST_BIAS on; and the
// rotary table, from quad FIRST_TURN on.

#if VECTORS
@bind var<storage, read> vectors: array<vec4f>;
#endif

// Of four columns, counted from this dispatch's first.
fn load_bias(column: u32) -> vec4f {
#if BIAS
    return vectors[FIRST_BIAS + (FIRST_COLUMN + column) / 4u];
#else
    return vec4f();
#endif
}
