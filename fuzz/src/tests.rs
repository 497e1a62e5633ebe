//! Every body on its seeds, and on repeatable mutations of them.

use std::fs;
use std::path::Path;

use fastrand::Rng;

const MUTANTS: usize = 1500;

fn mutate(input: &mut Vec<u8>, donor: &[u8], rng: &mut Rng) {
    let at = rng.usize(..=input.len());
    let end = input.len().min(at + rng.usize(1..16));
    let from = rng.usize(..donor.len());
    let piece = &donor[from..donor.len().min(from + rng.usize(1..40))];
    let (replaced, new) = match rng.u8(..6) {
        0 => (at..end, Vec::new()),
        1 => (at..at, piece.to_vec()),
        2 => (at..at, input[at..end].repeat(rng.usize(1..100))),
        3 => (at..at, "é\\n\n\0".into()),
        4 => (at..end.min(at + 1), vec![rng.u8(..)]),
        _ => (at..end.min(at + 1), piece[..1].to_vec()),
    };
    input.splice(replaced, new);
}

fn exercise(target: &str, body: fn(&[u8]) -> bool) {
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds");
    let entries = fs::read_dir(dir.join(target)).unwrap();
    let mut paths = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
    paths.sort();
    let seeds = Vec::from_iter(paths.iter().map(|path| fs::read(path).unwrap()));
    for (path, seed) in paths.iter().zip(&seeds) {
        let is_bad = path
            .file_name()
            .unwrap()
            .to_str()
            .unwrap()
            .starts_with("bad-");
        assert_eq!(body(seed), !is_bad, "{path:?}");
    }

    let (mut rng, mut understood) = (Rng::with_seed(1), 0);
    for _ in 0..MUTANTS {
        let mut input = rng.choice(&seeds).unwrap().clone();
        for _ in 0..rng.u8(1..3) {
            mutate(&mut input, rng.choice(&seeds).unwrap(), &mut rng);
        }
        let outcome = std::panic::catch_unwind(|| body(&input));
        understood += usize::from(outcome.unwrap_or_else(|_| panic!("{}", input.escape_ascii())));
    }
    assert!(
        (MUTANTS / 200..MUTANTS).contains(&understood),
        "{understood} mutants made sense, so they test only one way through the parser"
    );
}

macro_rules! tests {
    ($($target:ident),*) => {$(
        #[test]
        fn $target() {
            exercise(stringify!($target), super::$target);
        }
    )*};
}

tests!(
    copied_frame,
    ini,
    membership,
    netfilter_dump,
    netfilter_helper,
    openflow,
    ovsdb,
    rpc,
    transport_url
);
