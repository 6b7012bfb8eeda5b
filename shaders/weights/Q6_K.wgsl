// 256 values in 53 words: low nibbles (32), high bit pairs (16), a signed factor for each 16 values (4),
// then the scale. Each half of the block is four runs of 32.

#include parts/blocks

fn decode(index: u32) -> vec4f {
    let block = index / 64u * 53u;
    let half = index / 32u % 2u;
    let run = index / 8u % 4u;
    let low = nibbles_of(weights[block + 16u * half + index % 16u], run / 2u);
    let high = bytes_of((weights[block + 32u + 8u * half + index % 8u] >> (2u * run)) & 0x03030303u);
    let factor = ((weights[block + 48u + index / 16u % 4u] >> (8u * (index / 4u % 4u))) & 0xffu) ^ 0x80u;
    return unpack2x16float(weights[block + 52u]).x * (f32(factor) - 128.0) * (vec4f(low + 16u * high) - 32.0);
}
