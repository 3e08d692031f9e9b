//! Ingress objects, as routes for each node.
