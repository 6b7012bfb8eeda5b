// Each file here defines decode(index): values 4 × index to 4 × index + 3 of the flat matrix.

@bind var<storage, read> weights: array<vec4f>;

fn decode(index: u32) -> vec4f {
    return weights[index];
}
