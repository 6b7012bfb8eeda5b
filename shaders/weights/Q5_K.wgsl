// 256 values in 44 words: as Q4_K, with 8 words of fifth bits before the nibbles, one bit to a run.

#include parts/blocks

fn decode(index: u32) -> vec4f {
    let block = index / 64u * 44u;
    let run = index / 8u % 8u;
    let factors = k_factors(block, run);
    let fifths = bytes_of((weights[block + 4u + index % 8u] >> run) & 0x01010101u);
    let values = nibbles_of(weights[block + 12u + run / 2u * 8u + index % 8u], run % 2u) + 16u * fifths;
    return factors.x * vec4f(values) - factors.y;
}
