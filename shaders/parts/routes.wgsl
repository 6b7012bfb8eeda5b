// Which of EXPERTS a row goes to. Each thread works that out for itself, which is quicker than a dispatch to tell it.

#include parts/rows

@bind var<storage, read> router: array<f32>;

struct Route {
    expert: u32,
    score: f32,
}

const BEFORE_ALL = Route(0u, -LOWEST);

// The next best. Equal scores rank by their order; if there is no next, as among NaNs, it is the first expert.
fn route_after(last: Route, row: u32) -> Route {
    var next = Route(0u, LOWEST);
    for (var expert = 0u; expert < EXPERTS; expert++) {
        let score = router[row * EXPERTS + expert];
        if score > next.score && (score < last.score || (score == last.score && expert > last.expert)) {
            next = Route(expert, score);
        }
    }
    return next;
}
