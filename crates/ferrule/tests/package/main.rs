//! What `./dev package` builds, installed on hosts of the lab.

mod ansible;
mod deb;
mod images;
mod refusal;
mod rpm;
mod support;
mod unmanaged;
mod upgrade;

fn main() -> std::process::ExitCode {
    let tests = [
        ansible::tests(),
        deb::tests(),
        images::tests(),
        refusal::tests(),
        rpm::tests(),
        unmanaged::tests(),
        upgrade::tests(),
    ];
    lab::run_tests(
        env!("CARGO_BIN_EXE_ferrule"),
        tests.into_iter().flatten().collect(),
    )
}
