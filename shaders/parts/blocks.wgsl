// For the quantised types. Blocks are whole words on the device: where the file's are not, two
// bytes follow the f16 scale (see wavo/backends/webgpu/weights.py).

@bind var<storage, read> weights: array<u32>;

fn bytes_of(word: u32) -> vec4u {
    return (vec4u(word) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(0xffu);
}

// The low (0) or high (1) nibble of each byte.
fn nibbles_of(word: u32, half: u32) -> vec4u {
    return bytes_of((word >> (4u * half)) & 0x0f0f0f0fu);
}

// Quad 0 to 7 of a 32-value block whose fifth bits are at word `at`, and its nibbles after them.
fn five_bit_quad(at: u32, quad: u32) -> vec4f {
    let fifths = (vec4u(weights[at] >> (4u * quad)) >> vec4u(0u, 1u, 2u, 3u)) & vec4u(1u);
    return vec4f(nibbles_of(weights[at + 1u + quad % 4u], quad / 4u) + 16u * fifths);
}

// (scale, offset) of run 0 to 7 of a Q4_K or Q5_K block. Twelve bytes hold sixteen 6-bit factors.
fn k_factors(block: u32, run: u32) -> vec2f {
    let shift = 8u * (run % 4u);
    let bytes = (vec2u(weights[block + 1u], weights[block + 2u]) >> vec2u(shift)) & vec2u(0xffu);
    let nibbles = (vec2u(weights[block + 3u] >> shift) >> vec2u(0u, 4u)) & vec2u(0xfu);
    let factors = select(nibbles + 16u * (bytes >> vec2u(6u)), bytes & vec2u(0x3fu), run < 4u);
    return unpack2x16float(weights[block]) * vec2f(factors);
}
