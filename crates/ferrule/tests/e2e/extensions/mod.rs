//! The extensions that serve guests, log their traffic or copy it.

pub fn tests() -> Vec<lab::Test> {
    let topics: [Vec<lab::Test>; 0] = [];
    topics.into_iter().flatten().collect()
}
