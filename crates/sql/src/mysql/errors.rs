//! Sorts MySQL's errors by what would help.

use mysql_async::{DriverError, IoError};

use crate::{Error, dial, patience, rows, tables};

pub const NO_SUCH_DATABASE: u16 = 1049;
pub const DATABASE_DENIED: u16 = 1044;
pub const UNKNOWN_VARIABLE: u16 = 1193;

pub fn code(error: &mysql_async::Error) -> Option<u16> {
    match error {
        mysql_async::Error::Server(error) => Some(error.code),
        _ => None,
    }
}

impl From<mysql_async::Error> for Error {
    fn from(error: mysql_async::Error) -> Self {
        use mysql_async::Error::{Driver, Io, Server};
        match error {
            Server(error) => from_server(error.code, &error.message),
            Io(IoError::Io(error)) => dial::broken(&error),
            Io(error) => Self::Refused(format!("{error}; check the datastore's TLS files")),
            Driver(DriverError::NoClientSslFlagFromServer) => {
                Self::Refused("the database does not offer TLS; turn it on there, or leave out the TLS settings".into())
            }
            Driver(DriverError::CleartextPluginDisabled) => Self::Refused(
                "the account needs its password in the clear; use TLS, and add allowCleartextPasswords=true".into(),
            ),
            Driver(error @ (DriverError::UnknownAuthPlugin { .. } | DriverError::MysqlOldPasswordDisabled)) => {
                Self::Refused(format!("{error} Give the account caching_sha2_password or mysql_native_password"))
            }
            // Their text would quote the data.
            Driver(
                DriverError::UnexpectedPacket { .. } | DriverError::FromRow { .. } | DriverError::FromValue { .. },
            ) => Self::Unavailable("the database sent an unexpected packet; check the endpoint's port".into()),
            error => Self::Unavailable(format!("lost the connection to the database: {error}")),
        }
    }
}

fn from_server(code: u16, message: &str) -> Error {
    let refused = |fix: &str| Error::Refused(format!("{message}; {fix}"));
    let no_space = message.contains("No space left") || message.contains("error 28");
    match code {
        _ if no_space || matches!(code, 1021 | 1114) => {
            Error::Full(format!("{message}; free space on the database's disk"))
        }
        // Only the guard of a commit writes NULL.
        1048 => rows::stale(),
        1205 => patience::lock_is_busy(),
        1290 | 1792 | 1836 => dial::read_only(),
        1045 | 1130 | 1698 | 1820 | 1862 | 3118 | 4151 => {
            refused("check the endpoint's user and password, and whether the account requires TLS or a certificate")
        }
        3159 => refused("add tls=true to the endpoint"),
        DATABASE_DENIED | 1142 | 1143 | 1227 => {
            refused("grant the endpoint's user SELECT, INSERT, UPDATE, DELETE and CREATE on the database")
        }
        1102 => refused("choose another name"),
        1054 | 1146 | 1712 | 1877 | 1932 => tables::damaged(message),
        1153 => refused("raise the database's max_allowed_packet"),
        1665 => refused("set the database's binlog_format to ROW"),
        // A syntax error quotes the statement, which holds values.
        1064 => Error::Refused("the database did not understand a statement; it must be MySQL or MariaDB".into()),
        1235 | 1286 => refused("the database must offer InnoDB and GET_LOCK"),
        _ => Error::Unavailable(format!("{message} (error {code})")),
    }
}
