@bind var<storage, read> weights: array<vec2u>;

fn decode(index: u32) -> vec4f {
    let words = weights[index];
    return bitcast<vec4f>((words.xxyy << vec4u(16u, 0u, 16u, 0u)) & vec4u(0xffff0000u));
}
