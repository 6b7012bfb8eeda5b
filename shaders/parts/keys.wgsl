// What the attention kernels share. A head is QUADS groups of four values; a slot is [keys | values].

#include parts/rows
#include parts/functions

@bind var<storage, read> queries: array<vec4f>;
@bind var<storage, read> cache: array<vec4f>;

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
    return (row * HEADS + head) * QUADS;
}

fn key_at(slot: u32, head: u32) -> u32 {
    return (slot * 2u * KV_HEADS + head / (HEADS / KV_HEADS)) * QUADS;
}

fn value_at(slot: u32, head: u32) -> u32 {
    return key_at(slot, head) + KV_HEADS * QUADS;
}

// From the four partial sums of query · key.
fn score(products: vec4f) -> f32 {
    let scaled = dot(products, vec4f(SCALE));
#if SOFT_CAP
    return SOFT_CAP * apply_tanh(vec2f(scaled / SOFT_CAP)).x;
#else
    return scaled;
#endif
}
