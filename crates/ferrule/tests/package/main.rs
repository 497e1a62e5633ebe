//! What `./dev package` builds, installed on hosts of the lab.

mod ansible;
mod deb;
mod support;
mod unmanaged;

fn main() -> std::process::ExitCode {
    let tests = [ansible::tests(), deb::tests(), unmanaged::tests()];
    lab::run_tests(
        env!("CARGO_BIN_EXE_ferrule"),
        tests.into_iter().flatten().collect(),
    )
}
