//! Bridges that others make: those of trunks, and ancillary ones.

mod ancillary;
mod life;
mod migration;
mod restarts;
pub mod scene;

pub fn tests() -> Vec<lab::Test> {
    let topics = [
        life::tests(),
        migration::tests(),
        restarts::tests(),
        ancillary::tests(),
    ];
    topics.into_iter().flatten().collect()
}
