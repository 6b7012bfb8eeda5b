// What the attention kernels share. A head is HEAD_QUADS groups of four values; a slot is [keys | values].

#include parts/rows
#include parts/functions
#include parts/slots

@bind var<storage, read> cache: array<$STORED>;

#if SINKS
@bind var<storage, read> sinks: array<f32>;
#endif

// A softmax's total, whose scores are counted from `peak`, with what the head's sink adds.
fn with_sink(total: f32, peak: f32, head: u32) -> f32 {
#if SINKS
    return total + exp(min(sinks[head] - peak, 80.0));
#else
    return total;
#endif
}

// The slots [x, y) that a row sees.
fn visible(index: u32) -> vec2u {
    let row = table.rows[min(index, table.stop - 1u)];
#if CROSS
    return vec2u(vec2i(row.audio_start, row.audio_end));
#else
    return vec2u(vec2i(max(row.start, row.slot - i32(BEHIND)), min(row.end, row.slot + i32(AHEAD) + 1)));
#endif
}

fn query_at(row: u32, head: u32) -> u32 {
    return (min(row, table.stop - 1u) * HEADS + head) * HEAD_QUADS;
}

fn load_key(slot: u32, head: u32, quad: u32) -> vec4f {
    let stored = cache[place_in_blocks(slot, head / (HEADS / KV_HEADS) * HEAD_QUADS + quad, 2u * KV_HEADS * HEAD_QUADS)];
#if COMPACT
    return vec4f(unpack2x16float(stored.x), unpack2x16float(stored.y));
#else
    return stored;
#endif
}

fn load_value(slot: u32, head: u32, quad: u32) -> vec4f {
    return load_key(slot, head, KV_HEADS * HEAD_QUADS + quad);
}

#if RELATIVE
@bind var<storage, read> embeddings: array<vec2u>;  // of the distances from -REACH to REACH, in f16
@bind var<storage, read> position_bias: array<vec4f>;

// One quad's terms of (query + bias) · the embedding of the distance to a key. A key beyond REACH is never seen.
fn position_terms(query: vec4f, distance: i32, head: u32, quad: u32) -> vec4f {
    let slot = u32(clamp(distance, -i32(REACH), i32(REACH)) + i32(REACH));
    let stored = embeddings[place_in_blocks(slot, head * HEAD_QUADS + quad, HEADS * HEAD_QUADS)];
    let embedding = vec4f(unpack2x16float(stored.x), unpack2x16float(stored.y));
    return (query + position_bias[head * HEAD_QUADS + quad]) * embedding;
}
#endif

// From four products of a query and a key.
fn scores_of(products: vec4f) -> vec4f {
#if SOFT_CAP
    return SOFT_CAP * apply_tanh(products * (SCALE / SOFT_CAP));
#else
    return products * SCALE;
#endif
}
