//! Against real servers, one of each kind. With MYSQL_HOME set, MySQL takes MariaDB's place.

/// Runs each of these `async fn(Database)` on both engines.
macro_rules! on_both {
    ($($test:ident),* $(,)?) => {
        mod postgres {
            $(#[tokio::test]
            async fn $test() {
                super::$test(super::Database::new(super::Engine::Postgres).await).await
            })*
        }
        mod mysql {
            $(#[tokio::test]
            async fn $test() {
                super::$test(super::Database::new(super::Engine::Mysql).await).await
            })*
        }
    };
}

mod log;
mod login;
mod outages;
mod rig;
mod tables;
