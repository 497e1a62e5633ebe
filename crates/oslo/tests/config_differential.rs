//! Random files, flags and variables must read the same here and in the real oslo.config.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use fastrand::Rng;
use oslo::config::{Argument, Config, Environment, Fallback, Kind, OptionSpec, Program, Value};
use serde_json::{Value as Json, json};

const SEED: u64 = 1;
const CASES: usize = 2000;
const FAULT: &str = "<fault>";

const fn option(
    section: &'static str,
    name: &'static str,
    kind: Kind,
    default: Fallback,
) -> OptionSpec {
    OptionSpec {
        section,
        name,
        kind,
        default,
        old_names: &[],
    }
}

const DEBUG: OptionSpec = option("DEFAULT", "debug", Kind::Bool, Fallback::Is("false"));

/// The twin of `declare` in config_oracle.py.
const OPTIONS: &[OptionSpec] = &[
    DEBUG,
    option("DEFAULT", "name", Kind::Text, Fallback::Is("plain")),
    option("DEFAULT", "path", Kind::Text, Fallback::Is("/srv/$name")),
    option("DEFAULT", "host", Kind::Host, Fallback::Unset),
    option("DEFAULT", "count", Kind::Integer(-5, 2000), Fallback::Unset),
    OptionSpec {
        old_names: &[("ovs", "old"), ("DEFAULT", "older")],
        ..option("ovs", "name", Kind::Text, Fallback::Unset)
    },
    option(
        "ovs",
        "period",
        Kind::Float(0.0, 5000.0),
        Fallback::Is("30"),
    ),
    option("ovs", "enabled", Kind::Bool, Fallback::Unset),
    option("ovs", "items", Kind::List, Fallback::Unset),
    option("ovs", "pairs", Kind::Dict, Fallback::Unset),
    option("ovs", "address", Kind::Ip, Fallback::Unset),
    option("ovs", "mode", Kind::Choice(&["a", "b"]), Fallback::Unset),
];

/// One of the alternatives, which `|` separates.
fn pick(rng: &mut Rng, alternatives: &'static str) -> &'static str {
    rng.choice(alternatives.split('|').collect::<Vec<_>>())
        .unwrap()
}

fn value(rng: &mut Rng, kind: Kind) -> String {
    const PIECES: &str = "a|é|1| |,|:|=|#|;|\"|'|\\|$|$$|\\$|{|}|.|%(x)s|\x1b|\u{a0}|\x1c|\
        $name|${name}|$path|${count}|$debug|$host|${ovs.name}|$ovs.period|$nope|${name|$Name|$1";
    let typical = match kind {
        _ if rng.u8(..5) == 0 => None,
        Kind::Bool => Some("True|no|ON|0|1|y||off # x"),
        Kind::Integer(..) => Some("7|+7|-5|-6|007|1_000|1__0|_1|2001|0x10|1.0| 3 ||1e3"),
        Kind::Float(..) => Some("1|.5|5.|1e3|1_0.2_5|1_.5|-1|inf|1,5||$count"),
        Kind::List => Some("a,b|a , b,|,a|a,,b|a, ,|,|a,,,|'a','b'|"),
        Kind::Dict => Some("a:1,b:2|a:1,a:2|a : 1:2|a,b:1|a:1,|:1|a:|a|"),
        Kind::Ip => {
            Some("192.0.2.1|192.0.2|192.0.2.01|192.0.2.1/24|2001:DB8::1|[::1]|::ffff:192.0.2.1|")
        }
        Kind::Host => Some("a|A.b-c.|a_b|-a|a-|a..b|1.2|1.a|192.0.2.1|::1|.|"),
        Kind::Choice(_) => Some("a|b|A|"),
        Kind::Text | Kind::Secret => None,
    };
    match typical {
        Some(alternatives) => pick(rng, alternatives).to_owned(),
        None => (0..rng.usize(..4)).map(|_| pick(rng, PIECES)).collect(),
    }
}

fn file_text(rng: &mut Rng) -> String {
    let mut lines = Vec::new();
    for _ in 0..rng.usize(..4) {
        let (section, headers) = if rng.bool() {
            ("DEFAULT", "[DEFAULT]|[DEFAULT]|[DEFAULT] |[default]")
        } else {
            ("ovs", "[ovs]|[OVS]|[Ovs]\t|[ ovs ]")
        };
        if rng.u8(..100) > 0 {
            lines.push(pick(rng, headers).to_owned());
        }
        for _ in 0..rng.usize(..7) {
            let option = rng
                .choice(
                    OPTIONS
                        .iter()
                        .filter(|o| o.section == section)
                        .collect::<Vec<_>>(),
                )
                .unwrap();
            // oslo.config exits on a bad value for a flag's option, even one that is overridden.
            if *option == DEBUG {
                lines.push(pick(rng, "debug = true|debug = false").to_owned());
                continue;
            }
            let key = match rng.u8(..6) {
                0 => pick(rng, "old|older|Name|other"),
                _ => option.name,
            };
            let (separator, quote) = (pick(rng, "=| = |:|\t: "), pick(rng, "|||\"|'"));
            lines.push(format!(
                "{key}{separator}{quote}{}{quote}",
                value(rng, option.kind)
            ));
            match rng.u8(..150) {
                0 => lines.push(
                    pick(rng, "bare|[]|[ovs|[ovs] # x|= 1|\n indented|#\n indented").to_owned(),
                ),
                1..15 => lines.push(pick(rng, " more|\t, b| # no comment| name = x").to_owned()),
                15..30 => lines.push(pick(rng, "| |# name = x|;x").to_owned()),
                _ => {}
            }
        }
    }
    lines.join(pick(rng, "\n|\n|\r\n|\r"))
}

/// Writes a case's files, and returns the oracle's input and our own result.
fn case(rng: &mut Rng, root: &Path) -> (Json, Json) {
    let (mut arguments, mut words) = (Vec::new(), Vec::new());
    for index in 0..rng.usize(1..4) {
        let path = root.join(index.to_string());
        match rng.u8(..5) {
            0 => {
                let (flag, text) = if rng.bool() {
                    ("--debug", "true")
                } else {
                    ("--nodebug", "false")
                };
                words.push(flag.to_owned());
                arguments.push(Argument::Flag {
                    flag: flag.into(),
                    option: DEBUG,
                    text: text.into(),
                });
            }
            1 => {
                fs::create_dir(&path).unwrap();
                for name in ["9.conf", "10.conf", "Z.conf", "a.conf", ".z.conf", "z.ini"] {
                    if rng.bool() {
                        fs::write(path.join(name), file_text(rng)).unwrap();
                    }
                }
                words.push(format!("--config-dir={}", path.display()));
                arguments.push(Argument::Dir(path));
            }
            _ => {
                fs::write(&path, file_text(rng)).unwrap();
                words.push(format!("--config-file={}", path.display()));
                arguments.push(Argument::File(path));
            }
        }
    }
    let mut variables = BTreeMap::new();
    for option in OPTIONS {
        if rng.u8(..8) == 0 {
            variables.insert(option.variable(), value(rng, option.kind));
        }
    }
    let names: Vec<_> = OPTIONS.iter().map(|o| [o.section, o.name]).collect();
    let input = json!({"arguments": words, "variables": variables, "options": names});
    let environment = Environment {
        variables: variables
            .into_iter()
            .map(|(name, text)| (name, text.into()))
            .collect(),
        ..Environment::default()
    };
    (input, resolve(&arguments, &environment))
}

fn resolve(arguments: &[Argument], environment: &Environment) -> Json {
    let program = Program {
        project: "cloud",
        name: "agent",
        neighbours: Default::default(),
    };
    let Ok(config) = Config::load(program, OPTIONS, arguments, environment) else {
        return json!(FAULT);
    };
    let as_json = |option| match config.get(option).map(|setting| setting.value) {
        Err(_) => json!(FAULT),
        Ok(Value::Unset) => Json::Null,
        Ok(Value::Text(text)) => json!(text),
        Ok(Value::Bool(on)) => json!(on),
        Ok(Value::Integer(number)) => json!(number),
        Ok(Value::Float(number)) => json!(number),
        Ok(Value::List(items)) => json!(items),
        Ok(Value::Dict(pairs)) => json!(pairs),
    };
    OPTIONS.iter().map(as_json).collect()
}

/// When `$name` finds an `[ovs] name` that holds an unknown reference, oslo.config goes on to
/// `[DEFAULT] name`, and we report a fault. Both refuse `[ovs] name` itself.
fn agree(ours: &Json, theirs: &Json) -> bool {
    let shadowing = OPTIONS
        .iter()
        .position(|o| (o.section, o.name) == ("ovs", "name"))
        .unwrap();
    let both_refuse_it = ours[shadowing] == FAULT && theirs[shadowing] == FAULT;
    ours == theirs
        || both_refuse_it && (0..OPTIONS.len()).all(|i| ours[i] == theirs[i] || ours[i] == FAULT)
}

#[test]
fn random_configurations_read_as_in_oslo_config() {
    let dir = tempfile::tempdir().unwrap();
    let mut rng = Rng::with_seed(SEED);
    let (inputs, ours): (Vec<_>, Vec<_>) = (0..CASES)
        .map(|index| {
            let root = dir.path().join(index.to_string());
            fs::create_dir(&root).unwrap();
            case(&mut rng, &root)
        })
        .unzip();
    let cases = dir.path().join("cases");
    fs::write(
        &cases,
        String::from_iter(inputs.iter().map(|input| format!("{input}\n"))),
    )
    .unwrap();
    let output = Command::new(lab::venv().join("bin/python"))
        .args(["-X", "utf8"])
        .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/config_oracle.py"))
        .stdin(File::open(cases).unwrap())
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let theirs = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Json>();
    let theirs: Vec<_> = theirs.map(Result::unwrap).collect();
    assert_eq!(theirs.len(), CASES);
    let parsed = theirs.iter().filter(|result| result.is_array()).count();
    assert!(
        (CASES / 2..CASES).contains(&parsed),
        "{parsed} cases parsed"
    );

    let differences: Vec<_> = (0..CASES)
        .filter(|&index| !agree(&ours[index], &theirs[index]))
        .map(|index| {
            format!(
                "{}\n  ours   {}\n  theirs {}",
                inputs[index]["arguments"], ours[index], theirs[index]
            )
        })
        .collect();
    if !differences.is_empty() {
        let (kept, count) = (dir.keep(), differences.len());
        panic!(
            "{count} cases differ; see {kept:?}\n{}",
            differences[..count.min(10)].join("\n")
        );
    }
}
