// 32 values in 6 words: a scale and an offset, the fifth bits, then nibbles.

#include parts/blocks

fn decode(index: u32) -> vec4f {
    let block = index / 8u * 6u;
    let factors = unpack2x16float(weights[block]);
    return factors.x * five_bit_quad(block + 1u, index % 8u) + factors.y;
}
