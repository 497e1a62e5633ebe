//! What this host knows of a resource.

use std::sync::Arc;

/// Unknown is not absent.
#[derive(Debug, PartialEq)]
pub enum Known<T> {
    /// The server has not answered yet.
    Unknown,
    /// The server has no such resource.
    Absent,
    /// The server's data makes no sense, for this reason.
    Invalid(Arc<str>),
    Is(Arc<T>),
}

impl<T> Clone for Known<T> {
    fn clone(&self) -> Self {
        match self {
            Self::Unknown => Self::Unknown,
            Self::Absent => Self::Absent,
            Self::Invalid(reason) => Self::Invalid(reason.clone()),
            Self::Is(value) => Self::Is(value.clone()),
        }
    }
}

impl<T> Known<T> {
    pub fn map<U>(&self, convert: impl FnOnce(&T) -> U) -> Known<U> {
        self.and_then(|value| Known::Is(Arc::new(convert(value))))
    }

    pub fn and_then<U>(&self, convert: impl FnOnce(&T) -> Known<U>) -> Known<U> {
        match self {
            Self::Unknown => Known::Unknown,
            Self::Absent => Known::Absent,
            Self::Invalid(reason) => Known::Invalid(reason.clone()),
            Self::Is(value) => convert(value),
        }
    }

    pub fn value(&self) -> Option<&Arc<T>> {
        match self {
            Self::Is(value) => Some(value),
            _ => None,
        }
    }
}
