//! Targets for what people type.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use coracle_backup::Schedule;
use coracle_config::yaml;
use coracle_config::{DatastoreEndpoint, DnsName, ExtraArg, Label, NodeName, PortRange, Ranges, San, ServerUrl, Taint};
use coracle_pki::{Passwd, Token};
use coracle_sql::Address;

pub fn credentials(bytes: &[u8]) {
    if let Ok(passwd) = Passwd::parse(bytes) {
        assert!(Passwd::parse(&passwd.to_csv()).is_ok_and(|again| again == passwd));
    }
    // The full form of a longer one may be over the limit.
    if let Ok(token) = String::from_utf8_lossy(&bytes[..bytes.len().min(1000)]).parse::<Token>() {
        assert_eq!(token.reveal("node").parse(), Ok(token));
    }
}

pub fn database_url(text: &str) {
    let _ = text.parse::<Address>().map(|address| address.to_string());
}

pub fn schedule(text: &str) {
    let _ = text.parse::<Schedule>();
}

pub fn settings_file(bytes: &[u8]) {
    let Ok(text) = coracle_config::decode_text(bytes) else { return };
    yaml::typing_mistake(&text);
    for entry in yaml::parse(&text).unwrap_or_default() {
        let _ = yaml::entries_of(&entry.value);
    }
}

pub fn setting_value(text: &str) {
    let _ = (coracle_config::parse_duration(text), text.parse::<DatastoreEndpoint>(), text.parse::<ExtraArg>());
    reads_back::<DnsName>(text);
    reads_back::<Label>(text);
    reads_back::<NodeName>(text);
    reads_back::<PortRange>(text);
    reads_back::<Ranges>(text);
    reads_back::<San>(text);
    reads_back::<ServerUrl>(text);
    reads_back::<Taint>(text);
}

fn reads_back<T: FromStr + Display + Debug + PartialEq>(text: &str) {
    if let Ok(value) = text.parse::<T>() {
        assert_eq!(value.to_string().parse().ok(), Some(value));
    }
}
