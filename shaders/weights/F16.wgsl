#if NATIVE_F16
enable f16;

@bind var<storage, read> weights: array<vec4<f16>>;

fn decode(index: u32) -> vec4f {
    return vec4f(weights[index]);
}
#else
@bind var<storage, read> weights: array<vec2u>;

fn decode(index: u32) -> vec4f {
    let words = weights[index];
    return vec4f(unpack2x16float(words.x), unpack2x16float(words.y));
}
#endif
