//! HelmChart objects.
