//! The format of the ConfigMap that holds an elastic job's state.

use crate::common::Result;
use allrail_coordinator::DurableState;
use flate2::Compression;
use flate2::read::{GzDecoder, GzEncoder};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use std::io::Read;

const VERSION: u32 = 1;
/// The state file's JSON. The largest job's fits a ConfigMap only when it is compressed.
const STATE: &str = "state.json.gz";
const MAX_STATE_BYTES: u64 = 32 << 20;

/// What the ConfigMap holds. The operator creates it empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Contents {
    /// The generation of the latest coordinator's pod.
    pub generation: u32,
    /// Increases whenever a coordinator's process starts.
    pub term: u32,
    /// The attempt to which the state belongs.
    pub attempt: u32,
    pub state: Option<DurableState>,
}

impl Contents {
    pub fn read(map: &ConfigMap) -> Result<Self> {
        let Some(data) = &map.data else { return Ok(Self::default()) };
        let number = |key: &str| {
            let number = data.get(key).and_then(|text| text.parse::<u32>().ok());
            number.ok_or_else(|| format!("its {key} is not a number"))
        };
        let version = number("version")?;
        if version != VERSION {
            let ours = format!("this allrail reads version {VERSION}");
            return Err(format!("it has version {version}, but {ours}").into());
        }
        let unpack = |packed: &ByteString| {
            let mut json = Vec::new();
            GzDecoder::new(&packed.0[..]).take(MAX_STATE_BYTES).read_to_end(&mut json)?;
            Result::<_>::Ok(DurableState::read(&json)?)
        };
        Ok(Self {
            generation: number("generation")?,
            term: number("term")?,
            attempt: number("attempt")?,
            state: map
                .binary_data
                .as_ref()
                .and_then(|all| all.get(STATE))
                .map(unpack)
                .transpose()?,
        })
    }

    pub fn write(&self, map: &mut ConfigMap) -> Result<()> {
        let Self { generation, term, attempt, .. } = *self;
        let numbers = [
            ("version", VERSION),
            ("generation", generation),
            ("term", term),
            ("attempt", attempt),
        ];
        map.data = Some(numbers.map(|(key, number)| (key.into(), number.to_string())).into());
        if let Some(state) = &self.state {
            let mut packed = Vec::new();
            GzEncoder::new(&serde_json::to_vec(state)?[..], Compression::default())
                .read_to_end(&mut packed)?;
            map.binary_data = Some([(STATE.into(), ByteString(packed))].into());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use allrail_types::{MAX_WORLD_SIZE, mix};
    use serde_json::{Value, json};

    fn sample() -> ConfigMap {
        serde_json::from_str(include_str!("../../fixtures/record-1.json")).unwrap()
    }

    #[test]
    fn version_1_opens_and_a_later_one_is_refused() {
        let contents = Contents::read(&sample()).unwrap();
        assert_eq!((contents.generation, contents.term, contents.attempt), (3, 4, 1));
        assert_eq!(json!(contents.state)["members"].as_array().unwrap().len(), 2);
        let mut map = ConfigMap::default();
        contents.write(&mut map).unwrap();
        assert_eq!(Contents::read(&map).unwrap(), contents);
        map.data.as_mut().unwrap().insert("version".into(), "2".into());
        assert!(Contents::read(&map).unwrap_err().to_string().contains("it has version 2"));
    }

    #[test]
    fn the_state_of_the_largest_job_fits() {
        let mut contents = Contents::read(&sample()).unwrap();
        let seats = || 0..u64::from(MAX_WORLD_SIZE);
        let member = |seat| {
            let [a, b, c, ..] = mix(seat, 1).to_le_bytes();
            json!({
                "seat": seat,
                "name": format!("{}-{seat}-{:06x}", "a".repeat(50), mix(seat, 2) >> 40),
                "incarnation": mix(seat, 3),
                "address": format!("10.{a}.{b}.{c}:{}", mix(seat, 4) as u16),
                "since": seat,
                "holds_state": true,
            })
        };
        let mut state = json!(contents.state);
        state["max_size"] = json!(MAX_WORLD_SIZE);
        state["members"] = Value::from_iter(seats().map(member));
        state["dismissed"] = Value::from_iter(seats().map(|seat| json!([mix(seat, 5), seat])));
        contents.state = Some(serde_json::from_value(state).unwrap());
        let mut map = ConfigMap::default();
        contents.write(&mut map).unwrap();
        let bytes = map.binary_data.unwrap()[STATE].0.len();
        assert!(bytes < 1_000_000, "{bytes}");
    }
}
