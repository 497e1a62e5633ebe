//! The mechanisms that sources, targets and reports share.

pub mod answer;
pub mod backoff;
pub mod claims;
pub mod context;
pub mod drift;
pub mod gate;
pub mod job;
pub mod ovsdb_rows;
pub mod rejections;
