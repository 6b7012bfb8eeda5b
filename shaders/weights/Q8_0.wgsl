// 32 values in 9 words: a scale, then signed bytes.

#include parts/blocks

fn decode(index: u32) -> vec4f {
    let block = index / 8u * 9u;
    let values = vec4f(bytes_of(weights[block + 1u + index % 8u] ^ 0x80808080u)) - 128.0;
    return unpack2x16float(weights[block]).x * values;
}
