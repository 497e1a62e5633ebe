//! The MAC that each host puts in place of a distributed router's.

use model::MacAddr;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::port::Mac;

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct HostMac {
    pub host: String,
    #[serde(rename = "mac_address", deserialize_with = "unicast")]
    pub mac: MacAddr,
}

impl HostMac {
    /// Entries that cannot be read are left out, so that they spoil no other.
    pub(crate) fn read_list(list: &RawValue) -> serde_json::Result<Vec<Self>> {
        let entries: Vec<&RawValue> = serde_json::from_str(list.get())?;
        let read = |entry: &RawValue| {
            serde_json::from_str(entry.get())
                .inspect_err(|error| tracing::warn!("Ignoring a host's DVR MAC: {error}"))
                .ok()
        };
        Ok(entries.into_iter().filter_map(read).collect())
    }

    /// The arguments of `dvr_mac_address_update`.
    pub(crate) fn read_update(args: &RawValue) -> serde_json::Result<Vec<Self>> {
        #[derive(Deserialize)]
        struct Args<'a> {
            #[serde(borrow)]
            dvr_macs: &'a RawValue,
        }
        Self::read_list(serde_json::from_str::<Args<'_>>(args.get())?.dvr_macs)
    }
}

fn unicast<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<MacAddr, D::Error> {
    let mac = Mac::deserialize(deserializer)?;
    if mac.is_unicast() {
        Ok(mac)
    } else {
        Err(serde::de::Error::custom(format!(
            "{mac} is a group address: see the server's dvr_base_mac"
        )))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_bad_host_mac_spoils_no_other() {
        let args = json!({"dvr_macs": [
            {"host": "a", "mac_address": "junk"},
            {"host": "b", "mac_address": "FA-16-3F-00-00-0B"},
            {"host": "c", "mac_address": "ff:ff:ff:ff:ff:ff"},
            null,
        ]});
        let args = serde_json::value::to_raw_value(&args).unwrap();
        let expected = HostMac {
            host: "b".into(),
            mac: MacAddr::new(0xfa, 0x16, 0x3f, 0, 0, 0x0b),
        };
        assert_eq!(HostMac::read_update(&args).unwrap(), [expected]);
    }
}
