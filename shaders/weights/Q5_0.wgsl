// 32 values in 6 words: a scale, the fifth bits, then nibbles.

#include parts/blocks

fn decode(index: u32) -> vec4f {
    let block = index / 8u * 6u;
    return unpack2x16float(weights[block]).x * (five_bit_quad(block + 1u, index % 8u) - 16.0);
}
