// A logit bias: the edges that lead from state to state. wavo/graph/ops.py explains each field.

#struct Edge

@bind var<storage, read> edges: array<Edge>;

// Where a token leads, and what a beam gains by it.
struct Transition {
    state: i32,
    gain: f32,
}

// The state's edge for the token, if it has one.
fn nearest_edge(state: i32, token: i32) -> Edge {
    var low = state;
    var high = edges[state].stop;
    while high - low > 1 {
        let middle = (low + high) / 2;
        if edges[middle].token <= token {
            low = middle;
        } else {
            high = middle;
        }
    }
    return edges[low];
}

fn follow(state: i32, fallback: i32, token: i32) -> Transition {
    let own = nearest_edge(state, token);
    if own.token == token {
        return Transition(own.next_state, own.bias);
    }
    let other = nearest_edge(fallback, token);
    if other.token == token {
        return Transition(other.next_state, other.bias - own.refund);
    }
    return Transition(fallback, -own.refund);
}
