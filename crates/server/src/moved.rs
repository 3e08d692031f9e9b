//! A cluster that has moved to a shared database leaves its SQLite file behind. One forgotten flag must not revive it.

use std::io;
use std::path::PathBuf;

use coracle_config::{DatastoreEndpoint, Layout, Problems, ServerSettings};

fn marker(layout: &Layout) -> PathBuf {
    layout.server_db().join("moved")
}

pub(crate) fn record(settings: &ServerSettings) -> io::Result<()> {
    let is_shared = matches!(settings.datastore.endpoint, DatastoreEndpoint::Postgres(_) | DatastoreEndpoint::Mysql(_));
    if is_shared && settings.layout.state_db().exists() {
        let text = "This server has run on PostgreSQL or MySQL since it last used state.db.\n";
        coracle_host::fs::write_if_changed(&marker(&settings.layout), text, 0o600)?;
    }
    Ok(())
}

pub(crate) fn check(settings: &ServerSettings, problems: &mut Problems) {
    let (marker, file) = (marker(&settings.layout), settings.layout.state_db());
    if marker.exists() && settings.datastore.endpoint == DatastoreEndpoint::Sqlite(file.clone()) {
        problems.push(format!(
            "this server last ran on PostgreSQL or MySQL, so {} is out of date; give --datastore-endpoint as before, or \
             move back with `coracle snapshot restore`. To go on from the old data, delete {}",
            file.display(),
            marker.display()
        ));
    }
}

/// After a restore into SQLite.
pub fn forget_move(layout: &Layout) -> io::Result<()> {
    match std::fs::remove_file(marker(layout)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}
