//! Configuration files, variables and flags, read as oslo.config reads them.
//!
//! A program declares its options as [`OptionSpec`]s, loads a [`Config`], and asks it for each
//! option's typed [`Value`] and [`Origin`].

mod expand;
mod fault;
mod files;
#[cfg(feature = "fuzzing")]
mod fuzzing;
mod ini;
mod lint;
mod option;
mod resolve;
mod spelling;
mod value;

pub use fault::{Fault, Origin};
pub use files::{Argument, Environment, Program};
#[cfg(feature = "fuzzing")]
pub use fuzzing::fuzz;
pub use option::{DEFAULT_SECTION, Fallback, Kind, OptionSpec};
pub use resolve::{Config, Setting};
pub use spelling::Neighbours;
pub use value::Value;

/// Python's idea of white space, which adds the four ASCII separators to Unicode's.
fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

fn trim(text: &str) -> &str {
    text.trim_matches(is_space)
}

#[cfg(test)]
mod tests;
