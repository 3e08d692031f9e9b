//! Sorts PostgreSQL's errors by what would help.

use std::error::Error as _;

use crate::{Error, dial, patience, tables};

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        if let Some(error) = error.as_db_error() {
            // Its detail can quote a row.
            return from_server(error.code().code(), error.message());
        }
        match error.source() {
            None => Self::Unavailable(format!("lost the connection to the database: {error}")),
            Some(cause) => match cause.downcast_ref::<std::io::Error>() {
                Some(cause) => dial::broken(cause),
                None => Self::Refused(format!("{error}: {cause}; check the endpoint's sslmode and password")),
            },
        }
    }
}

fn from_server(code: &str, message: &str) -> Error {
    let refused = |fix: &str| Error::Refused(format!("{message}; {fix}"));
    match code {
        "53100" => Error::Full(format!("{message}; free space on the database's disk")),
        "25006" => dial::read_only(),
        "55P03" => patience::lock_is_busy(),
        "28P01" => refused("check the endpoint's user and password"),
        "28000" => refused("check the endpoint's user and TLS settings against the database's pg_hba.conf"),
        "42501" | "3F000" => refused("the endpoint's user must own the database, and may need CREATE on its schema"),
        "42P01" | "42703" | "XX001" | "XX002" => tables::damaged(message),
        "26000" | "42P05" => refused("a pooler in front of the database must be in session mode"),
        _ if code.starts_with("42") || code.starts_with("0A") || code.starts_with("22") => {
            refused("check the endpoint's options, and that the database is PostgreSQL 12 or newer")
        }
        _ => Error::Unavailable(format!("{message} (SQLSTATE {code})")),
    }
}
