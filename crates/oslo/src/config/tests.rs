use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

use super::*;

const PROGRAM: Program = Program {
    project: "cloud",
    name: "agent",
    neighbours: Neighbours {
        lookalikes: &[],
        unmistakable_sections: &[],
    },
};

const fn option(section: &'static str, name: &'static str, kind: Kind) -> OptionSpec {
    OptionSpec {
        section,
        name,
        kind,
        default: Fallback::Unset,
        old_names: &[],
    }
}

const NAME: OptionSpec = option("DEFAULT", "name", Kind::Text);
const URL: OptionSpec = option("DEFAULT", "url", Kind::Secret);
const DEBUG: OptionSpec = option("DEFAULT", "debug", Kind::Bool);
const BRIDGE: OptionSpec = OptionSpec {
    old_names: &[("DEFAULT", "switch")],
    ..option("ovs", "bridge", Kind::Text)
};
const ALL: &[OptionSpec] = &[NAME, URL, DEBUG, BRIDGE];

fn write(root: &Path, name: &str, text: impl AsRef<[u8]>) -> std::path::PathBuf {
    let path = root.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, text).unwrap();
    path
}

fn load(text: impl AsRef<[u8]>) -> Result<Config, Vec<Fault>> {
    let dir = TempDir::new().unwrap();
    let file = Argument::File(write(dir.path(), "a.conf", text));
    Config::load(PROGRAM, ALL, &[file], &Environment::default())
}

fn joined(faults: &[Fault]) -> String {
    faults.iter().map(|fault| format!("{fault}\n")).collect()
}

fn refusal(text: impl AsRef<[u8]>) -> String {
    match load(text) {
        Ok(config) => joined(&Vec::from_iter(
            ALL.iter().filter_map(|o| config.get(o).err()),
        )),
        Err(faults) => joined(&faults),
    }
}

fn text_of(config: &Config, option: &OptionSpec) -> String {
    config.get(option).unwrap().value.as_expansion().unwrap()
}

#[test]
fn line_endings_and_marks_give_the_clean_result() {
    for text in [
        "[OVS]\n\nbridge = br-int",
        "[ovs]\r\n\r\nbridge = br-int\r\n",
        "[ovs]\r\rbridge = br-int\r",
        "\u{feff}[ovs] \t\n \nbridge\t:  'br-int'\u{a0}\n",
    ] {
        let setting = load(text).unwrap().get(&BRIDGE).unwrap();
        assert_eq!(setting.value, Value::Text("br-int".into()), "{text:?}");
        assert!(matches!(setting.origin, Origin::Line(_, 3)), "{text:?}");
    }
}

#[test]
fn refusals_name_the_line_and_the_cause() {
    let utf16: Vec<u8> = "[ovs]".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let huge = vec![b'#'; (1 << 20) + 1];
    for (text, expected) in [
        (&utf16[..], "a.conf: is UTF-16"),
        (&huge, "larger than 1 MiB"),
        (b"[ovs]\r\n# caf\xe9\n", "a.conf:2: is not valid UTF-8"),
        (b"name = x", "a.conf:1: the option is in no section"),
        (b"[ovs]\n bridge = x", "a.conf:2: an indented line"),
        (b"[ovs] # switch\n", "a.conf:1: a section header must end"),
        (b"[]\nbare\n= 1", "a.conf:3: the option has no name"),
        (b"[DEFAULT]\ndebug = no # yet", "a comment needs a line"),
        (b"[DEFAULT]\nname = $nope", "$nope names no known option"),
        (
            b"[DEFAULT]\nname=${ovs.bridge}\nswitch=$name",
            "leads back to itself",
        ),
    ] {
        let message = refusal(text);
        assert!(message.contains(expected), "{expected:?} in {message:?}");
    }
}

#[test]
fn expansion_is_bounded() {
    let many = format!("[DEFAULT]\nname = {}", "$debug".repeat(101));
    assert!(refusal(many).contains("limit of 100 references"));
    let long = format!(
        "[DEFAULT]\nname = {}\nswitch = $name$name",
        "x".repeat(40_000)
    );
    assert!(refusal(long).contains("longer than 64 KiB"));
    let name = format!("[DEFAULT]\nname = ${}", "x".repeat(1 << 16));
    assert!(refusal(name).contains("longer than 64 KiB"));
}

#[test]
fn a_bomb_of_empty_values_is_refused() {
    let ten = |name: &str| name.repeat(10);
    let bomb = format!(
        "[DEFAULT]\nname = {}\nswitch = {}\nurl = {}",
        ten("${ovs.bridge}"),
        ten("$url"),
        ten("$debug"),
    );
    assert!(refusal(bomb).contains("limit of 100 references"));
}

#[test]
fn directories_and_the_sum_of_all_files_are_bounded() {
    let faults = |count: usize, text: &str| {
        let dir = TempDir::new().unwrap();
        let first = write(dir.path(), "0000.conf", text);
        for number in 1..count {
            fs::hard_link(&first, dir.path().join(format!("{number:04}.conf"))).unwrap();
        }
        let arguments = [Argument::Dir(dir.path().to_owned())];
        let config = Config::load(PROGRAM, ALL, &arguments, &Environment::default());
        config.err().unwrap_or_default()
    };
    let (lines, bytes) = ("[a]\n".repeat(10_000), "#".repeat(1 << 20));
    for (most, text, expected) in [
        (1000, "", "over 1000 .conf files"),
        (5, &lines, "0005.conf: takes the configuration past"),
        (16, &bytes, "0016.conf: takes the configuration past"),
    ] {
        assert_eq!(faults(most, text), []);
        let found = faults(most + 3, text);
        assert!(
            found.len() == 1 && joined(&found).contains(expected),
            "{found:?}"
        );
    }
}

#[test]
fn a_files_name_starts_no_line() {
    let fault = Fault::at(Origin::Line("a\n\x1b.conf".into(), 1), "is bad");
    assert_eq!(fault.to_string(), r"a\n\u{1b}.conf:1: is bad");
}

#[test]
fn no_fault_shows_a_secret() {
    for text in [
        "[DEFAULT]\nurl = rabbit://u:pa$hunter2@mq",
        "[DEFAULT]\nurl = hunter2\ndebug = $url",
        "[DEFAULT]\ndebug = true\n url = hunter2",
        "[DEFAULT]\nname = x\n url = pa$hunter2",
        "[DEFAULT]\nurl hunter2",
    ] {
        let message = refusal(text);
        assert!(
            !message.is_empty() && !message.contains("hunter2"),
            "{message:?}"
        );
    }
    let config = load("[DEFAULT]\nurl = x\nname = $url").unwrap();
    assert!(config.get(&NAME).unwrap().secret);
}

#[test]
fn lines_that_set_nothing_are_noticed() {
    for (text, expected) in [
        ("", "a.conf: is empty"),
        (
            "[default]\nname = x",
            r#":2: "name" is ignored in this section; did you mean [DEFAULT] name?"#,
        ),
        ("[ ovs ]\nbridge = x", "did you mean [ovs] bridge?"),
        (
            "[ovs]\nBridge = x",
            r#":2: "Bridge" is no option, and is ignored; did you mean [ovs] bridge?"#,
        ),
        ("[DEFAULT]\nbridge = x", "did you mean [ovs] bridge?"),
        (
            "[ovs]\nother = 1\n bridge = x",
            ":3: [ovs] bridge: this line is indented",
        ),
        ("[nova]\nother = 1\n [ovs]", ":3: this line is indented"),
        (
            "[DEFAULT]\nswitch = x",
            ":2: [DEFAULT] switch is an old name",
        ),
    ] {
        let notices = joined(load(text).unwrap().notices());
        assert!(notices.contains(expected), "{expected:?} in {notices:?}");
    }
    assert_eq!(
        load("[nova]\nurl = x\n[ovs]\nbridge = x")
            .unwrap()
            .notices(),
        []
    );
}

#[test]
fn a_misspelt_variable_is_noticed() {
    let names = [
        "OS_OVS__BRIGDE",
        "OS_OVS__BRIDGE",
        "OS_NOVA__URL",
        "OS_CLOUD",
    ];
    let environment = Environment {
        variables: names.map(|name| (name.into(), "x".into())).into(),
        ..Environment::default()
    };
    assert_eq!(
        joined(
            Config::load(PROGRAM, ALL, &[], &environment)
                .unwrap()
                .notices()
        ),
        "variable OS_OVS__BRIGDE: is ignored; did you mean OS_OVS__BRIDGE?\n"
    );
}

#[test]
fn default_directories_are_read_before_named_files() {
    let root = TempDir::new().unwrap();
    let root = root.path();
    let environment = Environment {
        home: Some(root.join("home")),
        system_dir: Some(root.join("etc")),
        ..Environment::default()
    };
    let [home, _, own, drop_in, _, named] = [
        "home/.cloud/cloud.conf",
        "etc/cloud/cloud.conf",
        "etc/agent.conf",
        "etc/cloud/cloud.conf.d/10.conf",
        "etc/cloud/cloud.conf.d/.hidden.conf",
        "home/named.ini",
    ]
    .map(|name| write(root, name, ""));
    let files = |arguments: &[Argument]| {
        let config = Config::load(PROGRAM, ALL, arguments, &environment).unwrap();
        config.files().to_vec()
    };
    assert_eq!(files(&[]), [&*home, &own, &drop_in]);
    assert_eq!(
        files(&[Argument::File("~/named.ini".into())]),
        [drop_in, named]
    );
    assert_eq!(files(&[Argument::Dir(root.join("home"))]), [home, own]);
}

#[test]
fn every_unreadable_path_is_reported() {
    let dir = TempDir::new().unwrap();
    let pipe = dir.path().join("pipe");
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let arguments = [
        Argument::File(dir.path().join("missing")),
        Argument::Dir(dir.path().join("missing")),
        Argument::File(dir.path().to_owned()),
        Argument::File(pipe),
    ];
    let faults = Config::load(PROGRAM, ALL, &arguments, &Environment::default())
        .err()
        .unwrap();
    let expected = [
        "cannot read",
        "cannot list",
        "is a directory",
        "is not a regular",
    ];
    assert_eq!(faults.len(), expected.len());
    for (fault, start) in faults.iter().zip(expected) {
        assert!(fault.message.starts_with(start), "{fault}");
    }
}

#[test]
fn a_flag_that_loses_is_noticed() {
    let dir = TempDir::new().unwrap();
    let file = Argument::File(write(dir.path(), "a.conf", "[DEFAULT]\ndebug = no"));
    let flag = Argument::Flag {
        flag: "--debug".into(),
        option: DEBUG,
        text: "true".into(),
    };
    let load = |arguments: &[Argument]| {
        Config::load(PROGRAM, ALL, arguments, &Environment::default()).unwrap()
    };
    let config = load(&[file.clone(), flag.clone()]);
    assert_eq!(text_of(&config, &DEBUG), "True");
    assert_eq!(config.notices(), []);
    let config = load(&[flag, file]);
    assert_eq!(text_of(&config, &DEBUG), "False");
    assert!(joined(config.notices()).starts_with("flag --debug: is overridden by"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_text_survives_quoting_and_escaping(text in "[^\\x00\r\n\\\\]*") {
        let config = load(format!("[DEFAULT]\nname = \"{}\"", text.replace('$', "$$"))).unwrap();
        prop_assert_eq!(text_of(&config, &NAME), text);
    }
}
