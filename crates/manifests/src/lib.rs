//! The manifests directory.
