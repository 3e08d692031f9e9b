//! Snapshots of any datastore: their format, schedule and places.
