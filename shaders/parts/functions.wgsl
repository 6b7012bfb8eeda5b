// Activation functions, on four values.

// Metal's tanh is NaN above 44. Unlike clamp, the comparison lets a NaN through.
fn apply_tanh(x: vec4f) -> vec4f {
    return tanh(select(x, sign(x) * 15.0, abs(x) > vec4f(15.0)));
}

// The built-in cancels badly for negative x on some drivers.
fn apply_asinh(x: vec4f) -> vec4f {
    return sign(x) * log(abs(x) + sqrt(x * x + 1.0));
}

// The exact form, with erfc from Abramowitz and Stegun, 7.1.26.
fn apply_gelu(x: vec4f) -> vec4f {
    let z = min(abs(x) * 0.70710678, vec4f(9.0));
    let t = 1.0 / (1.0 + 0.3275911 * z);
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let tail = 0.5 * series * exp(-z * z);
    return x * select(1.0 - tail, tail, x < vec4f());
}

fn apply_gelu_tanh(x: vec4f) -> vec4f {
    return 0.5 * x * (1.0 + apply_tanh(0.79788456 * (x + 0.044715 * x * x * x)));
}

fn apply_sigmoid(x: vec4f) -> vec4f {
    return 1.0 / (1.0 + exp(select(-x, vec4f(80.0), x < vec4f(-80.0))));
}

fn apply_silu(x: vec4f) -> vec4f {
    return x / (1.0 + exp(min(-x, vec4f(80.0))));
}

fn apply_gelu_sigmoid(x: vec4f) -> vec4f {
    return apply_silu(1.702 * x) / 1.702;
}

fn apply_half(x: vec4f) -> vec4f {
    return 0.5 * x;
}

fn apply_square(x: vec4f) -> vec4f {
    return x * x;
}

fn apply_log10(x: vec4f) -> vec4f {
    return 0.30103 * log2(select(x, vec4f(1e-10), x < vec4f(1e-10)));
}

fn apply_relu(x: vec4f) -> vec4f {
    return select(x, vec4f(), x < vec4f());
}
