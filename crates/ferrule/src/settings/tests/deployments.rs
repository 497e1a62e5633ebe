//! The files that deployment tools write.

use oslo::messaging::TransportUrl;

use super::*;

/// `expected.json` holds what oslo.config resolves for each set of files.
#[test]
fn deployment_tools_files_read_as_in_the_stock_agent() {
    for tool in ["debian", "devstack", "kolla-ansible", "openstack-helm"] {
        let dir = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("tests/fixtures/configs")
            .join(tool);
        let read = |name| fs::read_to_string(dir.join(name)).unwrap();
        let mut args = ConfigArgs::from_words(read("argv").lines()).unwrap();
        for argument in &mut args.arguments {
            if let Argument::File(path) | Argument::Dir(path) = argument {
                *path = dir.join(&path);
            }
        }
        let config = read_files(&args, &environment()).unwrap();
        assert_eq!(config.notices(), []);
        let expected: serde_json::Map<_, _> = serde_json::from_str(&read("expected.json")).unwrap();
        for (name, expected) in &expected {
            assert_eq!(&resolved(&config, name), expected, "{tool}: {name}");
        }
        Settings::load_in(&args, &environment()).unwrap();
    }
}

fn resolved(config: &Config, name: &str) -> serde_json::Value {
    let value = |option: &Declared| config.get(&option.spec).unwrap().value;
    if let ("brokers", Value::Text(url)) = (name, value(&options::TRANSPORT_URL)) {
        let url: TransportUrl = url.parse().unwrap();
        let hosts = url.hosts().iter();
        let hosts =
            hosts.map(|host| json!([host.user, host.password.expose(), host.name, host.port]));
        return json!({"vhost": url.virtual_host(), "hosts": hosts.collect::<Vec<_>>()});
    }
    let mut declared = options::ALL.iter();
    let option =
        declared.find(|option| format!("{}.{}", option.spec.section, option.spec.name) == name);
    match value(option.unwrap()) {
        Value::Unset => json!(null),
        Value::Text(text) => json!(text),
        Value::Bool(on) => json!(on),
        Value::Integer(number) => json!(number),
        Value::Float(number) => json!(number),
        Value::List(items) => json!(items),
        Value::Dict(pairs) => json!(pairs),
    }
}
