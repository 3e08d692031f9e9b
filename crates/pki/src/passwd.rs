//! `cred/passwd`: the passwords inside the server's and the agents' tokens.

use crate::{Error, same_secret};

#[derive(Clone, PartialEq, Eq)]
pub struct Passwd {
    pub server: String,
    pub agent: String,
}

impl Passwd {
    pub const SERVER_GROUP: &str = "k3s:server";
    pub const AGENT_GROUP: &str = "k3s:agent";

    pub fn parse(csv: &[u8]) -> Result<Self, Error> {
        let mut reader = csv::ReaderBuilder::new().has_headers(false).flexible(true).from_reader(csv);
        let records: Vec<csv::StringRecord> = reader.records().flatten().collect();
        let password = |user: &str| {
            let record = records.iter().find(|record| record.get(1) == Some(user));
            let password = record.and_then(|record| record.get(0)).filter(|password| !password.is_empty());
            password
                .map(str::to_owned)
                .ok_or_else(|| Error::malformed(format!("it has no password for the user {user}")))
        };
        Ok(Self { server: password("server")?, agent: password("node")? })
    }

    pub fn to_csv(&self) -> Vec<u8> {
        let mut writer = csv::Writer::from_writer(Vec::new());
        for (password, user, group) in self.users() {
            // Writing to memory cannot fail.
            let _ = writer.write_record([password, user, user, group]);
        }
        writer.into_inner().unwrap_or_default()
    }

    /// The group of the user, if the password is theirs.
    pub fn group_of(&self, user: &str, password: &str) -> Option<&'static str> {
        let mut users = self.users().into_iter();
        users.find(|(own, name, _)| *name == user && same_secret(own, password)).map(|(_, _, group)| group)
    }

    fn users(&self) -> [(&str, &'static str, &'static str); 2] {
        [(&self.agent, "node", Self::AGENT_GROUP), (&self.server, "server", Self::SERVER_GROUP)]
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_agents_password_does_not_make_a_server() {
        let passwd = Passwd::parse(b"aa,node,node,k3s:agent\nss,server,server,k3s:server\n").unwrap();
        assert_eq!(passwd.to_csv(), b"aa,node,node,k3s:agent\nss,server,server,k3s:server\n");
        assert_eq!(passwd.group_of("node", "aa"), Some("k3s:agent"));
        assert_eq!(passwd.group_of("server", "ss"), Some("k3s:server"));
        assert_eq!(passwd.group_of("server", "aa"), None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_password_survives_the_file(server in "[ -~é]{1,20}", agent in "[ -~é]{1,20}") {
            let passwd = Passwd { server, agent };
            prop_assert!(Passwd::parse(&passwd.to_csv()).unwrap() == passwd);
        }
    }
}
