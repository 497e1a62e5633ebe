//! The Ansible role.

use lab::Test;

pub fn tests() -> Vec<Test> {
    Vec::new()
}
