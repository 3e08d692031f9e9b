//! The process that serves Ingress routes.
