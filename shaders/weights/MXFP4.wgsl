// Two planes: all the nibbles, so that one load gives a run of 32, with the first 16 in the low ones; then, from SCALES
// on, a byte for each run. A nibble is a sign and one of 0, 1, 2, 3, 4, 6, 8 and 12, times 2^(that byte - 128).

@bind var<storage, read> weights: array<vec4u>;

struct Run {
    nibbles: vec4u,
    exponent: u32,
}

fn fetch(index: u32) -> Run {
    return Run(weights[index], (weights[SCALES + index / 16u][index / 4u % 4u] >> (8u * (index % 4u))) & 0xffu);
}

fn quad_of(run: Run, quad: u32) -> vec4f {
    let codes = vec4u(run.nibbles[quad % 4u] >> (quad / 4u * 4u)) >> vec4u(0u, 8u, 16u, 24u);
    let sizes = vec4f((vec4u(0xc8643210u) >> (4u * (codes & vec4u(7u)))) & vec4u(0xfu));
    return select(sizes, -sizes, (codes & vec4u(8u)) != vec4u());
}

fn scale_of(run: Run) -> f32 {
    return bitcast<f32>(select((run.exponent - 1u) << 23u, (run.exponent + 1u) << 21u, run.exponent < 2u));
}

fn decode(index: u32) -> vec4f {
    let run = fetch(index / 8u);
    return scale_of(run) * quad_of(run, index % 8u);
}
