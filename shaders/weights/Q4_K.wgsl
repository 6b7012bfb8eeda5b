// 256 values in 36 words: factors for eight runs of 32 (4 words), then nibbles, two runs to 8 words.

#include parts/blocks

fn decode(index: u32) -> vec4f {
    let block = index / 64u * 36u;
    let run = index / 8u % 8u;
    let factors = k_factors(block, run);
    let values = nibbles_of(weights[block + 4u + run / 2u * 8u + index % 8u], run % 2u);
    return factors.x * vec4f(values) - factors.y;
}
